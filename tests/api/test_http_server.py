"""What stands between a client and the routes: the connection, CORS and a proxy's prefix."""

import asyncio
import gc
import json
import re
from contextlib import asynccontextmanager

import httpx
import pytest

from fairlane.api.http.cors import allow_origins
from fairlane.api.http.open_requests import OpenRequest
from fairlane.api.http.root_path import under_root_path
from fairlane.api.jobs.catalog import Catalog
from fairlane.cli.process import http_connection
from fairlane.cli.process.http_server import HttpServer, Listener

from ..in_process import replica

H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
PAGE = {"Origin": "https://app.example"}
POLICY = {"tenants": {"a": {"keys": ["key"], "admin": True}}}
KEY = {"Authorization": "Bearer key"}


@pytest.fixture
def with_app(tmp_path, tiny_model_files):
    """As a decorator, it runs the coroutine that follows."""

    async def main(play):
        async with replica(tmp_path, tiny_model_files) as client:
            await play(client.app)

    return lambda play: asyncio.run(main(play))


@asynccontextmanager
async def connections(app, head_timeout_s=75):
    listener, writers = Listener("127.0.0.1", 0), []
    server = HttpServer(app, listener)
    server.config.timeout_keep_alive = head_timeout_s

    async def send(text):
        reader, writer = await asyncio.open_connection(*listener.socket.getsockname())
        writers.append(writer)
        writer.write(text.encode())
        return reader, writer

    try:
        yield send
    finally:
        for writer in writers:
            writer.close()
        server.should_exit = True
        await server.task


def client_of(app):
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url="http://proxy.localhost")


def post(headers, words, is_chunked=False):
    body = json.dumps({"prompt": " word" * words})
    if is_chunked:
        chunks = "".join(f"{len(part):x}\r\n{part}\r\n" for part in (body[:5], body[5:], ""))
        return f"POST /tokenize HTTP/1.1\r\n{headers}Transfer-Encoding: chunked\r\n\r\n{chunks}"
    return f"POST /tokenize HTTP/1.1\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}"


@pytest.mark.parametrize("read_bytes", [1, 61, 32 * 1024])
def test_an_offer_to_upgrade_is_answered_as_plain_http(with_app, monkeypatch, read_bytes):
    monkeypatch.setattr(http_connection, "_buffer", memoryview(bytearray(read_bytes)))
    many = 30 * read_bytes // 8

    @with_app
    async def _(app):
        requests = [
            *(post(H2C, 1), post(H2C, 2, is_chunked=True), post("", 3), post(H2C, many)),
            "GET /health HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
            post(H2C.replace("Upgrade,", "Upgrade, close,"), 4),
        ]
        async with connections(app) as send:
            reader, _ = await send("".join(requests))
            replies = (await reader.read()).decode()
        assert re.findall(r"HTTP/1.1 (\d+)", replies) == ["200"] * len(requests)
        assert list(map(int, re.findall(r'"count":(\d+)', replies))) == [1, 2, 3, many, 4]


