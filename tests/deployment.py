"""Real Fairlane processes, and a client for them."""

import json
import time
import uuid
from contextlib import ExitStack

import httpx
import openai

from devkit.processes import FAIRLANE, QUICK, Fairlane

# A job that runs for longer than any test.
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}
TENANTS = {
    "ops": {"keys": ["ops-key"], "admin": True},
    "acme": {"keys": ["acme-key"]},
    "capped": {"keys": ["capped-key"], "max_queued": 2},
}


class Deployment(ExitStack):
    """Workers run the quick engine, unless `real` is set."""

    def __init__(self, folder, model, log_flags, real=False):
        super().__init__()
        self.real = real
        self.folder = folder
        self.log_flags = [*log_flags, "--topic-prefix", uuid.uuid4().hex[:8]]
        self.model_flags = ["--model", model, "--served-model-name", "tiny"]
        self.processes = []

    def __exit__(self, *failure):
        super().__exit__(*failure)
        for process in self.processes:
            print(process.output)
            assert "Traceback" not in process.output

    def start(self, role, *flags):
        model = [] if "--model" in flags else self.model_flags
        threads = [] if role == "api" else ["--threads", 1]
        flags = [*self.log_flags, *model, *threads, *flags]
        program = [FAIRLANE] if self.real else QUICK
        process = Fairlane(role, *flags, folder=self.folder, program=program)
        self.processes.append(self.enter_context(process))
        return process

    def api(self, *flags, role="api"):
        return self.connect(self.start(role, *flags))

    def connect(self, server):
        return self.enter_context(Api(server.ready()))

    def worker(self, *flags):
        return self.start("worker", *flags).ready()


class Api(httpx.Client):
    def __init__(self, server, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        super().__init__(base_url=server.url, headers=headers, timeout=120, trust_env=False)
        self.server = server
        self.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key=key or "-", max_retries=0)

    def with_key(self, key):
        return Api(self.server, key)

    def offer(self, body=None, headers=None, **fields):
        body = {"prompt": "Hello", "max_tokens": 4, "temperature": 0} | (body or {})
        job = {"url": "/v1/completions", "body": body, **fields}
        return self.post("/v1/jobs", json=job, headers=headers)

    def submit(self, body=None, headers=None, **fields):
        reply = self.offer(body, headers, **fields)
        assert reply.status_code == 202, reply.text
        return reply.json()

    def job(self, job, wait=0):
        return self.get(f"/v1/jobs/{job['id']}", params={"wait": wait}).raise_for_status().json()

    def outcome(self, job):
        return self.job(job, wait=100)

    def when(self, job, status):
        return eventually(lambda: (now := self.job(job))["status"] == status and now)

    def cancel(self, job):
        return self.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status().json()

    def jobs(self, **filters):
        return self.get("/v1/jobs", params=filters).raise_for_status().json()["data"]

    def start_batch(self, rows, body):
        row = {"method": "POST", "url": "/v1/completions", "body": {"prompt": "Hello"} | body}
        lines = "\n".join(json.dumps(row | {"custom_id": str(n)}) for n in range(rows))
        file = self.openai.files.create(file=("in.jsonl", lines.encode()), purpose="batch")
        return self.openai.batches.create(
            input_file_id=file.id, endpoint=row["url"], completion_window="24h"
        )

    def queue(self):
        return self.get("/v1/queue").raise_for_status().json()["models"][0]

    def set_policy(self, **policy):
        reply = self.put("/admin/policy", json=policy)
        assert reply.status_code == 200, reply.text

    def events(self, job, last_id=None):
        """Yields (id, name, data)."""
        headers = {"Last-Event-ID": last_id} if last_id else {}
        with self.stream("GET", f"/v1/jobs/{job['id']}/events", headers=headers) as reply:
            fields = {}
            for line in reply.raise_for_status().iter_lines():
                if line:
                    name, _, fields[name] = line.partition(": ")
                else:
                    yield fields["id"], fields["event"], json.loads(fields["data"])


def text_of(job):
    return job["result"]["choices"][0]["text"]


def streamed_text(events):
    return "".join(data["text"] for _, name, data in events if name == "delta")


def eventually(check, patience_s=60):
    deadline = time.monotonic() + patience_s
    while not (result := check()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result
