"""The examples on /docs, tried on every route."""

import json
import re

import pytest

from fairlane.api.examples import EXAMPLES

from ..batching import line
from ..deployment import ENDLESS, TENANTS, Deployment


def examples(api):
    """Yields each route that takes JSON, as its method, its path and its example."""
    for path, operations in api.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            if media := operation.get("requestBody", {}).get("content", {}).get("application/json"):
                assert "examples" in media, f"api/examples.py lacks {method.upper()} {path}"
                yield method.upper(), path, *media["examples"].values()


def needs_more(example):
    return example["description"].startswith("Needs ")


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny, tiny_embedder):
    """A service with keys, settings of its own, and an embedding model too."""
    with Deployment(tmp_path_factory.mktemp("examples"), tiny) as site:
        site.model_flags += ["--model", tiny_embedder, "--served-model-name", "embedder"]
        api = site.api(role="serve")
        api.set_policy(tenants=TENANTS, queue={"capacity": 500})
        yield api.with_key("ops-key")


def test_each_example_works_on_the_default_service_or_says_what_it_needs(embedded):
    api = embedded.api(role="serve")
    found, policy = list(examples(api)), api.get("/admin/policy").json()
    assert {f"{method} {path}" for method, path, _ in found} == EXAMPLES.keys()
    for method, path, example in found:
        reply = api.request(method, path, json=example["value"])
        assert reply.is_success != needs_more(example), (method, path, reply.text)
    assert api.get("/admin/policy").json() == policy


def test_no_example_harms_a_service_that_is_in_use(site):
    job, policy = site.submit(ENDLESS, lane="batch"), site.get("/admin/policy").json()
    for method, path, example in examples(site):
        assert site.request(method, path, json=example["value"]).status_code < 500
    after = site.get("/admin/policy").json()
    assert after["tenants"].pop("example")["keys"] == [] and after == policy
    assert site.job(job)["finished_at"] is None
    assert site.get("/admin/keys").json()["data"] == []
    assert site.get("/admin/partitions").json()["count"] == 1
    site.cancel(job)


def test_each_example_works_once_it_has_what_it_needs(site):
    for each in site.get("/admin/tenants").json()["data"]:
        if each["name"] == "example":
            site.delete(f"/admin/tenants/{each['id']}")
    tenant = {"name": "heavy", "settings": {"weight": 2}}
    file = site.openai.files.create(file=("in.jsonl", line(0).encode()), purpose="batch")
    given = {
        "{job_id}": site.submit(ENDLESS)["id"],
        "{tenant_id}": site.post("/admin/tenants", json=tenant).json()["id"],
        "{batch_id}": site.start_batch(1, ENDLESS).id,
        "FILE_ID": file.id,
        "TABLE_ID": site.openai.files.create(file=("in.csv", b"text\nHi"), purpose="table").id,
        "TENANT": "acme",
    }

    def filled(text):
        return re.sub(r"\{\w+\}|\b[A-Z_]{6,}\b", lambda found: given.get(found[0], found[0]), text)

    for method, path, example in examples(site):
        if needs_more(example):
            body = json.loads(filled(json.dumps(example["value"])))
            reply = site.request(method, filled(path), json=body)
            assert reply.is_success, (method, path, reply.text)