def test_an_offer_to_upgrade_lifts_no_bound(with_app):
    @with_app
    async def _(app):
        start = f"POST /tokenize HTTP/1.1\r\n{H2C}"
        async with connections(app) as send:
            for text, status in [
                (f"{start}Content-Length: {2**22 + 1}\r\n\r\n", 413),
                (post(H2C, 2**20, is_chunked=True), 413),
                (f"{start}X-Padding: {'x' * 2**17}", 400),
                (f"{start}Content-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
                (f"CONNECT / HTTP/1.1\r\n{H2C}\r\n", 400),
                (f"{start}Content-Length: 2\r\nExpect: 100-continue\r\n\r\n", 100),
            ]:
                reader, _ = await send(text)
                assert int((await reader.readline()).split()[1]) == status, text[:200]


def test_a_head_has_a_time_limit_which_ends_when_it_is_whole(with_app):
    @with_app
    async def _(app):
        async with connections(app, head_timeout_s=0.3) as send:
            slow_body, rest = await send(post("Connection: close\r\n", 2)[:-1])
            silent, _ = await send("")
            second_head, writer = await send("GET /health HTTP/1.1\r\n\r\n")
            assert b" 200 " in await second_head.readline()
            writer.write(b"GET /health HTTP/1.1\r\nHost")
            assert b"HTTP" not in await silent.read() + await second_head.read()
            rest.write(b"}")
            assert b'"count":2' in await slow_body.read()


def test_requests_leave_no_cycles_for_the_garbage_collector(with_app, request):
    @with_app
    async def _(app):
        request.addfinalizer(gc.enable)
        gc.disable()
        before = sum(type(each) is OpenRequest for each in gc.get_objects())
        job = json.dumps({"url": "/v1/completions", "body": {"prompt": "Hi"}})
        async with connections(app) as send:
            reader, _ = await send(
                f"POST /v1/jobs HTTP/1.1\r\nContent-Length: {len(job)}\r\n\r\n{job}"
                "HEAD /health HTTP/1.1\r\n\r\nGET /health HTTP/1.1\r\nConnection: close\r\n\r\n"
            )
            assert re.findall(rb"HTTP/1.1 (\d+)", await reader.read()) == [b"202", b"405", b"200"]
        assert sum(type(each) is OpenRequest for each in gc.get_objects()) <= before


def test_only_the_allowed_origins_may_read_replies(with_app, monkeypatch):
    asking = {"Access-Control-Request-Method": "POST"}
    asking["Access-Control-Request-Headers"] = "authorization,x-api-key,anthropic-version"

    def origin_of(reply):
        return reply.headers.get("Access-Control-Allow-Origin")

    @with_app
    async def _(app):
        client = client_of(allow_origins(app, ["https://App.example:443/", "http://other:8080"]))
        await client.put("/admin/policy", json=POLICY)
        preflight = await client.options("/v1/messages", headers=PAGE | asking)
        assert (preflight.status_code, origin_of(preflight)) == (200, PAGE["Origin"])
        assert "x-api-key" in preflight.headers["Access-Control-Allow-Headers"]

        body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"type": "hosted"}]}
        submitted = {"url": "/v1/messages", "body": body}
        accepted = await client.post("/v1/jobs", json=submitted, headers=PAGE | KEY)
        job = accepted.headers["Location"]
        await client.post(f"{job}/cancel", headers=KEY)
        stream = await client.get(f"{job}/events", headers=PAGE | KEY)
        refused = await client.get(job, headers=PAGE)
        monkeypatch.setattr(Catalog, "resolve", None)
        broken = await client.get("/v1/models/tiny", headers=PAGE | KEY)
        for reply, status in ((accepted, 202), (stream, 200), (refused, 401), (broken, 500)):
            assert (reply.status_code, origin_of(reply)) == (status, PAGE["Origin"])
            exposed = reply.headers["Access-Control-Expose-Headers"].lower().split(", ")
            own = {name for name in reply.headers if not name.startswith(("access-", "content-"))}
            assert own - {"vary", "cache-control", "x-accel-buffering"} <= set(exposed)

        for origins, allowed in (([], None), (["https://app.example.org"], None), (["*"], "*")):
            other = client_of(allow_origins(app, origins))
            assert origin_of(await other.options("/v1/jobs", headers=PAGE | asking)) == allowed
            assert origin_of(await other.get("/health", headers=PAGE)) == allowed


@pytest.mark.parametrize("root", ["/team/llm", "/inference"])
def test_a_proxy_may_strip_the_root_path_or_not(with_app, root):
    @with_app
    async def _(app):
        client = client_of(under_root_path(app, f"{root}/"))
        await client.put("/admin/policy", json=POLICY)
        for sent in ("", root):
            job = await client.post(
                f"{sent}/v1/jobs",
                json={"url": "/v1/completions", "body": {"prompt": "Hi"}},
                headers=KEY,
            )
            assert job.headers["Location"] == f"{root}/v1/jobs/{job.json()['id']}"
            for path in ("/v1/messages", "/inference/v1/generate", "/admin/cancel"):
                refused = await client.post(sent + path)
                assert refused.status_code == 401
                assert ("type" in refused.json()) == (path == "/v1/messages")
            slashed = await client.get(f"{sent}/v1/jobs/")
            assert slashed.headers["Location"] == f"http://proxy.localhost{root}/v1/jobs"

            assert f"'{root}/openapi.json'" in (await client.get(f"{sent}/docs")).text
            document = (await client.get(f"{sent}/openapi.json")).json()
            assert document["servers"] == [{"url": root}]
            assert "MessagesRequest" in document["components"]["schemas"]
            for page in (sent or "/", f"{sent}/"):
                links = re.findall(r'(?:href|src)="([^"#]+)"', (await client.get(page)).text)
                assert f"{root}/dashboard/main.js" in links
                for link in links:
                    assert link.startswith(root) and (await client.get(link)).is_success
        assert (await client.get(f"{root}x/health")).status_code == 404
