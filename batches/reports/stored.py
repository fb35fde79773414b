"""A report's files: the batch's input, and what is attached to it."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

import msgspec

from ...api.store_errors import in_store
from ...schemas.batches import MAX_FILE_LIFE_S, BatchState
from ...schemas.bodies.reports import RowSummary
from ...schemas.errors import Refusal, invalid
from ...schemas.policy import Caller
from ...store.files import Damaged, FileStore, chunks_of
from ...store.uploads import Upload, Uploads, file_id
from ...table_runner.models import ServedModel
from ...table_runner.spec import RunSpec
from ...tables.results import Json
from ..file_routes import find_file, require_room

_Result = TypeVar("_Result")

_PURPOSE = "report"
_INPUT_SUFFIX = ".requests.jsonl"


class _Attachment(StrEnum):
    # A copy, so that the upload may expire or be deleted.
    TABLE = "table"
    RECIPE = "recipe"
    # The result lines that a retry takes over.
    KEPT = "kept"
    SUMMARY = "summary"


class Recipe(msgspec.Struct, frozen=True):
    """How a report's table becomes its requests."""

    spec: RunSpec
    model: ServedModel
    # As the client gave them.
    settings: Json
    # A copy that was cut short might still be read, as a shorter table.
    table_bytes: int


class LocalTable(NamedTuple):
    """A copy of a table in a workspace."""

    path: Path
    # As its user named it.
    filename: str
    size: int


def deleted() -> Refusal:
    return Refusal(404, "report_not_found", "The report has been deleted, or has expired.")


@dataclass(frozen=True)
class ReportFiles:
    files: FileStore

    async def fetch_table(self, namespace: str, id: str, folder: Path) -> LocalTable:
        """Copies an uploaded table, or the one that a report's input file was made from."""
        upload = await find_file(self.files, namespace, id, "file_id")
        if upload.purpose == _PURPOSE:
            name = Uploads.attachment(namespace, id, _Attachment.TABLE)
            filename = upload.filename.removesuffix(_INPUT_SUFFIX)
            size = (await self.recipe(namespace, id)).table_bytes
        elif upload.purpose == "table":
            name, filename, size = Uploads.content(namespace, id), upload.filename, upload.bytes
        else:
            raise invalid("file_id", "`file_id` must name a file with the purpose `table`.")
        # Nothing else of a user's name reaches a path.
        suffix = PurePosixPath(filename).suffix.lower()
        path = folder / f"table{suffix if re.fullmatch(r'[.a-z0-9]{2,10}', suffix) else ''}"

        def copy() -> None:
            if self.files.size(name) != size:
                raise Damaged(name)
            self.files.download(name, path)

        await _in_store(copy)
        return LocalTable(path, filename, size)

    async def save(
        self, caller: Caller, table: LocalTable, recipe: Recipe, requests: Path, kept: Path | None
    ) -> Upload:
        """Stores a new report's files, within the tenant's quota. Returns its batch's input."""
        namespace, id, encoded = caller.namespace, file_id(time.time()), msgspec.json.encode(recipe)
        copies = {_Attachment.TABLE: table.path} | ({_Attachment.KEPT: kept} if kept else {})
        size = len(encoded) + sum(each.stat().st_size for each in (requests, *copies.values()))
        await require_room(self.files, caller, size, None)

        def write() -> Upload:
            for kind, path in copies.items():
                self.files.upload(path, Uploads.attachment(namespace, id, kind))
            self.files.write(Uploads.attachment(namespace, id, _Attachment.RECIPE), [encoded])
            with requests.open("rb") as file:
                named = (table.filename + _INPUT_SUFFIX, _PURPOSE, MAX_FILE_LIFE_S)
                return Uploads(self.files).put(namespace, id, chunks_of(file), *named)

        try:
            return await in_store(write)
        except Refusal:
            await self.discard(namespace, id)
            raise

    async def input_file(self, batch: BatchState) -> Upload | None:
        """None once the report has been deleted or has expired."""
        spec = batch.spec
        return await in_store(lambda: Uploads(self.files).get(spec.namespace, spec.input_file_id))

    async def recipe(self, namespace: str, id: str) -> Recipe:
        """That of the report whose input file has this id."""

        def read() -> Recipe:
            try:
                return msgspec.json.decode(self.files.read(name), type=Recipe)
            except msgspec.DecodeError:
                raise Damaged(name) from None

        name = Uploads.attachment(namespace, id, _Attachment.RECIPE)
        return await _in_store(read)

    async def fetch_requests(self, batch: BatchState, path: Path) -> None:
        name = Uploads.content(batch.spec.namespace, batch.spec.input_file_id)
        await _in_store(lambda: self.files.download(name, path))

    async def fetch_kept(self, batch: BatchState, path: Path) -> None:
        """Copies the result lines that the report took over. Only a retry has any."""
        name = _name(batch, _Attachment.KEPT)
        await _in_store(
            lambda: (
                self.files.download(name, path) if batch.spec.retry_of else path.write_bytes(b"")
            )
        )

    async def summary(self, batch: BatchState) -> RowSummary | None:
        def read() -> RowSummary | None:
            try:
                data = self.files.read(_name(batch, _Attachment.SUMMARY))
                return RowSummary.model_validate_json(data)
            except (FileNotFoundError, ValueError):
                return None

        return await in_store(read)

    async def keep_summary(self, batch: BatchState, summary: RowSummary) -> None:
        name, data = _name(batch, _Attachment.SUMMARY), summary.model_dump_json().encode()
        await in_store(lambda: self.files.write(name, [data]))

    async def delete(self, namespace: str, id: str) -> None:
        await in_store(lambda: Uploads(self.files).delete(namespace, id))

    async def discard(self, namespace: str, id: str) -> None:
        """Deletes the files of a report that was not made. If that fails, they expire."""
        with suppress(Refusal):
            await self.delete(namespace, id)


def _name(batch: BatchState, kind: _Attachment) -> str:
    return Uploads.attachment(batch.spec.namespace, batch.spec.input_file_id, kind)


async def _in_store(work: Callable[[], _Result]) -> _Result:
    """Like `in_store`, but a file that is gone is no reason to try again."""

    def attempt() -> _Result:
        try:
            return work()
        except FileNotFoundError:
            message = "A file that this needs was deleted, or is lost or damaged."
            raise Refusal(404, "file_not_found", message) from None

    return await in_store(attempt)
