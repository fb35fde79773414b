"""A batch's working files, and the results that are made from them. Every method blocks."""

import itertools
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple, TypeVar

import msgspec

from ..core.partitions.layout import Layout
from ..protocols.registry import ADAPTERS
from ..schemas import wire
from ..schemas.batches import MAX_ROWS, BatchState, Phase, row_id
from ..store.batch_input import Row, read_rows
from ..store.files import Damaged, FileStore, batch_folder
from ..store.uploads import Uploads, file_id
from .parts import addresses

_MAX_ERRORS = 100

# Rows whose prompts agree in this many bytes are fed one after another.
_PREFIX_BYTES = (64, 256, 1024, 4096)


_Line = TypeVar("_Line")


class StoredRow(msgspec.Struct, array_like=True, gc=False):
    custom_id: str
    # `null` for one that is too large.
    body: msgspec.Raw


class _Named(msgspec.Struct, gc=False):
    custom_id: str


class _Place(NamedTuple):
    groups: tuple[int, ...]
    offset: int
    length: int


def result_line(batch_id: str, position: int, custom_id: str, **outcome: Any) -> dict[str, Any]:
    """`outcome` is a `response` or an `error`."""
    line_id = row_id(batch_id, position).replace("job_", "batch_req_")
    return {"id": line_id, "custom_id": custom_id, "response": None, "error": None} | outcome


def stop_error(stop: str) -> dict[str, str]:
    what = "was cancelled" if stop == "cancelled" else "ran out of time"
    return {"code": f"batch_{stop}", "message": f"The batch {what} before this request had ended."}


def result_file_id(batch: BatchState, kind: str) -> str:
    return file_id(batch.created_at, f"{batch.id} {kind}")


def published_file_id(batch: BatchState, kind: str) -> str | None:
    """None unless the batch has ended with such a file."""
    count = batch.completed if kind == "output" else batch.failed
    has_file = batch.ended and batch.phase is not Phase.FAILED and count
    return result_file_id(batch, kind) if has_file else None


