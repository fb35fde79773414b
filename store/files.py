"""The file store, for anything too large for a record. Every method blocks."""

import logging
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ..schemas.errors import FatalError, first_line

logger = logging.getLogger("fairlane")

_MARKER = "marker"
_WHOLE_MARKER = re.compile(rb"[0-9a-f]{32}")
_TICKETS, _SCORES, _BATCHES = "tickets", "scores", "batches"
ENDED_BATCHES = "ended-batches"
# A folder may be shared with other programs, whose files are left alone.
_FOLDERS = (
    *(_TICKETS, _SCORES, _BATCHES, ENDED_BATCHES),
    *("uploads", "snapshots", "usage", "control", "high-water"),
)
_PARTIAL = re.compile(r".+\.[0-9a-f]{8}\.part")
_DAY_S = 86400
_CHUNK_BYTES = 4 * 1024 * 1024

# Object stores take a file in parts, and a writer holds one in memory.
_PART_BYTES = 8 * 1024 * 1024


def batch_folder(batch_id: str, created_at: float) -> str:
    return f"{_BATCHES}/{int(created_at // _DAY_S)}/{batch_id}"


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(_CHUNK_BYTES), b"")


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _make_folder(path: Path) -> None:
    """`mkdir` would give its mode only to the last of the folders that it makes."""
    if not path.parent.exists():
        _make_folder(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # each back end has errors of its own
        raise OSError(first_line(error)) from error


class WrongStore(OSError):
    def __init__(self) -> None:
        super().__init__(
            "this process's --files-url is not the deployment's file store; give it the same as "
            "the others, or if that store is lost, run `fairlane files adopt`"
        )


class Damaged(FileNotFoundError):
    """A file is not as it was written. That needs the same response as its loss."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} in the file store is damaged")


class FileStore:
    """Methods raise `OSError`, and all raise `WrongStore` while this is not the expected store.

    In a local folder, only the user who runs Fairlane may read what it stores.
    """

    def __init__(self, url: str) -> None:
        # Processes that read the same marker share the same store.
        self.marker = b""
        self.expected: bytes | None = None
        self._last_marker = b""
        try:
            self._fs, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
            self._is_local = isinstance(self._fs, LocalFileSystem)
            self.mark()
            for folder in _FOLDERS if self._is_local else ():
                # Release 0.1 left them open to all.
                with suppress(OSError):
                    os.chmod(self._join(folder), 0o700)
        except (OSError, ValueError, ImportError) as error:
            raise FatalError(f"cannot use --files-url: {first_line(error)}") from error

    @property
    def is_wrong(self) -> bool:
        return self.expected not in (None, self.marker) and not self._has_damaged_marker

    @_as_os_error()
    def mark(self) -> None:
        """Gives the store a marker, unless it has one. Of several that try at once, one wins."""
        path, marker = self._join(_MARKER), uuid.uuid4().hex.encode()
        if self._is_local:
            _make_folder(Path(self._root))
        self.check()
        if not self.marker:
            with suppress(FileExistsError), cast(IO[bytes], self._fs.open(path, "xb")) as file:
                if self._is_local:
                    os.chmod(path, 0o600)
                file.write(marker)
            # A local file is empty for a moment, or for good if its maker died in that moment.
            for _ in range(50):
                self.check()
                if self.marker:
                    return
                time.sleep(0.02)
            self._fs.pipe_file(path, marker)
            self.check()

    @_as_os_error()
    def check(self) -> None:
        """Reads the marker again, since a store can be emptied or mounted while in use.

        A damaged marker is mended, since every other store would have a whole one, or none.
        """
        try:
            self.marker = self._fs.cat_file(self._join(_MARKER))
        except FileNotFoundError:
            self.marker = b""
            return
        # An empty one is still being written, unless the store has been used.
        if not self.marker and any(self._fs.exists(self._join(each)) for each in _FOLDERS):
            self.marker = b"empty"
        if self._has_damaged_marker and self.expected not in (None, self.marker):
            logger.warning("the file store's marker was damaged, and has been written again")
            self._set_marker(self.expected)
        self._last_marker = self.marker

    @_as_os_error()
    def mark_again(self) -> None:
        """Makes a store that was deleted the deployment's again, empty, if it was so before."""
        self.check()
        if not self.marker and self._last_marker == self.expected:
            logger.error("the file store was deleted, and its uploads and results are lost")
            self._set_marker(self._last_marker)

    def require_expected(self) -> None:
        if self.is_wrong:
            raise WrongStore

    def put_ticket(self, data: bytes) -> str:
        """Returns the file's name."""
        return self._put(_TICKETS, ".json", data)

    def put_scores(self, data: bytes) -> str:
        return self._put(_SCORES, ".bin", data)

    def write(self, name: str, chunks: Iterable[bytes]) -> int:
        """The file is durable, and appears whole or not at all. Returns its size."""
        return self._write(self._path(name), chunks)

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        data = self.read_up_to(name, start, end)
        if end is not None and len(data) < end - (start or 0):
            raise Damaged(name)
        return data

    @_as_os_error()
    def read_up_to(self, name: str, start: int | None, end: int | None) -> bytes:
        """Like `read`, but the file may end sooner."""
        with self._unless_store_is_gone():
            return self._fs.cat_file(self._path(name), start=start, end=end)

    @_as_os_error()
    def size(self, name: str) -> int:
        with self._unless_store_is_gone():
            return self._fs.size(self._path(name))

    def chunks(self, name: str, chunk_bytes: int = _CHUNK_BYTES) -> Iterator[bytes]:
        """Holds nothing open between chunks."""
        size = self.size(name)
        for start in range(0, size, chunk_bytes):
            yield self.read(name, start, min(size, start + chunk_bytes))

    def lines(self, name: str) -> Iterator[bytes]:
        """Of a file that ends in a line feed."""
        begun: list[bytes] = []
        for chunk in self.chunks(name, _CHUNK_BYTES // 16):
            *whole, rest = chunk.split(b"\n")
            for line in whole:
                yield b"".join([*begun, line])
                begun.clear()
            begun.append(rest)
        if any(begun):
            raise Damaged(name)

    def delete_job_files(self, before: float) -> None:
        for folder in (_TICKETS, _SCORES, _BATCHES):
            for day in self.names(folder):
                if day.isdigit() and (int(day) + 1) * _DAY_S < before:
                    self.delete(f"{folder}/{day}")

    @_as_os_error()
    def delete_partial_files(self, before: float) -> None:
        """Deletes what writers that died have left half written, if it was last written before."""
        for folder in _FOLDERS if self._is_local else ():
            for path in Path(self._path(folder)).rglob("*.part"):
                with suppress(FileNotFoundError):
                    if _PARTIAL.fullmatch(path.name) and path.stat().st_mtime < before:
                        path.unlink()

    def upload(self, source: Path, name: str) -> None:
        with source.open("rb") as file:
            self.write(name, chunks_of(file))

    def download(self, name: str, target: Path) -> None:
        with open(target, "wb", opener=_privately) as file:
            file.writelines(self.chunks(name))

    @_as_os_error()
    def names(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError):
            paths = self._fs.ls(self._path(folder), detail=False)
            return [path.rstrip("/").rpartition("/")[2] for path in paths]
        return []

    @_as_os_error()
    def folder_bytes(self, folder: str) -> int:
        with suppress(FileNotFoundError):
            return sum(each["size"] for each in self._fs.ls(self._path(folder), detail=True))
        return 0

    @_as_os_error()
    def delete(self, name: str) -> None:
        path = self._path(name)
        # Another replica may be deleting it too.
        with suppress(FileNotFoundError):
            self._fs.rm(path, recursive=True)
            # S3 answers a bulk delete with success, and lists what it denied in the body.
            if self._fs.isfile(path) or self._fs.find(path):
                raise PermissionError(f"the store did not delete {name}")

    @property
    def _has_damaged_marker(self) -> bool:
        return bool(self.marker) and not _WHOLE_MARKER.fullmatch(self.marker)

    def _set_marker(self, marker: bytes) -> None:
        self._write(self._join(_MARKER), [marker])
        self.marker = marker

    def _write(self, path: str, chunks: Iterable[bytes]) -> int:
        if not self._is_local:
            with tempfile.TemporaryFile() as spool:
                spool.writelines(chunks)
                self._send(spool, path)
                return spool.tell()
        partial = Path(f"{path}.{uuid.uuid4().hex[:8]}.part")
        _make_folder(partial.parent)
        try:
            with open(partial, "wb", opener=_privately) as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
                size = file.tell()
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return size

    @contextmanager
    def _unless_store_is_gone(self) -> Iterator[None]:
        """A file counts as missing only from the right store."""
        try:
            yield
        except FileNotFoundError:
            self.check()
            self.require_expected()
            raise

    def _put(self, folder: str, suffix: str, data: bytes) -> str:
        """Filed by day, so that old ones are easy to find."""
        name = f"{folder}/{int(time.time() // _DAY_S)}/{uuid.uuid4().hex}{suffix}"
        self.write(name, [data])
        return name

    @_as_os_error()
    def _send(self, spool: IO[bytes], path: str) -> None:
        spool.seek(0)
        remote = self._fs.open(path, "wb", block_size=_PART_BYTES)
        try:
            shutil.copyfileobj(spool, remote)
        except BaseException:
            # Closing would publish what has been sent so far.
            remote.closed = True
            remote.discard()
            raise
        remote.close()

    def _path(self, name: str) -> str:
        if ".." in name.split("/"):
            raise FileNotFoundError(name)
        self.require_expected()
        return self._join(name)

    def _join(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"
