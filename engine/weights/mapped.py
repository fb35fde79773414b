"""Gives back the memory of weights that were read from a mapped file."""

import contextlib
import ctypes
import mmap
from pathlib import Path

from torch import Tensor

_LIBC = ctypes.CDLL(None)
_MARK = "fairlane_is_mapped"


def mapped_spans(paths: list[Path]) -> list[range]:
    """The addresses at which these files are mapped. Only Linux tells."""
    names, spans = {str(each.resolve()) for each in paths}, list[range]()
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            span, *_, name = line.split(maxsplit=5)
            if name in names:
                spans.append(range(*(int(each, 16) for each in span.split("-"))))
    return spans


def mark(tensor: Tensor, spans: list[range]) -> None:
    """Lets a tensor and its views be released if it is in a file. Other memory would be zeroed."""
    if spans and any(tensor.data_ptr() in each for each in spans):
        setattr(tensor.untyped_storage(), _MARK, True)


def release(tensor: Tensor) -> None:
    """Gives up a tensor's pages if it is a view of a checkpoint's file. A read brings them back."""
    if getattr(storage := tensor.untyped_storage(), _MARK, False):
        start, page = storage.data_ptr(), mmap.PAGESIZE
        first, end = -(-start // page) * page, (start + storage.nbytes()) // page * page
        if first < end:
            _LIBC.madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), mmap.MADV_DONTNEED)
