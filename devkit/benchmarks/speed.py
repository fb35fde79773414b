"""The engine's speed and quality, through HTTP."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

import psutil

from ...bench import workloads
from ...bench.client import Client, connect, make_prompt
from ...bench.tables import ratios, spread, table
from ...text.model import load_model
from ..processes import Fairlane
from . import peak
from .llama import FORMATS, LlamaServer
from .rig import PEERS, ROUNDS, Rig, console, keep_alive_session

_MODES = {"Fairlane": (), "Fairlane int8": ("--quantization", "int8")}
_IDLE_S = 20
_PROSE_WINDOWS, _WINDOW_TOKENS = 12, 1024

_Rates = dict[str, list[float]]
_Workload = Callable[[Client], Awaitable[float]]


async def throughput(rig: Rig) -> dict[str, Any]:
    """Workloads W and Solo on each system in turn, round after round, and the footprint."""
    generate = _Generate(rig.model) if "generate" in PEERS else None
    rates: dict[str, _Rates] = {"W": {}, "Solo": {}}
    peaks: list[float] = []
    with ExitStack() as stack:
        ours = {name: stack.enter_context(rig.fairlane(flags=_MODES[name])) for name in _MODES}
        urls = {name: api.url for name, (api, _) in ours.items()} | _llamas(rig, stack)
        await _warm(urls)
        for seed in range(ROUNDS):
            peaks.append(peak.measure_gflops(rig.folder))
            for name, requests in (("W", workloads.BURST_REQUESTS), ("Solo", 1)):
                burst = lambda client, n=requests: workloads.burst(client, n)  # noqa: E731
                await _in_turn(urls, burst, seed * 100 + requests, rates[name])
                if generate:
                    rate = generate.rate(requests, seed * 100 + requests)
                    rates[name].setdefault("transformers generate", []).append(rate)
        footprint = await _footprint(*ours["Fairlane"])
    for name, by_system in rates.items():
        _compare(name, by_system)
    work = peak.gflop_per_output_token(rig.model, *workloads.OFFLINE_SHAPE)
    used = {name: [work * rate for rate in rates["W"][name]] for name in _MODES}
    rows = [(name, spread(each), spread(ratios(each, peaks), ".0%")) for name, each in used.items()]
    console.print(table(f"Peak: {spread(peaks)}", ["W", "GFLOP/s", "Of the fp32 peak"], rows))
    console.print(table("Footprint", ["", ""], [(k, f"{v:.1f}") for k, v in footprint.items()]))
    return rates | footprint | {"peak_gflops": peaks}


async def lengths(rig: Rig) -> dict[str, Any]:
    rates: _Rates = {}
    with ExitStack() as stack:
        urls = {n: stack.enter_context(rig.fairlane(flags=_MODES[n]))[0].url for n in _MODES}
        urls |= _llamas(rig, stack, slots=len(workloads.MIXED_LENGTHS), context=2304)
        await _warm(urls)
        for seed in range(ROUNDS):
            await _in_turn(urls, workloads.lengths, seed, rates)
    _compare("Lengths", rates)
    return rates


async def prefix(rig: Rig) -> dict[str, Any]:
    """Each round has a prefix of its own, so the cache starts without it."""
    rates: _Rates = {}
    with rig.fairlane() as (on, _), rig.fairlane(flags=["--no-enable-prefix-caching"]) as (off, _):
        await _warm(urls := {"cached": on.url, "not cached": off.url})
        for seed in range(ROUNDS):
            await _in_turn(urls, workloads.shared_prefix, seed, rates)
    row = (*map(spread, rates.values()), spread(ratios(*rates.values()), ".1f"))
    console.print(table("A shared prefix, output tokens/s", [*rates, "Ratio"], [row]))
    return rates


async def quality(rig: Rig) -> dict[str, Any]:
    """Perplexity on the running text of Python's language reference, which ships with Python."""
    paragraphs = (each for name in sorted(topics) for each in topics[name].split("\n\n"))
    prose = (each for each in paragraphs if len(each) > 200 and "\n " not in f"\n{each}")
    text = "\n\n".join(dict.fromkeys(each.replace("\n", " ") for each in prose))
    tokens = load_model(rig.model, "").tokenizer.encode(text).ids
    starts = range(0, _PROSE_WINDOWS * _WINDOW_TOKENS, _WINDOW_TOKENS)
    body = {"prompt": [tokens[at : at + _WINDOW_TOKENS] for at in starts], "max_tokens": 0}
    result: dict[str, float] = {}
    for name, flags in _MODES.items():
        with rig.fairlane(flags=flags) as (api, _):
            async with keep_alive_session() as session:
                scoring = body | {"echo": True, "logprobs": 0}
                reply = await (await session.post(f"{api.url}/v1/completions", json=scoring)).json()
        scores = [s for each in reply["choices"] for s in each["logprobs"]["token_logprobs"][1:]]
        result |= {name: math.exp(-fmean(scores)), "Tokens": len(scores)}
    result["Ratio"] = result["Fairlane int8"] / result["Fairlane"]
    console.print(table("Perplexity", ["", ""], [(k, f"{v:g}") for k, v in result.items()]))
    return result


def _llamas(rig: Rig, stack: ExitStack, **sizes: int) -> dict[str, str]:
    return {
        f"llama-server {each}": stack.enter_context(
            LlamaServer(rig.model, each, rig.folder, **sizes)
        ).url
        for each in FORMATS
        if each in PEERS
    }


async def _warm(urls: dict[str, str]) -> None:
    for url in urls.values():
        async with connect(url) as client:
            await workloads.burst(client, 4)


async def _in_turn(urls: dict[str, str], workload: _Workload, seed: int, rates: _Rates) -> None:
    for name, url in urls.items():
        async with connect(url, seed=seed) as client:
            rates.setdefault(name, []).append(await workload(client))


def _compare(title: str, rates: _Rates) -> None:
    rows = [
        (name, spread(each), *(spread(ratios(rates[mode], each), ".2f") for mode in _MODES))
        for name, each in rates.items()
    ]
    console.print(table(title, ["", "Output tokens/s", *(f"{m}'s ratio" for m in _MODES)], rows))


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
