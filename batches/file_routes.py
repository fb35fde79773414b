"""The Files API, which holds the input and the results of batches, and tables for reports."""

import itertools
import time
from collections.abc import AsyncGenerator, Iterator
from typing import IO, Annotated, Any, Literal

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from ..api.http.auth import Auth
from ..api.http.open_requests import open_request
from ..api.http.outgoing import json_response
from ..api.http.turns import RequestThreads
from ..api.store_errors import in_store, require_store
from ..schemas.batches import MAX_FILE_BYTES, MAX_FILE_LIFE_S, MAX_ROWS, MIN_FILE_LIFE_S
from ..schemas.bodies.replies import page_of
from ..schemas.errors import Refusal, invalid
from ..schemas.policy import Caller
from ..store.files import FileStore, chunks_of
from ..store.text_files import UnreadableText, lines_of
from ..store.uploads import Upload, Uploads, file_id

# Room for the form around the file.
_FORM_BYTES = 64 * 1024
_TOO_LARGE = f"The file is above the limit of {MAX_FILE_BYTES} bytes (200 MB)."
_ADVICE = "Split it, or let `fairlane run` do so."

_PURPOSES = ["batch", "table"]
_NAME_CHARS = 255

_FORM: dict[str, Any] = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"type": "string", "enum": _PURPOSES},
        "expires_after[anchor]": {"type": "string", "enum": ["created_at"]},
        "expires_after[seconds]": {
            "type": "integer",
            "minimum": MIN_FILE_LIFE_S,
            "maximum": MAX_FILE_LIFE_S,
            "example": MAX_FILE_LIFE_S,
        },
    },
}


class _FormParser(MultiPartParser):
    # An upload that stalls holds this much memory.
    spool_max_size = 64 * 1024


async def find_file(files: FileStore, namespace: str, id: str, param: str | None = None) -> Upload:
    if upload := await in_store(lambda: Uploads(files).get(namespace, id)):
        return upload
    raise Refusal(404, "file_not_found", "There is no such file.", param=param)


async def require_room(files: FileStore, caller: Caller, size: int, param: str | None) -> None:
    """Refuses unless the tenant may store this many more bytes."""
    room = caller.settings.max_stored_bytes
    if await in_store(lambda: Uploads(files).stored_bytes(caller.namespace)) + size > room:
        message = f"This tenant's files may take {room} bytes in all. Delete some."
        raise Refusal(413, "storage_full", message, param=param)


def download(chunks: Iterator[bytes] | AsyncGenerator[bytes], size: int | None = None) -> Response:
    headers = {"X-Content-Type-Options": "nosniff"}
    headers |= {} if size is None else {"Content-Length": str(size)}
    return StreamingResponse(chunks, headers=headers, media_type="application/octet-stream")


async def download_file(files: FileStore, namespace: str, id: str) -> Response:
    upload = await find_file(files, namespace, id)
    return download(files.chunks(Uploads.content(namespace, id)), upload.bytes)


