"""Named keys, aliases, usage, budgets and the audit log, on two replicas."""

import asyncio
import csv
import io
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from fairlane.cli.main import fairlane
from fairlane.client import Client, FairlaneError
from fairlane.schemas.times import iso

from ..batching import ended, line, results, start
from ..deployment import ENDLESS, TENANTS, Deployment, eventually
from ..in_process import offer, replica
from ..policies import POLICY, accepts, configured

ADMIN = {"ops": TENANTS["ops"]}


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny, kafka):
    folder = tmp_path_factory.mktemp("accounts")
    with Deployment(folder, tiny, ["--kafka", kafka.address]) as site:
        site.model_flags += ["--model", tiny, "--served-model-name", "other"]
        servers = [site.start("serve"), site.start("api")]
        site.first, site.second = (site.connect(each).with_key("ops-key") for each in servers)
        yield site


@pytest.fixture
def tenant(site, unique):
    """Puts a new tenant into the policy, and gives its client."""

    def set_up(aliases=None, **settings):
        tenants = ADMIN | {unique: {"keys": [unique], **settings}}
        site.first.set_policy(tenants=tenants, aliases=aliases or {})
        eventually(lambda: accepts(site.second, unique))
        return site.first.with_key(unique)

    return set_up


def command(api, text, key="ops-key"):
    env = {"FAIRLANE_URL": api.server.url, "FAIRLANE_API_KEY": key}
    done = CliRunner().invoke(fairlane, text, env=env, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout) if "--json" in text else done.stdout


def usage(api, **query):
    return api.get("/v1/usage", params=query).raise_for_status().json()["data"]


def test_keys_made_at_once_on_two_replicas_all_work_until_revoked(site, tenant, unique):
    tenant()

    def create(number):
        body = {"tenant": unique, "name": f"key {number}"}
        return (site.first, site.second)[number % 2].post("/admin/keys", json=body).json()

    with ThreadPoolExecutor(6) as pool:
        gone, *kept = made = list(pool.map(create, range(6)))
    assert command(site.first, f"keys revoke {gone['id']} --json")["status"] == "revoked"
    for api in (site.first, site.second):
        listed = command(api, f"keys list --tenant {unique} --json")["data"]
        assert {each["id"] for each in listed} == {each["id"] for each in made}
        assert [accepts(api, each["key"]) for each in made] == [False] + [True] * 5
        assert "revoked" in api.with_key(gone["key"]).get("/v1/models").json()["error"]["message"]
    shown = command(site.second, "keys list") + command(site.second, "audit")
    assert "key 3" in shown and "key.revoke" in shown
    assert not any(each["key"] in shown + site.first.server.output for each in made)
    assert command(site.second, "audit --limit 1 --json")["data"][0]["details"]["id"] == gone["id"]
    site.first.set_policy(tenants=ADMIN)
    assert not accepts(site.first, kept[0]["key"])


@pytest.mark.parametrize(
    "change",
    [
        {"tenant": "nobody"},
        {"name": ""},
        {"expires": 4e9},
        *({"expires_at": each} for each in (1000, "2020-01-01", "soon", 4e12, True)),
    ],
)
def test_a_mistaken_key_is_refused_by_field(site, tenant, change):
    tenant()
    reply = site.first.post("/admin/keys", json={"tenant": "ops", "name": "n"} | change)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, *change)


def test_a_key_expires_and_no_restart_or_edit_revives_a_revoked_one(embedded):
    path = configured(embedded)
    api = embedded.api("--config", path).with_key("sk-ops")
    brief, gone, kept = (
        command(api, f"keys create --tenant acme --name n --json {flag}", "sk-ops")
        for flag in ("--expires-at 1h", "", "--expires-at 2099-01-01")
    )
    assert accepts(api, brief["key"])
    api.delete(f"/admin/keys/{gone['id']}").raise_for_status()
    api.server.stop()
    embedded.clock.advance(3700)
    path.write_text(POLICY.replace('"sk-acme"', f'"{gone["key"]}"'))
    api = embedded.api("--config", path).with_key("sk-ops")
    assert [accepts(api, each["key"]) for each in (brief, gone, kept)] == [False, False, True]
    entries = api.get("/admin/audit").json()["data"]
    assert [each["action"] for each in entries[:2]] == ["policy.file", "key.revoke"]
    assert entries[0]["details"]["settings"] == ["tenants.acme.keys"]
    assert api.get("/version").json() == {
        "version": api.get("/openapi.json").json()["info"]["version"]
    }


def test_a_key_works_through_its_last_day_even_if_the_clocks_change(site, tenant, monkeypatch):
    def expiry(text):
        return iso(command(site.first, f"{create} {text}")["expires_at"])

    tenant()
    create = "keys create --tenant ops --name n --json --expires-at"
    with monkeypatch.context() as in_berlin:
        in_berlin.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        found = list(
            map(expiry, ("2037-03-29", "2037-10-25", "2037-07-01T18:00", "2037-07-01T18Z"))
        )
    time.tzset()
    assert found == [
        "2037-03-29T22:00:00Z",
        "2037-10-25T23:00:00Z",
        "2037-07-01T16:00:00Z",
        "2037-07-01T18:00:00Z",
    ]
    body = {"tenant": "ops", "name": "n", "expires_at": "2037-12-31"}
    made = site.first.post("/admin/keys", json=body).json()
    assert iso(made["expires_at"]) == "2037-12-31T00:00:00Z"


