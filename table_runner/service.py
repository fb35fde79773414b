"""The calls that a run makes on a service. Each blocks, and may raise `ServiceError`."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Protocol

import msgspec

from ..schemas.errors import ServiceError
from ..tables.results import Json

ENDINGS = ("completed", "failed", "expired", "cancelled")

_NOT_RUN = ("batch_expired", "batch_cancelled")


class Service(Protocol):
    """What a run needs of `fairlane.client.Client`."""

    def request(
        self,
        method: str,
        path: str,
        params: Mapping[str, Any] | None = None,
        *,
        idempotency_key: str | None = None,
        save_to: IO[bytes] | None = None,
        **body: Any,
    ) -> Any: ...


@contextmanager
def unless_lost() -> Iterator[None]:
    """Ends the block quietly if the service no longer has a batch or a file."""
    try:
        yield
    except ServiceError as error:
        if error.code not in ("batch_not_found", "file_not_found"):
            raise


def batch_line(custom_id: str, url: str, body: bytes) -> bytes:
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": msgspec.Raw(body)}
    return msgspec.json.encode(line) + b"\n"


def upload(service: Service, lines: Iterable[bytes], scratch: Path) -> str:
    """Stores a batch's input on the service, and returns the file's id."""
    with tempfile.TemporaryFile(dir=scratch) as file:
        file.writelines(lines)
        file.flush()
        form: Json = {"data": {"purpose": "batch"}, "files": {"file": ("fairlane-run.jsonl", file)}}
        return service.request("POST", "/v1/files", **form)["id"]


def result_files(service: Service, batch_id: str | None, batch: Json | None) -> list[str]:
    """The ids of an ended batch's output and error files. `batch` is None if it is forgotten."""
    if batch:
        return list(filter(None, [batch["output_file_id"], batch["error_file_id"]]))
    if batch_id is None:
        return []
    # The service forgets a batch long before its files, which are named after it.
    files = service.request("GET", "/v1/files", {"purpose": "batch_output"})["data"]
    return [each["id"] for each in files if each["filename"].startswith(batch_id)]


@contextmanager
def downloaded(
    service: Service, file_ids: Iterable[str], scratch: Path
) -> Iterator[Iterator[tuple[Json, bytes]]]:
    """Fetches files of results, and gives each row that ran, both decoded and as its line."""
    with tempfile.TemporaryFile(dir=scratch) as lines:
        for file_id in file_ids:
            with unless_lost():
                service.request("GET", f"/v1/files/{file_id}/content", save_to=lines)
        lines.seek(0)
        results = ((msgspec.json.decode(line), line) for line in lines)
        yield (each for each in results if (each[0]["error"] or {}).get("code") not in _NOT_RUN)


def delete_files(service: Service, file_ids: Iterable[str | None]) -> None:
    for file_id in filter(None, file_ids):
        # One that stays will expire.
        with suppress(ServiceError):
            service.request("DELETE", f"/v1/files/{file_id}")
