"""One cache of bounded size for the constant tensors that all layers share."""

import threading
from collections.abc import Callable, Hashable

import torch
from cachetools import LRUCache
from torch import Tensor

CAPACITY_BYTES = 256 * 2**20
_ENTRY_OVERHEAD_BYTES = 2**12  # also bounds the number of tiny entries


def _size(entry: tuple[Tensor, int]) -> int:
    return entry[0].untyped_storage().nbytes() + _ENTRY_OVERHEAD_BYTES


_tensors: LRUCache[Hashable, tuple[Tensor, int]] = LRUCache(CAPACITY_BYTES, getsizeof=_size)
_lock = threading.Lock()


def memoized(key: Hashable, build: Callable[[], Tensor]) -> Tensor:
    """The tensor stored under `key`. It is built anew if it is missing, or if a caller wrote to it."""
    with _lock:
        entry = _tensors.get(key)
    if entry is not None and entry[0]._version == entry[1]:
        return entry[0]
    # A tensor made in inference mode could not be used for training afterwards.
    with torch.inference_mode(False):
        tensor = build()
    entry = (tensor, tensor._version)
    if _size(entry) <= CAPACITY_BYTES:
        with _lock:
            _tensors[key] = entry
    return tensor
