"""Turns a request for a batch into its first event: its times, its model and its likely size."""

import io
import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..api.jobs.catalog import Catalog
from ..api.store_errors import in_store
from ..protocols.registry import ADAPTERS
from ..schemas import wire
from ..schemas.batches import MAX_FILE_LIFE_S, MAX_ROWS, BatchState
from ..schemas.bodies.requests import BatchRequest, BatchTimes
from ..schemas.errors import invalid
from ..schemas.jobs import MAX_LIFE_S
from ..schemas.policy import Caller
from ..schemas.times import iso
from ..store.files import FileStore
from ..store.uploads import Upload, Uploads

# The model and the rows' size are judged by this much of the file.
_SAMPLE_BYTES, _SAMPLE_LINES = 1024 * 1024, 1000

# Rough sizes, which serve only until some rows have run.
_BYTES_PER_TOKEN, _IMAGE_TOKENS, _CHAT_TEMPLATE_TOKENS = 4, 500, 30
_OUTPUT_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")

_HOUR_S = 3600


class _Sample(NamedTuple):
    # The first model that is served. Rows that name another fail alone.
    model: str | None
    size: wire.BatchSize | None


async def new_batch(
    files: FileStore,
    catalog: Catalog,
    caller: Caller,
    upload: Upload,
    request: BatchRequest,
    now: float,
) -> tuple[str, wire.BatchCreated]:
    """The name of the batch's model, and its event, for `Batches.create`. Raises `Refusal`."""
    window, window_s = window_of(request, now)
    adapter, offered = ADAPTERS[request.endpoint], catalog.offered(caller.settings)

    def sample() -> _Sample:
        name, size = Uploads.content(caller.namespace, upload.id), min(upload.bytes, _SAMPLE_BYTES)
        bodies, rows = _first_bodies(files.read(name, 0, size) if size else b"", upload.bytes)
        names = (body.get("model") for body in bodies)
        named = next((each for each in names if isinstance(each, str) and each in offered), None)
        return _Sample(named, _size(bodies, rows, "generate" in adapter.tasks) if bodies else None)

    named, size = await in_store(sample)
    named = named if len(offered) > 1 else None
    if not (named or catalog.default(caller.settings, adapter)):
        names = ", ".join(offered) or "this tenant's models, since it has none"
        raise invalid("input_file_id", f"No `model` in the file's first lines is one of {names}.")
    model, life = catalog.resolve(named, caller.settings, adapter), request.output_expires_after
    return model.name, wire.BatchCreated(
        id="",
        tenant=caller.tenant,
        url=request.endpoint,
        input_file_id=upload.id,
        window=window,
        window_s=window_s,
        output_life_s=life.seconds if life else MAX_FILE_LIFE_S,
        sent_at=0,
        metadata=request.metadata,
        lora=model.lora,
        filename=upload.filename,
        start_at=request.start_at,
        finish_by=request.finish_by,
        size=size,
    )


def retry_of(batch: BatchState, error_file_id: str, now: float) -> wire.BatchCreated:
    """The event of a batch that runs another's failed rows. It keeps the times that lie ahead."""
    spec = batch.spec
    start_at, finish_by = (
        at if at and at > now else None for at in (spec.start_at, spec.finish_by)
    )
    return replace(
        spec,
        retry_of=batch.id,
        only_file_id=error_file_id,
        is_report=False,
        start_at=start_at,
        finish_by=finish_by,
        size=spec.size and replace(spec.size, rows=batch.failed),
    )


def check_deadline(finish_by: float, start_at: float | None, expires_at: float) -> None:
    """Refuses a deadline outside the batch's window. One in the past is only missed."""
    if start_at is not None and finish_by <= start_at:
        raise invalid("finish_by", f"`finish_by` must be after `start_at`, {iso(start_at)}.")
    if finish_by > expires_at:
        message = (
            f"`finish_by` must be {iso(expires_at)} at the latest, since the batch's "
            "`completion_window` ends then."
        )
        raise invalid("finish_by", message)


def window_of(times: BatchTimes, now: float) -> tuple[str, float]:
    """The completion window, as text and in seconds, once the times are known to fit it."""
    starts_at = max(now, times.start_at or now)
    window, window_s = times.completion_window, times.window_s
    if times.finish_by and "completion_window" not in times.model_fields_set:
        # A batch that is late should still run to its end.
        hours = max(1, int((MAX_LIFE_S - (starts_at - now)) // _HOUR_S))
        window, window_s = f"{hours}h", hours * _HOUR_S
    if starts_at - now + window_s > MAX_LIFE_S:
        message = (
            f"`start_at` must be {iso(now + MAX_LIFE_S - window_s)} at the latest. The wait and "
            f"the `completion_window` of {window} may be 72h together."
        )
        raise invalid("start_at", message)
    if times.finish_by:
        check_deadline(times.finish_by, times.start_at, starts_at + window_s)
    return window, window_s


def _first_bodies(start: bytes, file_bytes: int) -> tuple[list[dict[str, Any]], int]:
    """The bodies in a file's first lines, and how many the whole file is likely to have."""
    text = start.decode(json.detect_encoding(start), "replace")
    bodies: list[dict[str, Any]] = []
    read = 0
    for line in itertools.islice(io.StringIO(text, newline=""), _SAMPLE_LINES):
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            if isinstance(body := json.loads(line)["body"], dict):
                bodies.append(body)
                read += len(line)
    characters = len(text) * file_bytes / max(1, len(start))
    return bodies, min(MAX_ROWS, round(len(bodies) * characters / max(1, read)))


def _size(bodies: list[dict[str, Any]], rows: int, generates: bool) -> wire.BatchSize:
    prompt_tokens = fmean(sum(_tokens(body)) for body in bodies)
    if not generates:
        return wire.BatchSize(rows, round(prompt_tokens), 0)
    prompt_tokens += _CHAT_TEMPLATE_TOKENS * fmean(
        "messages" in body or "input" in body for body in bodies
    )
    limits = [_count(body, *_OUTPUT_LIMITS) for body in bodies]
    min_tokens = fmean(
        limit if body.get("ignore_eos") is True else _count(body, "min_tokens")
        for body, limit in zip(bodies, limits, strict=True)
    )
    max_tokens = round(fmean(limits)) if all(limits) else None
    return wire.BatchSize(rows, round(prompt_tokens), max_tokens, round(min_tokens))


def _count(body: dict[str, Any], *names: str) -> float:
    """The first of these fields that holds a likely number of tokens, or 0."""
    values = map(body.get, names)
    return next((n for n in values if isinstance(n, int | float) and 0 < n < 2**31), 0)


def _tokens(body: dict[str, Any]) -> Iterator[float]:
    """Roughly the tokens of each text and list of token ids in a body, whatever its protocol."""
    values = [each for name, each in body.items() if name not in ("model", "response_format")]
    while values:
        match value := values.pop():
            case str() if value.startswith("data:image"):
                yield _IMAGE_TOKENS
            case str():
                yield len(value.encode(errors="replace")) / _BYTES_PER_TOKEN
            case [int(), *_]:
                yield len(value)
            case list():
                values += value
            case dict():
                values += value.values()
