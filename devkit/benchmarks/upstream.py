"""Fairlane in front of llama-server, beside that same server with nothing in front."""

from typing import Any

from ...bench import workloads
from ...bench.client import connect
from ...bench.tables import mixed_table, ratios, spread, table
from .llama import QUICKEST, LlamaServer
from .rig import ROUNDS, Rig, console

_MIN_CHATS = 10


async def upstream(rig: Rig) -> dict[str, Any]:
    with (
        LlamaServer(rig.model, QUICKEST, rig.folder) as llama,
        rig.fairlane(flags=["--upstream", llama.url]) as (api, _),
    ):
        urls = {"Fairlane in front": api.url, "llama-server alone": llama.url}
        rates: dict[str, list[float]] = {name: [] for name in urls}
        async with connect(api.url) as client:
            await workloads.burst(client, workloads.BURST_REQUESTS)
        # With prompts of its own each time, since both share the server's prompt cache.
        for index in range(ROUNDS):
            for name in sorted(urls, reverse=bool(index % 2)):
                async with connect(urls[name]) as client:
                    rates[name].append(await workloads.burst(client, workloads.BURST_REQUESTS))
        row = (*map(spread, rates.values()), spread(ratios(*rates.values()), ".2f"))
        console.print(table("W, output tokens/s", [*rates, "Ratio"], [row]))

        runs = {name: workloads.Mixed() for name in urls}
        for name, least in zip(urls, (_MIN_CHATS, 1), strict=True):
            async with connect(urls[name]) as client:
                while len(runs[name].loaded) < least:
                    await runs[name].round(client)
    results = {name: run.summary() for name, run in runs.items()}
    console.print(mixed_table(results))
    return {"W": rates, "Mixed": results}
