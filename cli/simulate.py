"""`fairlane simulate`: try weights and fleet sizes without the fleet."""

import dataclasses
import math
import re
import time
from pathlib import Path
from typing import Any

import click

from ..bench.scenario import Hardware, Scenario, Traffic
from ..schemas.lanes import LANE_ORDER, Lane
from ..schemas.partitions import MAX_PARTITIONS
from ..schemas.policy import OPEN_TENANT, Policy
from .flags import POSITIVE, OutputPath
from .terminal import write_json

_MAX_WORKERS = 1024
_MAX_JOBS = 2_000_000
_DEFAULT_TRAFFIC = ("interactive:0.2:64:32", "standard:1:128:64", "batch:3:128:64")
_HARDWARE = Hardware()
_MILLISECONDS = click.FloatRange(0.001, 60_000)


def _traffic(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[Traffic]:
    traffic = []
    for value in values:
        found = re.fullmatch(rf"({'|'.join(Lane)}):(\d*\.?\d+):(\d+):(\d+)(?::(.+))?", value)
        if not found or not all(map(float, found.groups()[1:4])):
            raise click.BadParameter(
                f"{value!r} is not LANE:JOBS_PER_S:PROMPT_TOKENS:OUTPUT_TOKENS[:TENANT] "
                "with numbers above zero, such as batch:2.5:128:64"
            )
        lane, rate, prompt, output, tenant = found.groups()
        traffic.append(
            Traffic(Lane(lane), float(rate), int(prompt), int(output), tenant or OPEN_TENANT)
        )
    return traffic


def _fleets(_: click.Context, __: click.Parameter, value: str) -> list[int]:
    sizes = [int(n) if re.fullmatch(r" *[0-9]{1,9} *", n) else 0 for n in value.split(",")]
    if not all(1 <= size <= _MAX_WORKERS for size in sizes):
        raise click.BadParameter(f"give numbers from 1 to {_MAX_WORKERS}, such as 1,4,16")
    return sizes


@click.command(context_settings={"show_default": True})
@click.option("--config", type=click.Path(path_type=Path), help="The policy file to try.")
@click.option("--workers", default="1", callback=_fleets, help="Fleet sizes, such as 1,4,16.")
@click.option(
    "--traffic",
    multiple=True,
    default=_DEFAULT_TRAFFIC,
    callback=_traffic,
    metavar="LANE:JOBS_PER_S:PROMPT:OUTPUT[:TENANT]",
    help="A stream of jobs, with their mean lengths in tokens. May be repeated.",
)
@click.option("--partitions", type=click.IntRange(1, MAX_PARTITIONS), default=1)
@click.option("--per-worker", is_flag=True, help="Multiply the rates by the fleet's size.")
@click.option(
    "--autoscale",
    is_flag=True,
    help="Start with no worker, and follow the scaling signal up to --workers and back down.",
)
@click.option(
    "--worker-start-s", type=click.IntRange(0, 3600), default=60, help="With --autoscale."
)
@click.option("--duration-s", type=click.IntRange(1, 86400), default=120, help="Virtual seconds.")
@click.option("--max-num-seqs", type=POSITIVE, default=_HARDWARE.slots)
@click.option("--max-num-batched-tokens", type=POSITIVE, default=_HARDWARE.max_step_tokens)
@click.option("--kv-tokens", type=POSITIVE, default=_HARDWARE.kv_tokens, help="KV cache size.")
@click.option(
    "--step-ms", type=_MILLISECONDS, default=_HARDWARE.step_s * 1e3, help="A step's fixed time."
)
@click.option(
    "--token-ms", type=_MILLISECONDS, default=_HARDWARE.token_s * 1e3, help="Added by each token."
)
@click.option("--seed", type=int, default=0)
@click.option("--json", "json_path", type=OutputPath(), help="Write the results; - is stdout.")
def simulate(
    config: Path | None,
    workers: list[int],
    traffic: list[Traffic],
    partitions: int,
    per_worker: bool,
    autoscale: bool,
    worker_start_s: int,
    duration_s: int,
    seed: int,
    json_path: Path | None,
    **sizes: Any,
) -> None:
    """Run the real scheduling code on a virtual clock."""
    from rich.console import Console

    from ..bench.tables import scaling_table, simulation_table
    from ..broker.policy_file import read_policy

    policy = read_policy(config)[1] if config else Policy()
    hardware = Hardware(
        slots=sizes["max_num_seqs"],
        kv_tokens=sizes["kv_tokens"] // 16 * 16,
        max_step_tokens=sizes["max_num_batched_tokens"],
        step_s=sizes["step_ms"] / 1e3,
        token_s=sizes["token_ms"] / 1e3,
    )
    if any(1.5 * (t.prompt_tokens + t.output_tokens) + 2 > hardware.kv_tokens for t in traffic):
        raise click.UsageError("the longest job in --traffic would not fit into --kv-tokens")
    jobs = sum(each.jobs_per_s for each in traffic) * duration_s
    if jobs * (max(workers) if per_worker else 1) > _MAX_JOBS:
        raise click.UsageError(f"--traffic and --duration-s make more than {_MAX_JOBS} jobs")

    console, reports = Console(stderr=json_path == Path("-")), []
    for size in workers:
        scale = size if per_worker else 1
        streams = tuple(dataclasses.replace(t, jobs_per_s=t.jobs_per_s * scale) for t in traffic)
        scenario = Scenario(
            streams, size, duration_s, policy, hardware, time.time(), seed, partitions
        )
        reports.append(report := _play(scenario, worker_start_s if autoscale else None))
        console.print(simulation_table(report))
        if autoscale:
            console.print(scaling_table(report["scaling"]))
    if json_path:
        write_json(reports, json_path)


def _play(scenario: Scenario, worker_start_s: int | None) -> dict[str, Any]:
    """With `worker_start_s`, the fleet is scaled, and the run goes on until it is back at zero."""
    from ..bench.autoscaler import HOLD_S, Autoscaler
    from ..bench.simulator import Simulation

    scaler = None
    if worker_start_s is None:
        world = Simulation(scenario)
    else:
        world = Simulation(dataclasses.replace(scenario, workers=0))
        scaler = Autoscaler(world, scenario.workers, worker_start_s)
    world.run(scenario.duration_s)
    while scaler and (world.live or world.workers):
        world.run(HOLD_S / 5)
    all_work = sum(result.work for result in world.results.values())
    flows = []
    for flow in sorted(world.results, key=lambda each: (LANE_ORDER[each.lane], each.tenant)):
        result = world.results[flow]
        waits = sorted(result.first_token_s)
        flows.append(
            flow._asdict()
            | {k: result.jobs[k] for k in ("accepted", "refused", "completed", "expired", "failed")}
            | {"share": result.work / all_work if all_work else 0.0}
            | {
                f"first_token_p{p}_s": waits[math.ceil(len(waits) * p / 100) - 1] if waits else None
                for p in (50, 99)
            }
        )
    return {
        "workers": scenario.workers,
        "busy": world.busy_s / world.up_s if world.up_s else 0.0,
        "claims_lost": world.claims_lost / max(1, world.claims),
        "flows": flows,
    } | ({"scaling": [each._asdict() for each in scaler.samples]} if scaler else {})
