"""The file store, for anything too large for a record. Every method blocks."""

import os
import time
import uuid
from contextlib import suppress
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ..schemas.errors import FatalError, first_line

_MARKER = "marker"
_TICKETS, _SCORES = "tickets", "scores"
_DAY_S = 86400


class FileStore:
    """Methods raise `OSError`."""

    def __init__(self, url: str) -> None:
        try:
            self._fs, self._root = fsspec.url_to_fs(url)
            if not self._fs.exists(self._path(_MARKER)):
                self._write(_MARKER, uuid.uuid4().hex.encode())
            # Processes that read the same marker share the same store.
            self.marker = self.read(_MARKER)
        except (OSError, ValueError, ImportError) as error:
            raise FatalError(f"cannot use --files-url: {first_line(error)}") from error

    def put_ticket(self, data: bytes) -> str:
        """Returns the file's name."""
        return self._put(_TICKETS, ".json", data)

    def put_scores(self, data: bytes) -> str:
        return self._put(_SCORES, ".bin", data)

    def read(self, name: str) -> bytes:
        return self._fs.cat_file(self._path(name))

    def delete_job_files(self, before: float) -> None:
        for folder in (_TICKETS, _SCORES):
            for day in self.names(folder):
                if day.isdigit() and (int(day) + 1) * _DAY_S < before:
                    self.delete(f"{folder}/{day}")

    def upload(self, source: Path, name: str) -> None:
        self._fs.put_file(str(source), self._new_path(name))

    def download(self, name: str, target: Path) -> None:
        self._fs.get_file(self._path(name), str(target))

    def names(self, folder: str) -> list[str]:
        self._fs.invalidate_cache(self._path(folder))
        with suppress(FileNotFoundError):
            paths = self._fs.ls(self._path(folder), detail=False)
            return [path.rstrip("/").rpartition("/")[2] for path in paths]
        return []

    def delete(self, name: str) -> None:
        # Another replica may be deleting it too.
        with suppress(FileNotFoundError):
            self._fs.rm(self._path(name), recursive=True)

    def _put(self, folder: str, suffix: str, data: bytes) -> str:
        """Filed by day, so that old ones are easy to find."""
        name = f"{folder}/{int(time.time() // _DAY_S)}/{uuid.uuid4().hex}{suffix}"
        self._write(name, data)
        return name

    def _path(self, name: str) -> str:
        if ".." in name.split("/"):
            raise FileNotFoundError(name)
        return f"{self._root.rstrip('/')}/{name}"

    def _new_path(self, name: str) -> str:
        path = self._path(name)
        self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    def _write(self, name: str, data: bytes) -> None:
        with self._fs.open(self._new_path(name), "wb") as file:
            file.write(data)
            if isinstance(self._fs, LocalFileSystem):
                # The job is acknowledged as durable right after this.
                file.flush()
                os.fsync(file.fileno())