def test_a_tenant_has_only_its_models_on_every_route(site, tenant):
    api = tenant({"chat": "tiny", "next": "absent"}, models=["chat", "next", "not served yet"])
    assert [each.id for each in api.openai.models.list()] == ["chat"]
    assert [each.id for each in site.first.openai.models.list()] == ["tiny", "other", "chat"]
    job = api.outcome(api.submit())
    assert (job["status"], job["model"]) == ("completed", "tiny")
    for name in ("tiny", "other", "next"):
        body = {"model": name, "prompt": "Hi"}
        paths = ("/v1/completions", "/v1/completions/render", "/tokenize")
        replies = [api.offer(body), api.get(f"/v1/models/{name}")]
        for reply in (*replies, *(api.post(path, json=body) for path in paths)):
            assert reply.json()["error"]["code"] == "model_not_found"
            assert reply.json()["error"]["message"].endswith("Models served: chat.")
    done, failed = results(api, ended(api, start(api, [line(0), line(1, {"model": "other"})])))
    assert (list(done), failed["1"]["response"]["status_code"]) == (["0"], 404)
    api = tenant(models=["other"])
    assert api.post(f"/v1/jobs/{job['id']}/retry").json()["error"]["code"] == "model_not_found"


def test_an_alias_is_swapped_under_a_batch_which_keeps_its_model(site, tenant):
    api = tenant({"chat": "tiny"})
    site.first.post("/admin/lanes/batch/pause").raise_for_status()
    batch = start(api, [line(n, {"model": "chat", "max_tokens": 1}) for n in range(400)])
    tenant({"chat": "other"})
    site.first.post("/admin/lanes/batch/resume").raise_for_status()
    assert api.submit({"model": "chat"})["model"] == "other"
    done, _ = results(api, ended(api, batch))
    assert [row["response"]["body"]["model"] for row in done.values()] == ["tiny"] * 400


def test_usage_counts_rows_cancelled_and_deleted_jobs_alike_on_each_replica(site, tenant, unique):
    by_policy = tenant()
    key = site.first.post("/admin/keys", json={"tenant": unique, "name": "n"}).json()
    api, body = site.first.with_key(key["key"]), {"model": "tiny", "prompt": [1000] * 5}
    by_policy.outcome(by_policy.submit(body | {"model": "other"}, lane="interactive"))
    ended(api, start(api, [line(n, body) for n in range(3)]))
    job = api.after_more_output(api.submit(body | ENDLESS))
    cut_short = api.cancel(job)["usage"]["completion_tokens"]
    assert site.second.with_key(unique).delete(f"/v1/jobs/{job['id']}").status_code == 200
    eventually(lambda: api.get(f"/v1/jobs/{job['id']}").status_code == 404)
    assert job["id"] not in str(api.jobs())
    for each in (api, site.second.with_key(unique)):
        rows = usage(each, group_by="lane,model,key")
        assert rows[1].pop("key").startswith("sha256:")
        assert [list(row.values()) for row in rows] == [
            ["batch", "tiny", key["id"], 3, 15, 0, 12],
            ["interactive", "other", 1, 5, 0, 4],
            ["standard", "tiny", key["id"], 1, 5, 0, cut_short],
        ]
    table = command(site.second, f"usage --tenant {unique} --group-by day --csv")
    (row,) = csv.DictReader(io.StringIO(table))
    assert row["jobs"] == "5" and row["day"] in command(api, "usage --group-by day", unique)
    assert usage(api, end="2020-01-01") == []
    for query in ({"group_by": "colour"}, {"start": "March"}, {"start": "2099-01-01"}):
        assert api.get("/v1/usage", params=query).json()["error"]["param"] in query


def test_a_name_in_the_csv_is_no_formula(site):
    site.first.set_policy(tenants=ADMIN | {"=1+1,x": {"keys": ["odd"]}})
    api = site.first.with_key("odd")
    api.outcome(api.submit({"model": "tiny"}))
    assert api.get("/v1/usage?format=csv").text.splitlines()[1].startswith('"\'=1+1,x",1,')


