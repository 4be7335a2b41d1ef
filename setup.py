"""What pyproject.toml can't declare: the C++ kernels, and the start-up hook's .pth file."""

import platform
import zlib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

KERNELS = Path("alibi_plugin/kernels/native")
FLAGS = "-std=c++17 -O3 -g0 -fno-wrapv -ffp-contract=fast -fno-math-errno -fvisibility=hidden -pthread"
INSTRUCTIONS = {"portable": ""}
if platform.machine() in ("x86_64", "AMD64"):
    INSTRUCTIONS |= {"avx2": "-mavx2 -mfma", "avx512": "-mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma"}


def kernels(name: str) -> Extension:
    """A plain library for ctypes, so one build serves every Python. Without a compiler the install goes on."""
    sources = sorted([*KERNELS.glob("*.cpp"), *KERNELS.glob("*.h")])
    return Extension(
        ".".join([*KERNELS.parts, f"_{name}"]),
        [str(KERNELS / "kernels.cpp")],
        depends=list(map(str, sources)),
        define_macros=[("SOURCE_CHECKSUM", str(zlib.crc32(b"".join(map(Path.read_bytes, sources)))))],
        extra_compile_args=f"{FLAGS} {INSTRUCTIONS[name]}".split(),
        extra_link_args=["-pthread"],
        py_limited_api=True,
        optional=True,
    )


class BuildWithStartupHook(build_py):
    def run(self):
        super().run()
        # An editable wheel ships `install_lib` and ignores `build_lib`.
        install = self.get_finalized_command("install")
        root = Path(install.install_lib if self.editable_mode else self.build_lib)
        root.mkdir(parents=True, exist_ok=True)
        (root / "alibi_startup.pth").write_text("import _alibi_startup; _alibi_startup.arm()\n")


setup(
    cmdclass={"build_py": BuildWithStartupHook},
    ext_modules=list(map(kernels, INSTRUCTIONS)),
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