class BatchFiles:
    def __init__(self, files: FileStore, batch: BatchState) -> None:
        self._files = files
        self._uploads = Uploads(files)
        self._batch = batch
        whole = batch.spec.part_of or batch
        self._folder = batch_folder(whole.id, whole.created_at)

    def validate(
        self, max_body_bytes: int, layout: Layout
    ) -> wire.BatchValidated | wire.BatchFailed:
        """Checks every line, and stores the rows in the order in which they are to be fed."""
        spec = self._batch.spec
        only = None
        if spec.only_file_id:
            lines = self._decoded(Uploads.content(spec.namespace, spec.only_file_id), _Named)
            only = {line.custom_id for line in lines}
        with tempfile.TemporaryFile() as upload, tempfile.TemporaryFile() as spool:
            upload.writelines(self._uploads.chunks(spec.namespace, spec.input_file_id))
            upload.seek(0)
            rows = read_rows(upload, [spec.url], max_body_bytes, spec.id)
            places, errors = _spooled(rows, ADAPTERS[spec.url].prompt_fields, only, spool)
            if errors:
                return wire.BatchFailed(spec.id, tuple(errors))
            places.sort()

            def put(some: list[_Place]) -> str:
                name = f"{self._folder}/rows-{uuid.uuid4().hex}"
                self._files.write(name, (_read_at(spool, place) for place in some))
                return name

            if not (homes := addresses(self._batch, total := len(places), layout)):
                return wire.BatchValidated(spec.id, put(places), total)
            cuts = itertools.pairwise(n * total // len(homes) for n in range(len(homes) + 1))
            parts = tuple(
                wire.BatchPart(home.id, home.partition, put(places[start:end]), end - start)
                for home, (start, end) in zip(homes, cuts, strict=True)
            )
        return wire.BatchValidated(spec.id, "", total, parts, layout.count)

    def rows(self, start: int) -> Iterator[StoredRow]:
        name, total = self._batch.rows_file, self._batch.total
        assert name is not None
        for row in self._decoded(name, StoredRow, start):
            start += 1
            yield row
        if start < total:
            raise Damaged(name)

    def put_lines(self, chunks: Iterable[bytes]) -> str:
        name = f"{self._folder}/results-{uuid.uuid4().hex}"
        self._files.write(name, chunks)
        return name

    def collected(self, segments: list[wire.Segment], kind: str) -> Iterator[bytes]:
        """`kind` is `output` or `errors`."""
        for name in filter(None, (getattr(segment, kind) for segment in segments)):
            chunk = b""
            for chunk in self._files.chunks(name):
                yield chunk
            if not chunk.endswith(b"\n"):
                raise Damaged(name)

    def publish_results(self) -> None:
        """Whoever does this writes the same files under the same ids."""
        batch, spec = self._batch, self._batch.spec
        for kind, chunks in self._results().items():
            names = (f"{batch.id}_{kind}.jsonl", "batch_output", spec.output_life_s)
            self._uploads.put(spec.namespace, result_file_id(batch, kind), chunks, *names)

    def join_results(self) -> wire.Segment | None:
        """In its place, for a part. None if another replica has finished it."""
        results = self._results().items()
        return wire.Segment(**{k: self.put_lines(each) for k, each in results}) if results else None

    def delete(self) -> None:
        """A part's files go with those of its whole."""
        if not self._batch.spec.part_of:
            self._files.delete(self._folder)

    def _decoded(self, name: str, kind: type[_Line], start: int = 0) -> Iterator[_Line]:
        try:
            for line in itertools.islice(self._files.lines(name), start, None):
                yield msgspec.json.decode(line, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise Damaged(name) from None

    def _results(self) -> dict[str, Iterator[bytes]]:
        batch = self._batch
        segments, fed, results = list(batch.segments), batch.fed, {}
        if batch.ended:
            return {}
        for kind, count in (("output", batch.completed), ("errors", batch.total - batch.completed)):
            if count:
                unrun = self._unrun(fed) if kind == "errors" and fed < batch.total else ()
                results[kind] = itertools.chain(self.collected(segments, kind), unrun)
        return results

    def _unrun(self, start: int) -> Iterator[bytes]:
        error = stop_error(str(self._batch.stop))
        for position, row in enumerate(self.rows(start), start):
            line = result_line(self._batch.id, position, row.custom_id, error=error)
            yield msgspec.json.encode(line) + b"\n"


def _spooled(
    rows: Iterable[Row | wire.LineError],
    prompt_fields: tuple[str, ...],
    only: set[str] | None,
    spool: IO[bytes],
) -> tuple[list[_Place], list[wire.LineError]]:
    places: list[_Place] = []
    errors: list[wire.LineError] = []
    # For each beginning of a prompt, the first row that has it.
    first_with: dict[int, int] = {}
    for row in rows:
        if len(places) == MAX_ROWS:
            message = f"The file has more than the limit of {MAX_ROWS} requests."
            return [], [wire.LineError("too_many_tasks", message, None, row.line)]
        if isinstance(row, wire.LineError):
            errors.append(row)
            if len(errors) == _MAX_ERRORS:
                break
        elif only is None or row.custom_id in only:
            body = row.body or b"null"
            start = _prompt_start(row.body, prompt_fields) if row.body else b""
            groups = (first_with.setdefault(hash(start[:n]), len(places)) for n in _PREFIX_BYTES)
            line = msgspec.json.encode(StoredRow(row.custom_id, msgspec.Raw(body))) + b"\n"
            places.append(_Place(tuple(groups), spool.tell(), spool.write(line)))
    if not (places or errors):
        errors.append(wire.LineError("empty_file", "The file has no requests."))
    return places, errors


def _prompt_start(body: bytes, fields: tuple[str, ...]) -> bytes:
    given = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    parts = (given[name] for name in fields if name in given)
    return b"".join(memoryview(part)[: _PREFIX_BYTES[-1]] for part in parts)


def _read_at(spool: IO[bytes], place: _Place) -> bytes:
    spool.seek(place.offset)
    return spool.read(place.length)
