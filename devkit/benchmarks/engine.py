"""Benchmarks with the default model."""

import asyncio
import json
import random
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from ...bench import plots, workloads
from ...bench.client import connect, make_prompt
from ...bench.tables import mixed_table, ratios, spread, table
from ..processes import Fairlane
from . import fairness
from .llama import FORMATS, LlamaServer
from .rig import RESULTS, ROUNDS, Rig, console

_THREADS = psutil.cpu_count(logical=False) or 1
_MIN_CHATS = 30
_IDLE_S = 20


def _llama(rig: Rig, weights: str) -> LlamaServer:
    return LlamaServer(rig.model, weights, _THREADS, rig.folder)


async def throughput(rig: Rig) -> dict[str, Any]:
    """Workloads W and Solo on each system in turn, round after round, and the footprint."""
    generate = _Generate(rig.model)
    rates: dict[str, dict[str, list[float]]] = {"W": {}, "Solo": {}}
    with ExitStack() as stack:
        api, worker = stack.enter_context(rig.fairlane())
        urls = {"Fairlane": api.url}
        urls |= {f"llama-server {w}": stack.enter_context(_llama(rig, w)).url for w in FORMATS}
        for url in urls.values():
            async with connect(url) as client:
                await workloads.burst(client, 8)
        generate.rate(1, 0)
        for seed in range(ROUNDS):
            for workload, requests in (("W", workloads.BURST_REQUESTS), ("Solo", 1)):
                for name, url in urls.items():
                    async with connect(url, seed=seed * 100 + requests) as client:
                        rate = await workloads.burst(client, requests)
                    rates[workload].setdefault(name, []).append(rate)
                rate = generate.rate(requests, seed * 100 + requests)
                rates[workload].setdefault("transformers generate", []).append(rate)
        footprint = await _footprint(api, worker)
    for workload, by_system in rates.items():
        ours = by_system["Fairlane"]
        rows = [(n, spread(r), spread(ratios(ours, r), ".2f")) for n, r in by_system.items()]
        console.print(table(workload, ["", "Output tokens/s", "Fairlane's ratio"], rows))
    console.print(table("Footprint", ["", ""], [(k, f"{v:.1f}") for k, v in footprint.items()]))
    return rates | footprint


async def mixed(rig: Rig) -> dict[str, Any]:
    """Workload Mixed. The peers make a chat wait for so long that one round shows it."""
    runs = {name: workloads.Mixed() for name in ("Fairlane wfq", "Fairlane fcfs", "llama-server")}
    with rig.fairlane() as (api, _):
        async with connect(api.url, seed=1) as client:
            await workloads.burst(client, workloads.BURST_REQUESTS)
            ours = runs["Fairlane wfq"]
            while len(ours.alone_rates) < ROUNDS or len(ours.loaded) < _MIN_CHATS:
                await ours.round(client)
            await fairness.set_policy(client, {"queue": {"policy": "fcfs"}})
            await runs["Fairlane fcfs"].round(client)
    with _llama(rig, _best_format()) as llama:
        async with connect(llama.url, seed=1) as client:
            await workloads.burst(client, 8)
            await runs["llama-server"].round(client)
    results = {name: run.summary() for name, run in runs.items()}
    console.print(mixed_table(results))
    plots.plot_mixed(results, RESULTS / "mixed.png")
    return results


async def policy_cost(rig: Rig) -> dict[str, Any]:
    """Offline work alone, under `wfq` and `fcfs` in turn on one deployment."""
    rates: dict[str, list[float]] = {"wfq": [], "fcfs": []}
    with rig.fairlane() as (api, _):
        async with connect(api.url, seed=1) as client:
            await workloads.burst(client, 64)
            for index in range(ROUNDS):
                for policy in sorted(rates, reverse=bool(index % 2)):
                    await fairness.set_policy(client, {"queue": {"policy": policy}})
                    rates[policy].append(
                        await workloads.Backlog(client, 64, 64, lambda: None).run()
                    )
    row = (*map(spread, rates.values()), spread(ratios(rates["wfq"], rates["fcfs"]), ".3f"))
    console.print(table("Offline alone, output tokens/s", [*rates, "wfq / fcfs"], [row]))
    return rates


async def shares(rig: Rig) -> dict[str, Any]:
    with rig.fairlane() as (api, _):
        lanes = await fairness.lane_shares(api.url)
        tenant = await fairness.second_tenant(api.url)
    rows = [(n, f"{a:.2%}", f"{b:.2%}", f"{b / a - 1:+.1%}") for n, (a, b) in lanes.items()]
    console.print(table("All lanes backlogged", ["", "Configured", "Achieved", "Error"], rows))
    console.print(table("A second tenant", ["", ""], list(tenant.items())))
    return {"lanes": lanes, "second_tenant": tenant}


class _Generate:
    """transformers' own batched `generate` in fp32, with no server in the way."""

    def __init__(self, folder: Path) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype="float32"
        )

    def rate(self, requests: int, seed: int) -> float:
        rng, (prompt_tokens, tokens) = random.Random(seed), workloads.OFFLINE_SHAPE
        prompts = [make_prompt(rng, prompt_tokens) for _ in range(requests)]
        inputs = self._tokenizer(prompts, return_tensors="pt")
        assert inputs["input_ids"].shape == (requests, prompt_tokens)
        began = time.monotonic()
        self._model.generate(
            **inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens
        )
        return requests * tokens / (time.monotonic() - began)


async def _footprint(api: Fairlane, worker: Fairlane) -> dict[str, float]:
    parents = [psutil.Process(each.process.pid) for each in (api, worker)]
    processes = parents + parents[1].children()

    def cpu_s() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    await asyncio.sleep(2)
    before = cpu_s()
    await asyncio.sleep(_IDLE_S)
    return {
        "API memory, MB": parents[0].memory_info().rss / 1e6,
        "Idle API, worker and engine, % of a core": 100 * (cpu_s() - before) / _IDLE_S,
    }


def _best_format() -> str:
    """llama-server's quickest on workload W, if that has been measured here."""
    path = RESULTS / "throughput.json"
    if not path.exists():
        return FORMATS[0]
    rates = json.loads(path.read_text())["W"]
    return max(FORMATS, key=lambda weights: median(rates[f"llama-server {weights}"]))
