"""Every Python process that a test starts runs this first.

Such a process lives for seconds, and would spend a quarter of them looking for garbage among torch's modules.
"""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
