"""Installs the wheels beside this file, offline, into a new environment that also sees this Python's packages.

Run it with the Python that has torch. That Python's own environment is left as it is.
"""

import argparse
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

WHEELS = Path(__file__).resolve().parent
LINK = "alibi_base.pth"
TORCHRUN = '#!/bin/sh\nexec "$(dirname "$0")/python" -m torch.distributed.run "$@"\n'


def create(folder: Path, packages: Path) -> None:
    venv.create(folder, symlinks=True)
    own = [
        each for each in sys.path[1:] if Path(each).is_dir() and (each in site.getsitepackages() or "-packages" in each)
    ]
    (packages / LINK).write_text("".join(f"import site; site.addsitedir({each!r})\n" for each in own))
    (folder / "bin" / "torchrun").write_text(TORCHRUN)  # torch's own would start the other Python
    (folder / "bin" / "torchrun").chmod(0o755)


def install(folder: Path) -> None:
    (pip,) = WHEELS.glob("pip-*.whl")
    words = [str(folder / "bin" / "python"), str(pip / "pip"), "--isolated", "install", "--no-index", "--no-deps"]
    words += ["--ignore-installed", "--find-links", str(WHEELS), "--requirement", str(WHEELS / "requirements.txt")]
    done = subprocess.run(words, env=os.environ | {"PIP_CONFIG_FILE": os.devnull}, capture_output=True, text=True)
    if done.returncode:
        remedy = f"pack again with PYTHONS={sysconfig.get_python_version()}, on a machine of this kind"
        sys.exit(f"{done.stderr[-1500:]}\nerror: the wheels don't install here; {remedy}")


def use_checkout(checkout: Path, folder: Path, packages: Path) -> None:
    """As after `make setup`: the code is the checkout's, and make finds nothing to install."""
    for kernel in (packages / "alibi_plugin").rglob("*.so"):
        shutil.copy(kernel, checkout / kernel.relative_to(packages))
    shutil.rmtree(packages / "alibi_plugin")
    (packages / "alibi_plugin").symlink_to(checkout / "alibi_plugin")
    for stamp in ("installed", "installed-dev"):
        (folder / stamp).touch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path(".venv"), help="the new environment (default: .venv)"
    )
    folder = parser.parse_args().folder.absolute()
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    if Path(sys.prefix).resolve() == folder.resolve() or not (find_spec("torch") and find_spec("numpy")):
        sys.exit(f"error: {sys.executable} is not the node's own Python, with torch and NumPy; run this with that one")
    if folder.exists() and any(folder.iterdir()) and not (packages / LINK).exists():
        sys.exit(f"error: {folder} already exists; name a new folder")
    if (packages / "alibi_plugin").is_symlink():  # pip would write through it, into the checkout
        (packages / "alibi_plugin").unlink()
    create(folder, packages)
    install(folder)
    if folder.name == ".venv" and (folder.parent / "alibi_plugin").is_dir():
        use_checkout(folder.parent, folder, packages)
    print(f"Installed. Next: source {folder}/bin/activate && alibi-lm doctor")


if __name__ == "__main__":
    main()
