"""The API fetches the images for an upstream, which is given no URL to follow."""

import base64
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from fairlane.protocols.registry import ADAPTERS
from fairlane.protocols.rendering import Renderer
from fairlane.protocols.settings import RenderFlags
from fairlane.schemas.errors import Refusal
from fairlane.schemas.validation import validate

CHAT = "/v1/chat/completions"


def saved(kind):
    Image.new("RGB", (2, 2)).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.fixture(scope="module")
def site():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/png")
            self.end_headers()
            self.wfile.write(b"" if self.path == "/moved" else saved(self.path[1:]))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(params=["upstream", "relays_chat"])
def sent(request, tiny_model_files):
    def parts_sent(part, hosts=(), path=CHAT):
        flags = RenderFlags(allowed_media_domains=hosts, **{request.param: True})
        field = "input" if path == "/v1/responses" else "messages"
        body = {field: [{"role": "user", "content": [part]}]}
        body |= {"max_tokens": 5} if path == "/v1/messages" else {}
        adapter, renderer = ADAPTERS[path], Renderer.for_workers(tiny_model_files, flags, ())
        rendered = adapter.render(renderer, validate(adapter.request_type, body), None)
        return rendered.chat["messages"][-1]["content"]

    return parts_sent


def forms(url):
    return [
        (CHAT, {"type": "image_url", "image_url": {"url": url}}),
        (CHAT, {"type": "image_url", "image_url": url}),
        ("/v1/responses", {"type": "input_image", "image_url": url}),
        ("/v1/messages", {"type": "image", "source": {"type": "url", "url": url}}),
    ]


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp", "gif"])
def test_an_image_on_an_allowed_host_is_sent_inline(sent, site, kind):
    inline = f"data:image/{kind};base64,{base64.b64encode(saved(kind)).decode()}"
    for path, part in forms(f"{site}/{kind}"):
        assert sent(part, ("127.0.0.1",), path)[0]["image_url"]["url"] == inline


def test_other_hosts_files_and_redirects_are_refused(sent, site, tmp_path):
    (file := tmp_path / "own.png").write_bytes(saved("png"))
    for url, hosts, cause in (
        (f"{site}/png", (), "--allowed-media-domains"),
        (file.as_uri(), ("127.0.0.1",), "--allowed-media-domains"),
        (str(file), ("127.0.0.1",), "--allowed-media-domains"),
        (f"{site}/moved", ("127.0.0.1",), "status 302"),
    ):
        for path, part in forms(url):
            with pytest.raises(Refusal, match=cause):
                sent(part, hosts, path)


def test_no_other_media_goes_along(sent, site):
    image = {"url": "data:image/png;base64,AAAA", "detail": "low"}
    extra = {"uuid": "another's", "video_url": {"url": site}}
    part = {"type": "image_url", "image_url": image}
    assert sent(part | extra | {"image_url": image | extra}) == [part]
    for kind in ("video_url", "audio_url", "image_embeds"):
        with pytest.raises(Refusal, match="type"):
            sent({"type": kind, kind: {"url": site}})
