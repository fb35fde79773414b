"""The files of the Files API, in a folder for each tenant's namespace. Every method blocks.

A file may have attachments, which no route lists. They take its tenant's room, and go when it does.
"""

import hashlib
import itertools
import logging
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from ..schemas.batches import MAX_FILE_LIFE_S
from .files import Damaged, FileStore

logger = logging.getLogger("fairlane")

_FOLDER = "uploads"
_ID = re.compile(r"file-[0-9a-f]{28}")

# Content that has had no record for this long was left by a crash.
_ORPHAN_S = 7 * 86400


class Upload(msgspec.Struct, frozen=True):
    """The record beside a file's content, written last. It is also the public file object."""

    id: str
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    object: str = "file"
    status: str = "processed"
    status_details: str | None = None


def file_id(at: float, seed: str | None = None) -> str:
    """Ids sort by time. With a seed, everyone who asks gets the same."""
    rest = hashlib.sha256(seed.encode()).hexdigest() if seed else uuid.uuid4().hex
    return f"file-{int(at * 1000):012x}{rest[:16]}"


def _made_at(name: str) -> int:
    return int(name[5:17], 16) // 1000


class Uploads:
    def __init__(self, files: FileStore) -> None:
        self._files = files

    def put(
        self, namespace: str, id: str, chunks: Iterable[bytes], name: str, purpose: str, life_s: int
    ) -> Upload:
        size, now = self._files.write(self.content(namespace, id), chunks), int(time.time())
        upload = Upload(id, size, now, now + life_s, name, purpose)
        self._files.write(f"{self.content(namespace, id)}.json", [msgspec.json.encode(upload)])
        return upload

    def get(self, namespace: str, id: str) -> Upload | None:
        upload = self._record(self.content(namespace, id)) if _ID.fullmatch(id) else None
        return upload if upload and upload.expires_at > time.time() else None

    @staticmethod
    def content(namespace: str, id: str) -> str:
        """The name of a file's content in the file store."""
        return f"{_folder(namespace)}/{id}"

    @staticmethod
    def attachment(namespace: str, id: str, kind: str) -> str:
        """The name of one of a file's attachments in the file store."""
        return f"{_folder(namespace)}/{id}.{kind}"

    def chunks(self, namespace: str, id: str) -> Iterator[bytes]:
        """A file's content. Raises `Damaged` if it is not as long as it was."""
        upload = self._record(name := self.content(namespace, id))
        if upload and upload.bytes != self._files.size(name):
            raise Damaged(name)
        return self._files.chunks(name)

    def after(self, namespace: str, cursor: str | None, newest_first: bool) -> Iterator[Upload]:
        ids = sorted(
            filter(_ID.fullmatch, self._files.names(_folder(namespace))), reverse=newest_first
        )
        if cursor:
            # By order, since a client may have deleted the file that it pages from.
            ids = [id for id in ids if (id < cursor if newest_first else id > cursor)]
        return filter(None, map(self.get, itertools.repeat(namespace), ids))

    def has_any(self) -> bool:
        return bool(self._files.names(_FOLDER))

    def stored_bytes(self, namespace: str) -> int:
        return self._files.folder_bytes(_folder(namespace))

    def delete(self, namespace: str, id: str) -> None:
        folder = _folder(namespace)
        self._delete(folder, id, self._names_by_id(folder).get(id, ()))

    def delete_expired(self, now: float) -> None:
        for folder in (f"{_FOLDER}/{each}" for each in self._files.names(_FOLDER)):
            for id, names in self._names_by_id(folder).items():
                upload = self._record(f"{folder}/{id}")
                if (upload.expires_at if upload else _made_at(id) + _ORPHAN_S) < now:
                    self._delete(folder, id, names)

    def _names_by_id(self, folder: str) -> dict[str, list[str]]:
        """What the store has of each file: its content, its record and its attachments."""
        names = defaultdict[str, list[str]](list)
        for name in self._files.names(folder):
            if id := _ID.match(name):
                names[id[0]].append(name)
        return names

    def _record(self, content: str) -> Upload | None:
        with suppress(FileNotFoundError):
            try:
                return msgspec.json.decode(self._files.read(f"{content}.json"), type=Upload)
            except (msgspec.DecodeError, UnicodeDecodeError):
                return self._mend(content)
        return None

    def _mend(self, content: str) -> Upload:
        """Makes a record from the content, so that the file can still be used and will expire."""
        id, size = content.rpartition("/")[2], self._files.size(content)
        at, note = _made_at(id), "The file's record was damaged. Its name and expiry are lost."
        upload = Upload(id, size, at, at + MAX_FILE_LIFE_S, id, "batch", status_details=note)
        logger.error("the record of %s was damaged, and has been made again from its content", id)
        # Reading must go on working when the disk is full.
        with suppress(OSError):
            self._files.write(f"{content}.json", [msgspec.json.encode(upload)])
        return upload

    def _delete(self, folder: str, id: str, names: Iterable[str]) -> None:
        """The record goes first, so that nobody finds a file that is half gone."""
        for name in dict.fromkeys([f"{id}.json", *names]):
            self._files.delete(f"{folder}/{name}")


def _folder(namespace: str) -> str:
    return f"{_FOLDER}/{hashlib.sha256(namespace.encode()).hexdigest()[:24]}"
