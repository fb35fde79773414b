"""A server that answers as vLLM, SGLang or llama.cpp would, from a script that a test sets."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from fairlane.engine.upstream.handshake import SAMPLE


@contextmanager
def mock_upstream(tokenizer, owner="vllm"):
    """`answer(body)` gives a status with its message, or the events of a stream."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            llama = {"total_slots": 3, "default_generation_settings": {"n_ctx": 200}}
            models = {"data": [{"id": "theirs", "owned_by": owner}]}
            self.send(server.status, llama if self.path == "/props" else models)

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/tokenize":
                return self.send(200, {"tokens": server.sample_ids})
            server.asked.append((self.path, self.headers, body))
            answer = server.answer(body)
            if isinstance(answer, tuple):
                return self.send(answer[0], {"error": {"message": answer[1]}})
            self.send_response(200)
            self.end_headers()
            with suppress(OSError):
                for event in answer:
                    self.wfile.write(f": ping\n\ndata: {json.dumps(event)}\n\n".encode())
            return None

        def send(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.status, server.asked = f"http://127.0.0.1:{server.server_port}", 200, []
        server.sample_ids = tokenizer.encode(SAMPLE, add_special_tokens=False).ids
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def chunk(finish_reason=None, **choice):
    return {"choices": [{"finish_reason": finish_reason, **choice}]}
