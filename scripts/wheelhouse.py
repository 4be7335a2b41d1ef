"""Packs what a node without a network lacks for training, scoring and the GPU tests, given its `pip freeze`.

The versions are this environment's. fairseq and the plugin are compiled here, once, for every Python from 3.11 on.
"""

import argparse
import base64
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parent.parent
WANTED = ("alibi-plugin", "fairscale", "pytest", "pytest-xdist")
NODES_OWN = ("torch", "numpy")
# For preparing data and for plots, or declared by fairseq and never imported.
LEFT_OUT = ("huggingface-hub", "matplotlib", "pyarrow", "cffi", "cython", "torchaudio")
WITHOUT_WHEELS = ("antlr4-python3-runtime", "fairscale")
PIP = "pip==24.0"  # later ones reject the metadata of the omegaconf that fairseq needs
STABLE_ABI = "-DPy_LIMITED_API=0x030B0000 -DCYTHON_LIMITED_API=1 -g0"
PLATFORMS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29)))


def read_freeze(path: Path) -> dict[str, str | None]:
    """Versions by name, from `pip freeze` or `pip list`. A package from a file or URL shows none."""
    saved = path.read_bytes()
    lines = (
        re.match(r"\s*(\w[\w.-]*)(?:(?:===?|\s+)(\d\S*)|\s*@)", each)
        for each in saved.decode(json.detect_encoding(saved)).splitlines()
    )
    return {canonicalize_name(found[1]): found[2] for found in lines if found}


def lacking(have: dict[str, str | None], pythons: list[str]) -> dict[str, str]:
    """Versions by name. What the node has in a version that fits is left out, with all that it needs."""
    found: dict[str, str] = {}
    pending = [*map(Requirement, WANTED)]
    while pending:
        wanted = pending.pop()
        name = canonicalize_name(wanted.name)
        version, any_will_do = have.get(name), name in NODES_OWN or not wanted.specifier
        fits = name in have and (wanted.specifier.contains(version, prereleases=True) if version else any_will_do)
        if name in NODES_OWN and not fits:
            sys.exit(
                f"error: the node needs its own {wanted}, and has {have.get(name, 'none')}; install that there first"
            )
        if name in found or name in LEFT_OUT or (fits and name not in ("alibi-plugin", "fairseq")):
            continue
        found[name] = metadata.version(name)
        needs = (Requirement(each.replace(">=5.1.*", ">=5.1")) for each in metadata.requires(name) or ())
        pending += [each for each in needs if _applies(each, pythons)]
    return found


def _applies(need: Requirement, pythons: list[str]) -> bool:
    settings = ({"python_version": each, "python_full_version": f"{each}.0", "extra": ""} for each in pythons)
    return need.marker is None or any(map(need.marker.evaluate, settings))


def pip(*words: object, **environment: str) -> None:
    command = [sys.executable, "-m", "pip", *map(str, words), "--no-deps", "--disable-pip-version-check"]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout[-1000:]}{done.stderr[-2000:]}\nerror: pip {words[0]} failed; its reason is above")


def build_fairseq(version: str, folder: Path) -> None:
    """From the official source, against Python's stable ABI. Its setup names the files for one Python alone."""
    with tempfile.TemporaryDirectory() as scratch:
        pip("wheel", f"fairseq=={version}", "--no-binary=fairseq", "--no-cache-dir", "-w", scratch, CPPFLAGS=STABLE_ABI)
        (built,) = Path(scratch).glob("*.whl")
        with zipfile.ZipFile(built) as wheel:
            files = {_for_any_python(name): wheel.read(name) for name in wheel.namelist() if not name.endswith("/")}
    about = f"fairseq-{version}.dist-info"
    files[f"{about}/WHEEL"] = _for_any_python(files[f"{about}/WHEEL"].decode()).encode()
    del files[f"{about}/RECORD"]
    record = "".join(f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items())
    with zipfile.ZipFile(folder / _for_any_python(built.name), "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in (files | {f"{about}/RECORD": f"{record}{about}/RECORD,,\n".encode()}).items():
            wheel.writestr(name, content)


def _for_any_python(text: str) -> str:
    return re.sub(r"cp3\d+-cp3\d+", "cp311-abi3", re.sub(r"\.cpython-[\w-]+\.so", ".abi3.so", text))


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


def build_plugin(folder: Path) -> None:
    """From a copy, so that no stale file of an earlier build gets in."""
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(ROOT / "alibi_plugin", Path(scratch, "alibi_plugin"), ignore=shutil.ignore_patterns("*.so"))
        for name in ("pyproject.toml", "setup.py", "_alibi_startup.py", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, scratch)
        pip("wheel", scratch, "-w", folder)


def pack(versions: dict[str, str], pythons: list[str], folder: Path) -> None:
    pins = {name: f"{name}=={version}" for name, version in versions.items()}
    (folder / "requirements.txt").write_text("".join(f"{pin}\n" for pin in sorted(pins.values())))
    del pins["alibi-plugin"], pins["fairseq"]
    if sources := [pins.pop(name) for name in WITHOUT_WHEELS if name in pins]:
        pip("wheel", *sources, "-w", folder)
    platforms = [f"--platform={each}_{platform.machine()}" for each in PLATFORMS]
    for python in pythons:
        pip(
            "download",
            PIP,
            *pins.values(),
            "--only-binary=:all:",
            f"--python-version={python}",
            *platforms,
            "-d",
            folder,
        )
    build_fairseq(versions["fairseq"], folder)
    build_plugin(folder)
    shutil.copy(ROOT / "scripts" / "install_offline.py", folder / "install.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("have", type=Path, help="the output of `pip freeze` on the node")
    parser.add_argument("--pythons", default="3.11,3.12,3.13", help="the versions that the node may have")
    parser.add_argument("--out", type=Path, default=Path("wheelhouse"))
    args = parser.parse_args()
    if not args.have.is_file():
        sys.exit(f"error: {args.have} is not a file; on the node, run: python -m pip freeze > freeze.txt")
    if not re.fullmatch(r"3\.1[1-4](,3\.1[1-4])*", args.pythons):
        sys.exit(f"error: the Python versions are 3.11 to 3.14, written as in 3.12,3.13, not {args.pythons!r}")
    ours = ("install.py", "requirements.txt")
    if args.out.exists() and not all(each.suffix == ".whl" or each.name in ours for each in args.out.iterdir()):
        sys.exit(f"error: {args.out} holds other files, which would be lost; move them")
    versions = lacking(read_freeze(args.have), args.pythons.split(","))
    print(f"Packing {len(versions)} packages, which takes a few minutes.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        (new := Path(scratch, "new")).mkdir()
        pack(versions, args.pythons.split(","), new)
        shutil.rmtree(args.out, ignore_errors=True)
        shutil.move(new, args.out)
    size = sum(each.stat().st_size for each in args.out.iterdir())
    print(f"{args.out} has {size / 1e6:.1f} MB, for Python {args.pythons}. On the node: python {args.out}/install.py")


if __name__ == "__main__":
    main()
