"""A run's first and last steps, for a caller that sends the batch itself. No service is called.

Give both steps the same source and spec, from `RunSpec.for_model`. Only `output_format` may differ.
"""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import msgspec

from ..tables.results import Json, Summary
from .inputs import Input, RowRequest, input_of, read_requests, unsent_result, with_fields
from .service import batch_line
from .spec import RunSpec


@dataclass(slots=True)
class Requests:
    """What `write_requests` found in the input."""

    rows: int = 0
    # The rows that have nothing to ask.
    skipped: int = 0
    # For each `custom_id` in the file, the line of the first row that it answers.
    lines: dict[str, int] = field(default_factory=dict)


def write_requests(spec: RunSpec, source: Path, file: IO[bytes]) -> Requests:
    """Writes a batch's input. At temperature 0, rows with equal prompts share a line."""
    given, found = input_of(spec, source), Requests()
    shared_fields = given.shared_fields(spec)
    for request, custom_id in _with_ids(given, source, spec.limit):
        found.rows += 1
        if request.body is None:
            found.skipped += request.problem is None
        elif custom_id not in found.lines:
            found.lines[custom_id] = request.source[0]
            body = with_fields(request.body, shared_fields)
            file.write(batch_line(custom_id, request.url, body))
    return found


def write_output(
    spec: RunSpec, source: Path, results: Iterable[bytes], path: Path, not_run: Json
) -> Summary:
    """Writes the file that `fairlane run` would, from the batch's result lines in any order.

    Of two lines for one request, the later counts. A row with none fails with `not_run`.
    """
    given = input_of(spec, source)
    given.shared_fields(spec)
    with tempfile.TemporaryFile() as rows, tempfile.TemporaryFile() as lines:
        places = {}
        for line in filter(bytes.strip, results):
            places[msgspec.json.decode(line)["custom_id"]] = (lines.tell(), lines.write(line))
        count = 0
        for request, custom_id in _with_ids(given, source, spec.limit):
            problem = request.problem if request.body is None else not_run
            pickle.dump((request.source, places.get(custom_id), problem), rows)
            count += 1

        def outcomes() -> Iterator[tuple[Any, Json | None]]:
            rows.seek(0)
            for _ in range(count):
                row, place, problem = pickle.load(rows)
                if place:
                    lines.seek(place[0])
                    yield row, msgspec.json.decode(lines.read(place[1]))
                else:
                    yield row, problem and unsent_result(problem)

        return given.write(path, outcomes)


def failed_ids(spec: RunSpec, source: Path, results: Iterable[bytes]) -> set[str]:
    """The `custom_id` of each request whose last result line holds no usable answer."""
    given = input_of(spec, source)
    decoded = map(msgspec.json.decode, filter(bytes.strip, results))
    has_failed = {each["custom_id"]: given.is_failure(each) for each in decoded}
    return {custom_id for custom_id, failed in has_failed.items() if failed}


def _with_ids(given: Input, source: Path, limit: int | None) -> Iterator[tuple[RowRequest, str]]:
    """Names each request after its first row. Unlike a key, that is the same in every release."""
    first_rows: dict[str, int] = {}
    for number, request in enumerate(read_requests(given, source, limit), 1):
        key = None if request.is_sampled else request.key
        yield request, f"row-{first_rows.setdefault(key, number) if key else number}"
