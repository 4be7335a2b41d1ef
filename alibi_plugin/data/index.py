"""fairseq's mmap format. PREFIX.bin is the token ids. PREFIX.idx is a header, each line's size, and each's offset."""

import struct
from pathlib import Path

import numpy as np

from alibi_plugin.errors import UserError

_MAGIC = b"MMIDIDX\0\0\1\0\0\0\0\0\0\0"  # with the format's version
_HEADER = struct.Struct("<17sBQ")  # the magic, the code of the ids' type, and the number of lines
_TYPE_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8, "uint32": 9, "uint64": 10}
_LINES_AT_ONCE = 2**20


def write_index(prefix: Path, edges: np.ndarray, dtype: np.dtype) -> None:
    """`edges` has the position at which each line starts, and that at which the last one ends."""
    blocks = [edges[first : first + _LINES_AT_ONCE + 1] for first in range(0, len(edges) - 1, _LINES_AT_ONCE)]
    with Path(f"{prefix}.idx").open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, _TYPE_CODES[dtype.name], len(edges) - 1))
        for sizes in map(np.diff, blocks):
            if sizes.max() >= 2**31:
                raise UserError("a line has over 2 billion tokens, which fairseq can't index; break it up")
            file.write(sizes.astype("<i4").data)
        for block in blocks:
            file.write(((block[:-1] - edges[0]) * dtype.itemsize).data)


def line_sizes(prefix: Path) -> np.ndarray:
    with Path(f"{prefix}.idx").open("rb") as file:
        *_, lines = _HEADER.unpack(file.read(_HEADER.size))
        return np.fromfile(file, "<i4", lines)


def check_index(prefix: str | Path) -> np.dtype:
    """Returns the type of the ids. A killed `fairseq-preprocess` leaves a new .bin under an old .idx."""
    mismatch = UserError(f"{prefix}.bin does not match its index; prepare the corpus again")
    try:
        index = np.memmap(f"{prefix}.idx", mode="r").data
        magic, code, lines = _HEADER.unpack_from(index)
        (dtype,) = (np.dtype(name) for name in _TYPE_CODES if _TYPE_CODES[name] == code)
        sizes = np.frombuffer(index, "<i4", lines, _HEADER.size)
        offsets = np.frombuffer(index, "<i8", lines, _HEADER.size + sizes.nbytes)
    except (ValueError, OverflowError, struct.error):
        raise mismatch from None
    if not sizes.any():
        raise UserError(f"{prefix}.bin has no tokens; prepare the corpus again")
    if magic != _MAGIC or sizes.sum(dtype=np.int64) * dtype.itemsize != Path(f"{prefix}.bin").stat().st_size:
        raise mismatch
    for first in range(0, lines, _LINES_AT_ONCE):
        block = slice(first, first + _LINES_AT_ONCE + 1)
        if offsets[0] or (np.diff(offsets[block]) != sizes[block][:-1].astype(np.int64) * dtype.itemsize).any():
            raise UserError(
                f"the index {prefix}.idx has wrong offsets, as fairseq-preprocess writes beyond 2 GiB with several "
                "--workers; prepare the corpus again with `alibi-lm prepare`"
            )
    return dtype
