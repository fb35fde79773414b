"""Reports, on a model whose answer shows which row it was given."""

import io
import json
import re
import threading
from contextlib import contextmanager

import openpyxl

from .deployment import TENANTS, Deployment, eventually
from .mock_upstream import chunk, mock_upstream

PROMPT = "Shout: {text}"
FIELDS = [{"name": "topic", "choices": ["billing", "app"]}, {"name": "letters", "type": "integer"}]
ENDINGS = ("completed", "failed", "expired", "cancelled")


@contextmanager
def shouting_site(folder, tiny, tokenizer, **tenants):
    """A deployment whose model repeats a row's text in capitals, or gives its `FIELDS`.

    It says nothing to `mute`. Until `site.release` is set, it refuses `flaky` and holds `held` up.
    """

    def stream(text, said):
        if "held" in text:
            site.release.wait(100)
        yield chunk(token_ids=tokenizer.encode(said, add_special_tokens=False).ids)
        yield chunk("stop")

    def answer(body):
        asked = re.search(r"Shout: (.*)", tokenizer.decode(body["prompt"]))
        text = asked[1] if asked else ""
        site.asked.append(text)
        if "flaky" in text and not site.release.is_set():
            return 400, "Not now."
        fields = {"topic": "billing" if "charged" in text else "app", "letters": len(text)}
        said = json.dumps(fields) if "structured_outputs" in body else text.upper()
        return stream(text, " " if "mute" in text else said)

    with mock_upstream(tokenizer, context=1000) as server, Deployment(folder, tiny) as site:
        server.answer, site.release, site.asked = answer, threading.Event(), []
        site.start("worker", "--upstream", server.url, "--max-num-seqs", 8)
        api = site.api()
        named = {name: {"keys": [f"{name}-key"], **each} for name, each in tenants.items()}
        api.set_policy(tenants=TENANTS | named)
        site.ops, site.acme = api.with_key("ops-key"), api.with_key("acme-key")
        eventually(lambda: site.ops.queue()["workers"])
        try:
            yield site
        finally:
            site.release.set()


def table_of(*texts):
    return "id,text\n" + "".join(f"{n:03},{text}\n" for n, text in enumerate(texts, 1))


def workbook(**sheets):
    book, file = openpyxl.Workbook(write_only=True), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def ok(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()


def upload(api, content, name="tickets.csv"):
    """Returns the table's id."""
    form = {"files": {"file": (name, content)}, "data": {"purpose": "table"}}
    return ok(api.post("/v1/files", **form))["id"]


def start_report(api, content, name="tickets.csv", **settings):
    body = {"file_id": upload(api, content, name), "prompt": PROMPT, "max_tokens": 99} | settings
    return ok(api.post("/v1/reports", json=body))


def report_when(api, report, check=lambda report: report["status"] in ENDINGS):
    return eventually(lambda: check(now := ok(api.get(f"/v1/reports/{report['id']}"))) and now)
