"""Reads many small neighbouring pieces of files with few requests to the store."""

from functools import lru_cache

from .files import Damaged, FileStore

_BLOCK_BYTES = 256 * 1024
_BLOCKS = 16


class BlockCache:
    """A thread-safe cache of the blocks of files that never change."""

    def __init__(self, files: FileStore) -> None:
        self._files = files
        self._block = lru_cache(_BLOCKS)(self._read_block)

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        if start is None or end is None or end - start > _BLOCK_BYTES:
            return self._files.read(name, start, end)
        first = start - start % _BLOCK_BYTES
        blocks = b"".join(self._block(name, at) for at in range(first, end, _BLOCK_BYTES))
        if len(blocks) < end - first:
            raise Damaged(name)
        return blocks[start - first : end - first]

    def _read_block(self, name: str, start: int) -> bytes:
        return self._files.read_up_to(name, start, start + _BLOCK_BYTES)