def test_a_budget_stops_jobs_and_rows_and_clients_do_not_retry(site, tenant, unique):
    api = tenant(tokens_per_month=1000, models=["tiny"])
    body = {"prompt": [1000] * 9, "max_tokens": 1}
    done, failed = results(
        api, batch := ended(api, start(api, [line(n, body) for n in range(900)]))
    )
    assert 100 <= len(done) <= 112 and len(done) + len(failed) == 900
    assert {row["response"]["body"]["error"]["code"] for row in failed.values()} == {
        "budget_exceeded"
    }
    other = site.second.with_key(unique)
    assert usage(other)[0]["input_tokens"] == 9 * len(done)
    replies = [api.offer(), other.offer(), api.post(f"/v1/batches/{batch.id}/retry")]
    assert {(each.status_code, each.headers["x-should-retry"]) for each in replies} == {
        (429, "false")
    }
    with pytest.raises(FairlaneError, match="tokens a month"):
        Client(api.server.url, unique).submit(body, url="/v1/completions")
    assert tenant(tokens_per_month=10_000, models=["tiny"]).offer().status_code == 202


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "code"), [(100, 1, "budget_exceeded"), (1, 100, "throttled")]
)
def test_requests_that_come_at_once_get_no_more_than_the_budget_covers(
    tmp_path, tiny_model_files, prompt, max_tokens, code
):
    async def play():
        async with replica(tmp_path, tiny_model_files) as api:
            tenants = {"ops": ADMIN["ops"] | {"tokens_per_month": 200}}
            await api.put("/admin/policy", json={"tenants": tenants})
            api.headers["Authorization"] = "Bearer ops-key"
            body = {"prompt": [1000] * prompt, "max_tokens": max_tokens}
            replies = await asyncio.gather(*(offer(api, body) for _ in range(16)))
            taken = [each.json()["id"] for each in replies if each.status_code == 202]
            refused = {(r.status_code, r.json()["error"]["code"]) for r in replies if r.is_error}
            assert (len(taken), refused) == (2, {(429, code)})
            await api.post(f"/v1/jobs/{taken[0]}/cancel")
            assert [(await offer(api, body)).status_code for _ in range(2)] == [202, 429]

    asyncio.run(play())


def test_rows_wait_while_a_budget_is_reserved_and_fail_only_once_it_is_spent(tenant):
    api = tenant(tokens_per_month=200, models=["tiny"])
    body = {"prompt": [1000], "max_tokens": 9}
    brief = body | {"max_tokens": 150, "stop": list("aeio")}
    done, failed = results(api, ended(api, start(api, [line(n, brief) for n in range(4)])))
    assert (len(done), failed) == (4, {})
    done, failed = results(api, ended(api, start(api, [line(n, body) for n in range(40)])))
    (used,) = usage(api)
    assert 200 <= used["input_tokens"] + used["output_tokens"] < 210 and failed


def test_queued_prompts_count_and_a_new_month_starts_afresh(embedded):
    api = embedded.api()
    api.set_policy(tenants={"ops": ADMIN["ops"] | {"tokens_per_month": 10, "retention_s": "10m"}})
    api = api.with_key("ops-key")
    job = api.submit({"prompt": [1000] * 10})
    assert api.offer().status_code == 429
    embedded.worker()
    assert api.outcome(job)["status"] == "completed" and api.offer().status_code == 429
    embedded.clock.advance(700)
    eventually(lambda: api.get(f"/v1/jobs/{job['id']}").status_code == 404)
    embedded.clock.advance(31 * 86400)
    eventually(lambda: api.offer().status_code == 202)


def test_usage_counts_once_through_a_crash_and_outlives_views_and_topics(embedded):
    def jobs(api):
        return usage(api, start="2020-01-01")[0]["jobs"]

    api = embedded.api(role="serve")
    for _ in range(3):
        api.outcome(api.submit())
    api.server.process.kill()
    api = embedded.api(role="serve")
    api.outcome(api.submit())
    assert jobs(api) == 4
    api.server.stop()
    data = embedded.folder / ".fairlane"
    shutil.rmtree(data / "views")
    api = embedded.api()
    assert jobs(api) == 4
    api.server.stop()
    for each in data.iterdir():
        if each.name != "files":
            shutil.rmtree(each) if each.is_dir() else each.unlink()
    embedded.clock.set(time.time() + 396 * 86400)
    api = embedded.api(role="serve")
    api.outcome(api.submit())
    assert (jobs(api), usage(api)[0]["jobs"]) == (5, 1)


def test_an_admin_lists_others_ended_jobs_and_batches_without_their_text(site, tenant, unique):
    api = tenant(models=["tiny"])
    jobs = [api.outcome(api.submit({"prompt": "private"})) for _ in range(3)]
    batch = ended(api, start(api, [json.dumps({"custom_id": "private"})] * 2))
    query = {"tenant": unique, "status": "completed", "limit": 2}
    first = site.first.get("/admin/jobs", params=query).json()
    second = site.first.get("/admin/jobs", params=query | {"after": first["last_id"]}).json()
    assert [each["id"] for each in first["data"] + second["data"]] == [j["id"] for j in jobs[::-1]]
    batches = site.first.get("/admin/batches", params={"tenant": unique}).json()["data"]
    assert [(each["id"], each["tenant"]) for each in batches] == [(batch.id, unique)]
    assert batches[0]["errors"] is None and {each["result"] for each in first["data"]} == {None}
    assert site.first.delete(f"/v1/jobs/{jobs[0]['id']}").status_code == 404
