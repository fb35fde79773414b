"""`fairlane bench`: the load generator."""

import asyncio
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from ..schemas.errors import FatalError
from .flags import POSITIVE, OutputPath, flag
from .terminal import write_json


@click.command()
@flag("--url", "Any OpenAI-compatible server.", default="http://127.0.0.1:8000")
@click.option("--model", help="By default, the first that the server lists.")
@flag("--api-key", "Sent as a bearer token.")
@click.option(
    "--workload",
    type=click.Choice(["mixed", "w", "solo", "lengths", "prefix"]),
    default="mixed",
    show_default=True,
    help="mixed: chat beside an offline backlog. w: 32 requests at once. solo: one request. "
    "lengths: contexts of up to 2,048 tokens. prefix: 32 requests that share 1,024 tokens.",
)
@click.option("--rounds", type=POSITIVE, default=3, show_default=True)
@click.option(
    "--outstanding", type=POSITIVE, default=64, show_default=True, help="mixed: the backlog."
)
@click.option(
    "--requests", type=POSITIVE, default=128, show_default=True, help="mixed: requests in a run."
)
@click.option("--json", "json_path", type=OutputPath(), help="Write every sample; - is stdout.")
@click.option("--plot", type=OutputPath(".png", ".svg", ".pdf"), help="Draw the results.")
def bench(json_path: Path | None, plot: Path | None, workload: str, **flags: Any) -> None:
    """Measure a server's throughput, and its chat latency under an offline backlog."""
    if plot and not find_spec("matplotlib"):
        raise FatalError("--plot needs matplotlib; run `pip install matplotlib`")
    from rich.console import Console

    from ..bench import tables

    result = asyncio.run(_measure(workload, **flags))
    name, console = result["model"], Console(stderr=json_path == Path("-"))
    if workload == "mixed":
        console.print(tables.mixed_table({name: result}))
    else:
        rows = [(name, tables.spread(result["tokens_per_s"]))]
        console.print(tables.table(f"Workload {workload}", ["", "Output tokens/s"], rows))
    if json_path:
        write_json(result, json_path)
    if plot:
        from ..bench import plots

        if workload == "mixed":
            plots.plot_mixed({name: result}, plot)
        else:
            plots.plot_rates(f"Workload {workload}", result["tokens_per_s"], plot)


async def _measure(
    workload: str,
    url: str,
    model: str | None,
    api_key: str | None,
    rounds: int,
    outstanding: int,
    requests: int,
) -> dict[str, Any]:
    from rich.console import Console
    from rich.progress import Progress

    from ..bench import workloads
    from ..bench.client import connect

    mixed = workloads.Mixed(outstanding, requests)
    size, measure = {
        "mixed": (mixed.requests_per_round, mixed.round),
        "w": (
            workloads.BURST_REQUESTS,
            partial(workloads.burst, requests=workloads.BURST_REQUESTS),
        ),
        "solo": (1, partial(workloads.burst, requests=1)),
        "lengths": (len(workloads.MIXED_LENGTHS), workloads.lengths),
        "prefix": (workloads.BURST_REQUESTS, workloads.shared_prefix),
    }[workload]
    async with connect(url, model, api_key) as client:
        await workloads.burst(client, 1)
        result: dict[str, Any] = {"workload": workload, "model": client.model}
        with Progress(console=Console(stderr=True), refresh_per_second=1) as bar:
            task = bar.add_task("Requests", total=rounds * size)
            for _ in range(rounds):
                rate = await measure(client, progress=lambda: bar.advance(task))
                if workload == "mixed":
                    result |= mixed.summary()
                else:
                    result.setdefault("tokens_per_s", []).append(rate)
    return result
