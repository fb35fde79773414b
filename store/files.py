"""The file store, for anything too large for a record. Every method blocks."""

import os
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

_MARKER = "marker"
_TICKETS, _SCORES, _BATCHES = "tickets", "scores", "batches"
_DAY_S = 86400
_CHUNK_BYTES = 4 * 1024 * 1024

# Object stores take a file in parts, and a writer holds one in memory.
_PART_BYTES = 8 * 1024 * 1024


def batch_folder(batch_id: str, created_at: float) -> str:
    return f"{_BATCHES}/{int(created_at // _DAY_S)}/{batch_id}"


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(_CHUNK_BYTES), b"")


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


class FileStore:
    """Methods raise `OSError`, and all raise `WrongStore` while this is not the expected store."""

    def __init__(self, url: str) -> None:
        # Processes that read the same marker share the same store.
        self.marker = b""
        self.expected: bytes | None = None
        try:
            self._fs, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
            self.mark()
        except (OSError, ValueError, ImportError) as error:
            raise FatalError(f"cannot use --files-url: {first_line(error)}") from error

    @property
    def is_wrong(self) -> bool:
        return self.expected not in (None, self.marker)

    @_as_os_error()
    def mark(self) -> None:
        """Gives the store a marker, unless it has one. Of several that try at once, one wins."""
        path, marker = self._join(_MARKER), uuid.uuid4().hex.encode()
        if isinstance(self._fs, LocalFileSystem):
            os.makedirs(self._root, exist_ok=True)
        self.check()
        if not self.marker:
            with suppress(FileExistsError), cast(IO[bytes], self._fs.open(path, "xb")) as file:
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
        """Reads the marker again, since a store can be emptied or mounted while in use."""
        try:
            self.marker = self._fs.cat_file(self._join(_MARKER))
        except FileNotFoundError:
            self.marker = b""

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
        path = self._path(name)
        if not isinstance(self._fs, LocalFileSystem):
            with tempfile.TemporaryFile() as spool:
                spool.writelines(chunks)
                self._send(spool, path)
                return spool.tell()
        os.makedirs(os.path.dirname(path), exist_ok=True)
        partial = Path(f"{path}.{uuid.uuid4().hex[:8]}.part")
        try:
            with partial.open("wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
                size = file.tell()
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return size

    @_as_os_error()
    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        with self._unless_store_is_gone():
            return self._fs.cat_file(self._path(name), start=start, end=end)

    def chunks(self, name: str, chunk_bytes: int = _CHUNK_BYTES) -> Iterator[bytes]:
        """Holds nothing open between chunks."""
        with _as_os_error(), self._unless_store_is_gone():
            size = self._fs.size(self._path(name))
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

    def delete_job_files(self, before: float) -> None:
        for folder in (_TICKETS, _SCORES, _BATCHES):
            for day in self.names(folder):
                if day.isdigit() and (int(day) + 1) * _DAY_S < before:
                    self.delete(f"{folder}/{day}")

    def upload(self, source: Path, name: str) -> None:
        with source.open("rb") as file:
            self.write(name, chunks_of(file))

    def download(self, name: str, target: Path) -> None:
        with target.open("wb") as file:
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