def add_file_routes(app: FastAPI, auth: Auth, files: FileStore, threads: RequestThreads) -> None:
    uploads = Uploads(files)
    tags: list[Any] = ["Batches"]
    body = {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}

    @app.post("/v1/files", openapi_extra={"requestBody": body}, tags=tags)
    async def upload_file(request: Request) -> Response:
        """Store a file of requests for a batch, or a table for reports."""
        caller = auth.caller(request)
        require_store(files)
        form = await _form(request)
        try:
            if unknown := sorted(form.keys() - _FORM["properties"].keys()):
                raise invalid(name := unknown[0][:100], f"Unknown field `{name}`.")
            file, life_s = form.get("file"), _life_s(form)
            if not isinstance(file, UploadFile):
                raise invalid("file", "`file` is required, as a file.")
            if (purpose := form.get("purpose")) not in _PURPOSES:
                message = "`purpose` must be `batch` or `table`; nothing else uses files."
                raise invalid("purpose", message)
            if (size := file.size or 0) > MAX_FILE_BYTES:
                raise _too_large(_TOO_LARGE)
            await require_room(files, caller, size, "file")
            if purpose == "batch" and await threads.run(
                caller.tenant, size, lambda: _has_too_many_lines(file.file)
            ):
                raise _too_large(f"The file has more than the limit of {MAX_ROWS} requests.")
            named = (_shortened(file.filename or "input.jsonl"), str(purpose), life_s)
            content = (caller.namespace, file_id(time.time()), chunks_of(file.file))
            return json_response(await in_store(lambda: uploads.put(*content, *named)))
        finally:
            await form.close()

    @app.get("/v1/files", tags=tags)
    async def list_files(
        request: Request,
        purpose: str | None = None,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        """The caller's files, with the bytes that all of them take and may take."""
        caller = auth.caller(request)

        def read() -> tuple[list[Upload], int]:
            found = uploads.after(caller.namespace, after, order == "desc")
            wanted = (each for each in found if purpose in (None, each.purpose))
            return list(itertools.islice(wanted, limit + 1)), uploads.stored_bytes(caller.namespace)

        page, stored = await in_store(read)
        room = {"stored_bytes": stored, "max_stored_bytes": caller.settings.max_stored_bytes}
        return json_response(page_of(page, [each.id for each in page], limit) | room)

    @app.get("/v1/files/{file_id}", tags=tags)
    async def get_file(request: Request, file_id: str) -> Response:
        return json_response(await find_file(files, auth.namespace(request), file_id))

    @app.get("/v1/files/{file_id}/content", tags=tags)
    async def get_file_content(request: Request, file_id: str) -> Response:
        return await download_file(files, auth.namespace(request), file_id)

    @app.delete("/v1/files/{file_id}", tags=tags)
    async def delete_file(request: Request, file_id: str) -> dict[str, Any]:
        """A batch that is past validating has its own copy, and goes on."""
        namespace = auth.namespace(request)
        await find_file(files, namespace, file_id)
        await in_store(lambda: uploads.delete(namespace, file_id))
        return {"id": file_id, "object": "file", "deleted": True}


async def _form(request: Request) -> FormData:
    headers = request.headers
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise Refusal(415, "unsupported_media_type", "Content-Type must be multipart/form-data.")
    if int(headers.get("content-length", 0)) > MAX_FILE_BYTES + _FORM_BYTES:
        raise _too_large(_TOO_LARGE)

    async def bounded() -> AsyncGenerator[bytes]:
        size = 0
        async for chunk in open_request(request).chunks(on_disk=True):
            if (size := size + len(chunk)) > MAX_FILE_BYTES + _FORM_BYTES:
                raise _too_large(_TOO_LARGE)
            yield chunk

    try:
        return await _FormParser(headers, bounded(), max_files=1, max_fields=16).parse()
    except (MultiPartException, ValueError, LookupError):
        raise invalid(None, "The body is not a valid form with one `file`.") from None
    except OSError:
        raise Refusal(503, "disk_full", "This server's disk is full.", retry_after_s=5) from None


def _life_s(form: FormData) -> int:
    anchor, seconds = form.get("expires_after[anchor]"), form.get("expires_after[seconds]")
    if anchor is None and seconds is None:
        return MAX_FILE_LIFE_S
    is_number = isinstance(seconds, str) and seconds.isdecimal() and len(seconds) < 10
    if anchor != "created_at" or not (
        is_number and MIN_FILE_LIFE_S <= int(str(seconds)) <= MAX_FILE_LIFE_S
    ):
        span = f"{MIN_FILE_LIFE_S} to {MAX_FILE_LIFE_S} seconds"
        message = f"`expires_after` needs the anchor `created_at`, and {span}."
        raise invalid("expires_after", message)
    return int(str(seconds))


def _shortened(name: str) -> str:
    """A long name loses its middle, since its end says which format the file has."""
    return name if len(name) <= _NAME_CHARS else name[: _NAME_CHARS - 16] + name[-16:]


def _has_too_many_lines(file: IO[bytes]) -> bool:
    try:
        return any(itertools.islice(lines_of(file, 64 * 1024), MAX_ROWS, None))
    except UnreadableText:
        # That is for a batch's validation to report.
        return False


def _too_large(message: str) -> Refusal:
    return Refusal(413, "file_too_large", f"{message} {_ADVICE}", param="file")
