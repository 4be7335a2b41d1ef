"""Reading a checkpoint's file without running any code in it, and saying why a file can't be read."""

import io
import os
import pickle
import pkgutil
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from alibi_plugin.checkpoints.record import State, bring_up_to_date, saved_cfg
from alibi_plugin.errors import UserError, check_fairseq
from alibi_plugin.files import printable
from alibi_plugin.text.containers import LFS_POINTER

# What fairseq 0.10 to 0.12 puts in a checkpoint besides tensors and plain values.
_ALLOWED = """
    argparse.Namespace typing.Any collections.defaultdict builtins.dict builtins.list builtins.int
    fairseq.meters.AverageMeter fairseq.meters.StopwatchMeter fairseq.meters.TimeMeter
    fairseq.logging.meters.AverageMeter fairseq.logging.meters.StopwatchMeter fairseq.logging.meters.TimeMeter
    omegaconf.dictconfig.DictConfig omegaconf.listconfig.ListConfig omegaconf.nodes.AnyNode
    omegaconf.base.ContainerMetadata omegaconf.base.Metadata
""".split()  # noqa: SIM905
_LONGEST_SKIP = 4096  # bytes between two members of an archive that zipfile may leave unread


def read_checkpoint(path: Path, verify: bool = True, mmap: bool = True, digest: Any = None) -> State:
    """Loads tensors, plain values and a few listed classes.

    `verify` also checks every byte's checksum. A hashlib `digest` gets all of the file's bytes in the same pass.
    """
    if not path.is_file():
        hint = "name a .pt file in it" if path.is_dir() else "check the path"
        if (path / "config.json").is_file():
            hint = "only `eval` and `context` take a Hugging Face model, so `convert` it first"
        elif (path / "adapter_config.json").is_file():
            hint = "merge this adapter into its model, and give the merged folder to `eval`"
        raise UserError(f"the checkpoint {path} is not a file; {hint}")
    try:
        state = _load(path, verify, mmap, digest)
    except (ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:  # a damaged file can raise nearly any type
        if "allocate memory" in str(error):  # for which torch has no type of its own
            raise
        raise _why_unreadable(path, error) from None
    if not isinstance(state, dict) or "model" not in state or not saved_cfg(state):
        raise UserError(f"{path} is not a fairseq checkpoint; give a file written by fairseq-train")
    bring_up_to_date(state, path)
    return state


class _HashedFile(io.BufferedReader):
    """Gives a digest each byte once and in order, as a reader goes through the file."""

    def __init__(self, path: Path, digest: Any) -> None:
        super().__init__(io.FileIO(path))
        self.digest = digest
        self.hashed = 0

    def read(self, size: int | None = -1) -> bytes:
        skipped = self.tell() - self.hashed
        content = super().read(size)
        if self.digest and 0 <= skipped <= _LONGEST_SKIP:
            self.digest.update(os.pread(self.fileno(), skipped, self.hashed))
            self.digest.update(content)
            self.hashed += skipped + len(content)
        return content

    def hash_the_rest(self) -> None:
        self.seek(self.hashed)
        while self.digest and self.read(2**20):
            pass


def _load(path: Path, verify: bool, mmap: bool, digest: Any = None) -> Any:
    with _HashedFile(path, digest) as file:
        zipped = zipfile.is_zipfile(file)
        if zipped and verify:
            with zipfile.ZipFile(file) as archive:  # torch writes these checksums but never reads them
                if any(member.CRC for member in archive.infolist()) and archive.testzip():
                    raise zipfile.BadZipFile
        file.hash_the_rest()
        file.seek(0)
        named = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipped else _ALLOWED
        with torch.serialization.safe_globals(_allowed_classes(named)):
            if mmap and zipped and printable(path) == str(path):  # torch maps a file only by a name in UTF-8
                state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
                if os.path.samestat(path.stat(), os.fstat(file.fileno())):  # or else a run has just replaced it
                    return state
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)


def _allowed_classes(names: list[str]) -> list[Any]:
    """Our own checkpoints need none that can't be imported, so they open without fairseq."""
    classes = []
    for name in set(names).intersection(_ALLOWED):
        with suppress(ImportError):
            classes.append((pkgutil.resolve_name(name.replace("fairseq.meters", "fairseq.logging.meters")), name))
    return classes


def _why_unreadable(path: Path, error: Exception) -> UserError:
    if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
        if found[1] in _ALLOWED:
            check_fairseq(f"{path} holds a {found[1]}, so it")
        return UserError(f"{path} holds a {found[1]}, and loading that could run code; save it again without it")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"GGUF"):
        return UserError(f"{path} is a GGUF file, for llama.cpp; give the checkpoint that it came from")
    if path.suffix == ".safetensors":
        return UserError(f"{path} holds a Hugging Face model's weights; `convert` its folder to get a checkpoint")
    if start.startswith(LFS_POINTER):
        return UserError(
            f"{path} is a Git LFS pointer, not the checkpoint itself; run `git lfs pull` in its repository"
        )
    return UserError(f"{path} is damaged or not a checkpoint; {_remedy_for_damage(path)}")


def _remedy_for_damage(damaged: Path) -> str:
    others = [path for path in damaged.parent.glob("checkpoint*.pt") if path != damaged and path.is_file()]
    for path in sorted(others, key=lambda path: path.stat().st_mtime, reverse=True):
        with suppress(Exception):
            _load(path, verify=True, mmap=True)
            return f"the newest intact checkpoint beside it is {path}, for --path or --restore-file"
    return "restore it from a copy"
