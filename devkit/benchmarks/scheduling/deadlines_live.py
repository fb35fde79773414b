"""Deadlines with the real model, beside chats, a standard backlog and another tenant's batch.

The plain batch lane gives the tenant a tenth of the worker, and both lanes give it half. The load
is steady and the standard lane is never empty, so each moved row gains one row. The fewest rows to
move are therefore those that the plain lane's measured rate would leave undone.
"""

import asyncio
import json
import random
import time
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from statistics import median
from typing import Any

from ....bench.client import Client, Timing, connect, make_prompt
from ....bench.tables import duration, table
from ....client import AsyncClient
from ....schemas.lanes import USUAL_PRIORITY, Lane
from ..rig import Rig, console
from .fairness import set_policy

_WARM_UP_S, _PLAIN_S, _DEADLINE_S = 15, 45, 90
# Each batch's size, against what half of the worker does by its deadline.
_DEMANDS = (0.55, 0.8)
_CHAT_EVERY_S, _OUTSTANDING = 3, 80
_TENANTS = ("app", "search", "archive", "reports")


def _shape(rng: random.Random) -> tuple[int, int]:
    """The prompt and output tokens of a row or a standard job."""
    return rng.randint(16, 80), rng.randint(4, 20)


class _Site:
    def __init__(self, archive: AsyncClient, reports: AsyncClient) -> None:
        self.archive, self.reports = archive, reports
        self.chats: list[Timing] = []
        self.standard_jobs = 0
        self.rival: dict[str, Any] = {}
        self._rng = random.Random(1)

    async def chat(self, client: Client) -> None:
        while True:
            self.chats.append(await client.complete(32, 8, USUAL_PRIORITY[Lane.INTERACTIVE], True))
            await asyncio.sleep(_CHAT_EVERY_S)

    async def keep_one_open(self, client: Client) -> None:
        while True:
            await client.complete(*_shape(client.rng), USUAL_PRIORITY[Lane.STANDARD], False)
            self.standard_jobs += 1

    async def start(self, client: AsyncClient, rows: int, **fields: float) -> dict[str, Any]:
        def line(number: int) -> str:
            prompt, output = _shape(self._rng)
            body = {"prompt": make_prompt(self._rng, prompt), "max_tokens": output}
            row = {"custom_id": str(number), "url": "/v1/completions"}
            return json.dumps(row | {"body": body | {"temperature": 0, "ignore_eos": True}})

        content = {"file": "\n".join(map(line, range(rows))).encode()}
        file = await client.request("POST", "/v1/files", data={"purpose": "batch"}, files=content)
        body = {"input_file_id": file["id"], "endpoint": "/v1/completions", **fields}
        return await client.request("POST", "/v1/batches", json=body)

    async def measure(self, batch: dict[str, Any], stretch: Awaitable[Any]) -> dict[str, float]:
        """What each tenant got while `stretch` lasted."""

        async def counts() -> tuple[int, int, int]:
            theirs, ours = await _read(self.archive, self.rival), await _read(self.reports, batch)
            return self.standard_jobs, *(b["request_counts"]["completed"] for b in (theirs, ours))

        before, chats, began = await counts(), len(self.chats), time.monotonic()
        await stretch
        search, archive, reports = (b - a for a, b in zip(before, await counts(), strict=True))
        total, seconds = search + archive + reports, time.monotonic() - began
        waits = [each.first_token_s for each in self.chats[chats:]]
        return {
            "all_per_s": total / seconds,
            "rows_per_s": reports / seconds,
            "standard_share": search / total,
            "batch_share": archive / total,
            "first_token_p50_s": median(waits),
            "first_token_max_s": max(waits),
        }

    async def with_deadline(self, rows: int) -> dict[str, Any]:
        batch = await self.start(self.reports, rows, finish_by=time.time() + _DEADLINE_S)
        seen = [batch]

        async def until_it_ends() -> None:
            while seen[-1]["status"] != "completed":
                await asyncio.sleep(1)
                seen.append(await _read(self.reports, batch))

        shares = await self.measure(batch, until_it_ends())
        return shares | {
            "rows": rows,
            "first_forecast_s": batch["eta_s"],
            "took_s": seen[-1]["completed_at"] - batch["created_at"],
            "is_met": seen[-1]["on_track"],
            "said_on_track": sum(each["on_track"] is True for each in seen) / len(seen),
            "moved": await self._moved(batch["id"]),
        }

    async def _moved(self, batch_id: str) -> int:
        page, moved = {"has_more": True, "last_id": None}, 0
        while page["has_more"]:
            query = {"lane": "standard", "limit": 100, "after": page["last_id"]}
            page = await self.reports.request("GET", "/v1/jobs", query)
            moved += sum(job["batch_id"] == batch_id for job in page["data"])
        return moved


async def _read(client: AsyncClient, batch: dict[str, Any]) -> dict[str, Any]:
    return await client.request("GET", f"/v1/batches/{batch['id']}")


async def deadlines_live(rig: Rig) -> dict[str, Any]:
    async with AsyncExitStack() as stack:
        api, _ = stack.enter_context(rig.fairlane())
        enter = stack.enter_async_context
        app, search = [await enter(connect(api.url, key=name, seed=1)) for name in _TENANTS[:2]]
        await set_policy(app, {"tenants": {n: {"keys": [n], "admin": True} for n in _TENANTS}})
        site = _Site(*[await enter(AsyncClient(api.url, api_key=name)) for name in _TENANTS[2:]])
        tasks = await enter(asyncio.TaskGroup())
        for load in (site.chat(app), *(site.keep_one_open(search) for _ in range(_OUTSTANDING))):
            stack.callback(tasks.create_task(load).cancel)
        site.rival = await site.start(site.archive, 10_000)
        endless = await site.start(site.reports, 10_000)
        await asyncio.sleep(_WARM_UP_S)
        plain = await site.measure(endless, asyncio.sleep(_PLAIN_S))
        await site.reports.request("POST", f"/v1/batches/{endless['id']}/cancel")
        sizes = (round(each * plain["all_per_s"] / 2 * _DEADLINE_S) for each in _DEMANDS)
        runs = [await site.with_deadline(rows) for rows in sizes]
    for run in runs:
        run["fewest"] = run["rows"] - round(plain["rows_per_s"] * _DEADLINE_S)
    _show(plain, runs)
    return {"plain": plain, "deadlines": runs}


def _show(plain: dict[str, Any], runs: list[dict[str, Any]]) -> None:
    lines = {
        "Rows": ("rows", str),
        "First forecast": ("first_forecast_s", duration),
        f"Seconds taken, of {_DEADLINE_S}": ("took_s", str),
        "Met": ("is_met", str),
        "Polls that said on track": ("said_on_track", "{:.0%}".format),
        "Rows moved": ("moved", str),
        "Fewest to move": ("fewest", str),
        "Rows a second": ("rows_per_s", "{:.2f}".format),
        "Other standard tenant's share, due 40%": ("standard_share", "{:.0%}".format),
        "Other batch tenant's share, due 10%": ("batch_share", "{:.0%}".format),
        "Chat's first token, median": ("first_token_p50_s", duration),
        "Chat's first token, slowest": ("first_token_max_s", duration),
    }
    rows = [
        (name, *("-" if run.get(key) is None else show(run[key]) for run in (plain, *runs)))
        for name, (key, show) in lines.items()
    ]
    columns = ["", "Plain batch lane", *(f"{each:.0%} of its share" for each in _DEMANDS)]
    console.print(table("Deadlines with the real model", columns, rows))
