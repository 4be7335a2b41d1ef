"""Every Python process that a test starts runs this first.

Such a process lives for seconds, and would spend a quarter of them looking for garbage among torch's modules.
"""

import atexit
import gc
import sys

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)


class _BeforeFairseq:
    @staticmethod
    def find_spec(name, *_):
        if name == "fairseq.dataclass":
            __import__("quick_configs").install()


sys.meta_path.insert(0, _BeforeFairseq)
