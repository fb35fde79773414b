"""How late jobs with a `start_at` start, alone and in a crowd."""

import asyncio
import time
from statistics import median
from typing import Any

from ....bench.tables import duration, table
from ..rig import Rig, console, get, keep_alive_session, submit

_ALONE, _CROWD = 20, 1000


async def start_at(rig: Rig) -> dict[str, list[float]]:
    with rig.fairlane(step_s=0.005) as (api, _):
        async with keep_alive_session() as session:

            async def run(times: list[float | None], lane: str) -> list[float]:
                """The seconds from when each job could start until it did."""
                jobs = [
                    await submit(session, api.url, [1000], 1, lane=lane, start_at=at)
                    for at in times
                ]
                ended: list[dict[str, Any]] = [
                    await get(session, f"{api.url}/v1/jobs/{job['id']}?wait=120") for job in jobs
                ]
                return [job["started_at"] - (job["start_at"] or job["created_at"]) for job in ended]

            async def chats_from(at: float) -> list[float]:
                await asyncio.sleep(at - time.time())
                return [late for _ in range(50) for late in await run([None], "interactive")]

            # The step is no multiple of the interval at which replicas look.
            alone = await run([time.time() + 1 + 0.23 * n for n in range(_ALONE)], "standard")
            at = time.time() + 10
            crowd, chats = await asyncio.gather(run([at] * _CROWD, "batch"), chats_from(at))
    late = {"On an idle service": alone, f"{_CROWD} at one time": crowd, "Chats among those": chats}
    rows = [(name, *(duration(f(s)) for f in (min, median, max))) for name, s in late.items()]
    console.print(table("Until a job starts", ["", "Least", "Median", "Most"], rows))
    return late
