"""The dashboard's files. They hold no data, so they need no key."""

import asyncio
import gzip
import hashlib
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from fastapi import FastAPI, HTTPException, Request, Response

_FOLDER = Path(__file__).parent.with_name("dashboard")
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# The chart library is served from its makers' package, which is never imported.
_BOKEH_FILES = ("bokeh.min.js", "bokeh-api.min.js")
_HEADERS = {
    # Even if a prompt did get into the page as markup, it could run nothing and reach nobody.
    # Bokeh makes <style> elements.
    "Content-Security-Policy": "default-src 'self'; style-src-elem 'self' 'unsafe-inline'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types bokeh",
    "X-Content-Type-Options": "nosniff",
    # A browser keeps each file, and asks whether it has changed.
    "Cache-Control": "no-cache",
}


class _Content(NamedTuple):
    plain: bytes
    compressed: bytes
    etag: str


def add_dashboard_routes(app: FastAPI) -> None:
    page = (_FOLDER / "index.html").read_text()
    files = {
        file.relative_to(_FOLDER).as_posix(): file
        for file in _FOLDER.rglob("*")
        if file.suffix in _TYPES
    }
    bokeh = Path(str(distribution("bokeh").locate_file("bokeh/server/static/js")))
    files |= {f"bokeh/{name}": bokeh / name for name in _BOKEH_FILES}

    @app.get("/", include_in_schema=False)
    async def get_page(request: Request) -> Response:
        text = page
        if root := request.scope.get("root_path"):
            # Relative links would lead astray from /llm, as opposed to /llm/.
            text = page.replace('="dashboard/', f'="{quote(root)}/dashboard/')
        return Response(text, media_type="text/html", headers=_HEADERS)

    @app.get("/dashboard/{name:path}", include_in_schema=False)
    async def get_file(request: Request, name: str) -> Response:
        if not (file := files.get(name)):
            raise HTTPException(404)
        content = await asyncio.to_thread(_read, file)
        headers = _HEADERS | {"ETag": content.etag, "Vary": "Accept-Encoding"}
        if request.headers.get("if-none-match") == content.etag:
            return Response(status_code=304, headers=headers)
        if "gzip" in request.headers.get("accept-encoding", ""):
            headers["Content-Encoding"] = "gzip"
            return Response(content.compressed, 200, headers, _TYPES[file.suffix])
        return Response(content.plain, 200, headers, _TYPES[file.suffix])


@cache
def _read(file: Path) -> _Content:
    plain = file.read_bytes()
    return _Content(plain, gzip.compress(plain, 6), f'W/"{hashlib.sha256(plain).hexdigest()[:32]}"')
