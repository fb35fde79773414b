"""Adding, changing and removing one tenant, its budget, and the list of keys."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from fairlane.broker.policy_file import PolicyFile
from fairlane.schemas import wire

from ..in_process import offer, replica

WEBHOOK = {"allowed_prefixes": ["http://127.0.0.1/hooks"], "secret": "a-long-secret"}
TENANTS = {
    "ops": {"keys": ["ops-key"], "admin": True},
    "acme": {"keys": ["acme-key"], "webhook": WEBHOOK, "max_queued": 5},
}


def key(secret):
    return {"Authorization": f"Bearer {secret}"}


def error_of(reply):
    return reply.status_code, reply.json()["error"]["code"], reply.json()["error"]["param"]


async def tenants(api):
    return {each["name"]: each for each in (await api.get("/admin/tenants")).json()["data"]}


def change(api, tenant, settings, **more):
    return api.patch(f"/admin/tenants/{tenant['id']}", json={"settings": settings, **more})


@pytest.fixture
def service(tmp_path, tiny_model_files):
    @asynccontextmanager
    async def start(tenants=TENANTS):
        async with replica(tmp_path, tiny_model_files) as api:
            await api.put("/admin/policy", json={"queue": {"capacity": 77}, "tenants": tenants})
            api.headers.update(key("ops-key"))
            yield api

    return start


def test_edits_made_at_once_all_survive_and_leave_the_rest_as_it_was_stated(service):
    async def play():
        async with service() as api:
            before, acme = api.control.policy_record.policy, (await tenants(api))["acme"]
            replies = await asyncio.gather(
                change(api, acme, {"weight": 3}, expected={"weight": 1}),
                change(api, acme, {"models": []}, expected={"models": None}),
                change(api, acme, {"max_queued": None, "max_stored_bytes": "2GB"}),
                *(api.post("/admin/tenants", json={"name": n}) for n in ("__proto__", "../a")),
            )
            assert [each.status_code for each in replies] == [200] * 5
            assert WEBHOOK["secret"] not in "".join(each.text for each in replies)
            del before["tenants"]["acme"]["max_queued"]
            before["tenants"]["acme"] |= {"weight": 3, "models": [], "max_stored_bytes": 2e9}
            before["tenants"] |= {"__proto__": {}, "../a": {}}
            assert api.control.policy_record.policy == before

            late = await change(api, acme, {"max_running": 1, "weight": 5}, expected={"weight": 1})
            assert error_of(late) == (409, "tenant_changed", "settings.weight")
            assert (await change(api, acme, {"weight": 3}, expected={"weight": 1})).is_success
            assert api.control.policy_record.policy == before

    asyncio.run(play())


def test_mistakes_are_refused_by_name_and_no_admin_locks_itself_out(service):
    async def play():
        async with service() as api:
            ops, acme = map((await tenants(api)).get, ("ops", "acme"))
            revision = api.control.revision
            for settings in ({"weight": 0}, {"wieght": None}, {"max_stored_bytes": "1,5GB"}):
                (name,) = settings
                assert error_of(await change(api, acme, settings))[::2] == (400, f"settings.{name}")
            assert (await change(api, acme, {"keys": ["${KEY}"]})).status_code == 400
            for name in ("", " acme", "a\0b", "x" * 65):
                refused = await api.post("/admin/tenants", json={"name": name})
                assert error_of(refused)[::2] == (400, "name")
            again = await api.post("/admin/tenants", json={"name": "acme"})
            assert error_of(again) == (409, "tenant_exists", "name")
            for refused in (
                await change(api, ops, {"admin": False}),
                await change(api, ops, {"keys": ["another"]}),
                await api.delete(f"/admin/tenants/{ops['id']}"),
            ):
                assert error_of(refused)[:2] == (409, "would_lock_out")
            assert api.control.revision == revision

            await api.delete(f"/admin/tenants/{acme['id']}")
            await api.post("/admin/tenants", json={"name": "acme"})
            assert error_of(await change(api, acme, {"weight": 2}))[:2] == (404, "tenant_not_found")
            assert (await api.get("/v1/models", headers=key("acme-key"))).status_code == 401

    asyncio.run(play())


def test_the_first_tenant_is_an_admin_and_an_edited_file_keeps_what_admins_did(service, tmp_path):
    async def publish(api, text):
        (path := tmp_path / "policy.toml").write_text(text)
        await PolicyFile(path, tmp_path, False).publish_if_edited(api.control)

    async def play():
        async with service({}) as api:
            refused = await api.post("/admin/tenants", json={"name": "acme"})
            assert "first tenant" in refused.json()["error"]["message"]
            await api.post("/admin/tenants", json={"name": "ops", "settings": TENANTS["ops"]})
            assert (await api.get("/v1/models", headers=key("other"))).status_code == 401
            await publish(api, "[tenants.acme]\nweight = 2")
            await change(api, (await tenants(api))["acme"], {"weight": 3})
            await publish(api, "[tenants.acme]\nweight = 2\nmax_queued = 9")
            found = await tenants(api)
            assert {name: each["in_file"] for name, each in found.items()} == {
                "acme": True,
                "ops": False,
            }
            assert [found["acme"]["settings"][each] for each in ("weight", "max_queued")] == [3, 9]

    asyncio.run(play())


def test_a_budget_shows_what_counts_against_it_and_usage_has_the_names_of_keys(service):
    async def usage(api, secret):
        query = {"group_by": "key_name"}
        rows = (await api.get("/v1/usage", params=query, headers=key(secret))).json()["data"]
        return {row["key_name"]: row["jobs"] for row in rows}

    async def new_key(api, name):
        return (await api.post("/admin/keys", json={"tenant": "acme", "name": name})).json()

    async def play():
        async with service() as api:
            acme = (await tenants(api))["acme"]
            await change(api, acme, {"tokens_per_month": 1000})
            made = [await new_key(api, name) for name in ("bot", "app", "bot")]
            for each in made:
                job = (await offer(api, headers=key(each["key"]))).json()
                await api.post(f"/v1/jobs/{job['id']}/cancel", headers=key("acme-key"))
            assert await usage(api, "acme-key") == {"app": 1, "bot": 2}

            await offer(api, {"prompt": [1000] * 40}, key("acme-key"))
            budget = (await api.get("/v1/usage/budget", headers=key("acme-key"))).json()
            assert budget == (await tenants(api))["acme"]["budget"]
            assert (budget["used_tokens"], budget["tokens_per_month"]) == (40, 1000)
            assert time.gmtime(budget["resets_at"])[2:6] == (1, 0, 0, 0)
            assert 0 < budget["resets_at"] - time.time() <= 31 * 86400

            await api.delete(f"/admin/tenants/{acme['id']}")
            await api.post("/admin/tenants", json={"name": "acme"})
            later = await new_key(api, "new team")
            assert await usage(api, later["key"]) == {each["id"]: 1 for each in made}

    asyncio.run(play())


def test_thousands_of_keys_are_filtered_and_paged(service):
    async def play():
        async with service() as api:
            for n in range(3000):
                named = (("ops", "acme")[n % 2], f"Zoë {n}", n // 7, 1.0 if n % 3 else None)
                api.control.keys.add(wire.KeyRecord(1, f"key_{n:04}", str(n), *named))
            query, seen = {"tenant": "acme", "status": "active", "search": "ZOË 2", "limit": 50}, []
            wanted = [f"key_{n:04}" for n in range(3, 3000, 6) if str(n).startswith("2")]
            while True:
                page = (await api.get("/admin/keys", params=query)).json()
                seen += [each["id"] for each in page["data"]]
                if not page["has_more"]:
                    break
                # The next page begins at a key that no longer passes the filter.
                api.control.keys.revocations[page["last_id"]] = 1.0
                query["after"] = page["last_id"]
            assert seen == wanted[::-1]
            whole = (await api.get("/admin/keys")).json()
            assert (len(whole["data"]), whole["total"], whole["has_more"]) == (3000, 3000, False)
            assert error_of(await api.get("/admin/keys?after=key_x"))[::2] == (400, "after")

    asyncio.run(play())
