"""Batches through the `openai` client."""

import json

from .deployment import eventually

COMPLETIONS = "/v1/completions"


def line(name, body=None, url=COMPLETIONS):
    body = {"prompt": f"Row {name}", "max_tokens": 4} | (body or {})
    body = {key: value for key, value in body.items() if key != "prompt" or url == COMPLETIONS}
    return json.dumps(
        {"custom_id": str(name), "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def start(api, lines, url=COMPLETIONS, window="24h", encoding="utf-8", name="in.jsonl"):
    file = api.openai.files.create(file=(name, "\n".join(lines).encode(encoding)), purpose="batch")
    return api.openai.batches.create(input_file_id=file.id, endpoint=url, completion_window=window)


def when(api, batch, check):
    return eventually(lambda: check(now := api.openai.batches.retrieve(batch.id)) and now, 150)


def ended(api, batch):
    return when(api, batch, lambda b: b.status in ("completed", "failed", "expired", "cancelled"))


def by_id(data):
    rows = [json.loads(each) for each in data.splitlines()]
    assert len({row["custom_id"] for row in rows}) == len({row["id"] for row in rows}) == len(rows)
    return {row["custom_id"]: row for row in rows}


def results(api, batch):
    ids = (batch.output_file_id, batch.error_file_id)
    return [by_id(api.openai.files.content(each).read()) if each else {} for each in ids]
