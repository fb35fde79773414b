"""Sets up a deployment, plays jobs and faults against it, and has the stories checked."""

import asyncio
import dataclasses
import json
import random
import shutil
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import click
import uvloop

from ...cli.settings import DEFAULT_MODEL
from ...text.checkpoints.hub import locate
from ...text.model import load_model
from ..clock import Clock
from ..kafka_broker import KafkaBroker, cluster
from ..processes import CLOCKED, FAIRLANE, Fairlane
from ..quick_tokens import answer
from .checker import Story, violations
from .clients import TIMEOUT, Client, Surprise
from .faults import MIN_STALL_S, MIX, Faults, Post
from .wires import Relay

_KINDS = {
    "poll": 21,
    "stream": 24,
    "move": 15,
    "wait": 10,
    "cancel": 12,
    "short_ttl": 8,
    "scheduled": 10,
}
_MAX_OPEN = 600
_SETTLE_S = 300
_LAYOUT = "/admin/partitions"


@dataclass(frozen=True, slots=True)
class Plan:
    jobs: int
    faults: int
    gap_s: float
    brokers: int
    replicas: int
    workers: int
    partitions: int
    raise_to: int | None
    lease_s: int
    max_stall_s: int
    seed: int
    only: tuple[str, ...]
    real_model: bool
    fencing: bool
    folder: Path

    def fault_names(self, rng: random.Random) -> list[str]:
        """Every kind once, and then the rest of the mix."""
        kinds = list(self.only or filter(self._allows, MIX))
        rest = [name for name in kinds for _ in range(MIX[name] - 1)]
        rng.shuffle(rest)
        names = ((kinds + rest) * self.faults)[: self.faults]
        rng.shuffle(names)
        return names

    def _allows(self, fault: str) -> bool:
        if fault == "step_clocks":
            # Only the quick engine's command follows a `Clock`.
            return not self.real_model
        return bool(self.brokers) or fault.endswith(("worker", "engine", "api"))

    def story(self, number: int, rng: random.Random) -> Story:
        lengths = [8, 24, 48] if self.real_model else [1, 8, 30, 60, 100, 300]
        body = {
            "prompt": [1000 + number % 40_000, 1000 + number // 40_000],
            "max_tokens": rng.choice(lengths),
            "ignore_eos": True,
            "seed": number,
            "frequency_penalty": 0.5,
        }
        # Some scheduled jobs are due before they land, and some wait through several faults.
        delay_s = rng.choice([-1, 0.05, 0.5, self.gap_s * min(self.faults, 10)])
        return Story(rng.choices(list(_KINDS), list(_KINDS.values()))[0], body, delay_s)


class Trial:
    def __init__(
        self, plan: Plan, stack: ExitStack, brokers: list[KafkaBroker], relays: list[Relay]
    ) -> None:
        self._plan = plan
        self._stack = stack
        self._brokers = brokers
        self._relays = relays
        self._rng = random.Random(plan.seed)
        self.posts: dict[str, list[Post]] = {}
        self._room = asyncio.Semaphore(_MAX_OPEN)
        self._clients: list[asyncio.Task[None]] = []
        self.stories = [plan.story(number, self._rng) for number in range(plan.jobs)]

    async def run(self) -> None:
        for relay, broker in zip(self._relays, self._brokers, strict=True):
            self._stack.callback((await relay.open(broker.port)).close)
        for role, count in (("api", self._plan.replicas), ("worker", self._plan.workers)):
            self.posts[role] = [Post(partial(self._start_in_post, role)) for _ in range(count)]
        posts = [post for each in self.posts.values() for post in each]
        supervisors = [asyncio.create_task(post.supervise()) for post in posts]
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=TIMEOUT) as self._session:
            times = (self._plan.lease_s, self._plan.max_stall_s)
            faults = Faults(
                self.posts, self._brokers, self._relays, Clock(self._plan.folder), *times
            )
            await faults.healed()
            await self._play(faults)
            await self._finish()
            await self._look_again()
            await self._fill_in_truth()
        for task in supervisors:
            task.cancel()
        await asyncio.gather(*(asyncio.to_thread(post.server.stop) for post in posts))

    def _start_in_post(self, role: str) -> Fairlane:
        """Four replicas are enough to share the partitions."""
        plan, flags = self._plan, list[object]()
        flags += ("--partitions", plan.partitions) if plan.partitions > 1 else ()
        flags += ("--peer-address", "127.0.0.1:0") if role == "api" and plan.replicas >= 4 else ()
        return self._start(role, *flags)

    def _start(self, role: str, *flags: object) -> Fairlane:
        plan = self._plan
        servers = ",".join(f"127.0.0.1:{relay.port}" for relay in self._relays)
        flags += ("--lease-s", plan.lease_s, *(("--kafka", servers) if servers else ()))
        server = Fairlane(
            role,
            *flags,
            *(("--threads", 1) if role == "worker" else ()),
            folder=plan.folder,
            program=[FAIRLANE] if plan.real_model else CLOCKED,
            env={"QUICK_STEP_S": "0.02", "QUICK_FENCING": "on" if plan.fencing else "off"},
        )
        self._stack.callback(server.process.kill)
        return server

    def _client(self, story: Story, url: str | None = None) -> Client:
        def urls() -> list[str]:
            return [url] if url else [post.server.url for post in self.posts["api"]]

        return Client(self._session, urls, story, random.Random(self._rng.random()))

    async def _arrive(self, stories: list[Story], seconds: float) -> None:
        for story in stories:
            await self._room.acquire()
            self._clients.append(asyncio.create_task(self._client(story).play()))
            self._clients[-1].add_done_callback(lambda _: self._room.release())
            await asyncio.sleep(seconds / len(stories))

    async def _play(self, faults: Faults) -> None:
        plan, clients, began = self._plan, self._clients, time.monotonic()
        names = plan.fault_names(self._rng)
        async with asyncio.TaskGroup() as tasks:
            for index, name in enumerate(names):
                if index == len(names) // 2:
                    tasks.create_task(self._raise_partitions())
                async with asyncio.timeout(_SETTLE_S):
                    await self._arrive(self.stories[index :: len(names) + 1], plan.gap_s)
                    await faults.inflict(name, random.Random(f"{plan.seed} {index}"))
                done = sum(client.done() for client in clients)
                progress = f"{time.monotonic() - began:4.0f} s, {done} of {len(clients)} jobs ended"
                print(f"{progress}; fault {index + 1}: {name}", file=sys.stderr)
        async with asyncio.timeout(2 * _SETTLE_S):
            await self._arrive(self.stories[len(names) :: len(names) + 1], plan.gap_s)
            await faults.healed()

    async def _raise_partitions(self) -> None:
        if count := self._plan.raise_to:
            async with asyncio.timeout(_SETTLE_S):
                await self._client(Story("", {})).call("PUT", _LAYOUT, json={"count": count})
            print(f"raised the partitions to {count}", file=sys.stderr)

    async def _finish(self) -> None:
        finished, stuck = await asyncio.wait(self._clients, timeout=_SETTLE_S)
        for client in finished:
            client.result()
        for client in stuck:
            client.cancel()

    async def _look_again(self) -> None:
        """On each replica, and on a new one that has neither view nor snapshot to start from."""
        blank = ("--data-dir", "blank") if self._brokers else ("--files-url", "blank")
        fresh = Post(partial(self._start, "api", *blank))
        await fresh.ready()

        async def look(stories: list[Story], url: str) -> None:
            for story in stories:
                seen = len(story.endings)
                with suppress(Surprise):
                    await self._client(story, url).look(1)
                if len(story.endings) == seen:
                    story.surprises.append("a replica does not show the job's outcome")

        accepted = [story for story in self.stories if story.ids]
        for post in (*self.posts["api"], fresh):
            await asyncio.gather(*(look(accepted[n::16], post.server.url) for n in range(16)))
        await asyncio.to_thread(fresh.server.stop)

    async def _fill_in_truth(self) -> None:
        if self._plan.real_model:
            reruns = [Story("poll", story.body) for story in self.stories]
            await asyncio.gather(*(self._client(rerun).play() for rerun in reruns))
            for story, rerun in zip(self.stories, reruns, strict=True):
                story.expected = rerun.endings[0]["result"]["choices"][0]["text"]
            return
        tokenizer = load_model(locate(DEFAULT_MODEL, weights=False), "").tokenizer
        starts = map(str.split, (self._plan.folder / "starts.txt").read_text().splitlines())
        last_attempts = dict(sorted((job, int(attempt)) for job, attempt in starts))
        for story in self.stories:
            story.expected = tokenizer.decode(
                answer(story.body["prompt"], story.body["max_tokens"])
            )
            story.last_attempt_run = max((last_attempts.get(id, 0) for id in story.ids), default=0)


def _verdict(trial: Trial) -> dict[str, Any]:
    jobs = [story.endings[0] for story in trial.stories if story.endings]
    servers = [server for posts in trial.posts.values() for p in posts for server in p.history]
    found = Counter(each for story in trial.stories for each in violations(story))
    found.update("a process failed with a traceback" for s in servers if "Traceback" in s.output)
    return {
        "outcomes": Counter(job["status"] for job in jobs),
        "jobs_with_several_attempts": sum(job["attempts"] > 1 for job in jobs),
        "whole_streams": sum(story.stream_was_whole for story in trial.stories),
        "process_starts": len(servers),
        "violations": found,
    }


@click.command()
@click.option("--jobs", default=10_000, type=click.IntRange(1))
@click.option("--faults", default=100, type=click.IntRange(1))
@click.option("--gap-s", default=2.5, help="The least time between two faults.")
@click.option("--brokers", default=3, type=click.IntRange(0, 5), help="0 for the embedded log.")
@click.option("--replicas", default=2, type=click.IntRange(2, 8), help="From 4, they are peers.")
@click.option("--workers", default=3, type=click.IntRange(2, 16))
@click.option("--partitions", default=1, type=click.IntRange(1, 64))
@click.option("--raise-to", type=click.IntRange(2, 64), help="The partitions, from midway.")
@click.option("--lease-s", default=10)
@click.option("--max-stall-s", default=60, type=click.IntRange(MIN_STALL_S), help="Of the brokers.")
@click.option("--seed", default=1)
@click.option("--only", multiple=True, type=click.Choice(list(MIX)), help="Kinds of fault.")
@click.option("--real-model", is_flag=True, help="The default model, not the quick engine.")
@click.option("--fencing/--no-fencing", default=True, help="Without it, the check should fail.")
@click.option("--folder", default="bench-results", type=click.Path(path_type=Path))
def main(folder: Path, **flags: Any) -> None:
    """Logs and the clients' stories are left in FOLDER/chaos, which is emptied first."""
    plan = Plan(folder=folder.absolute() / "chaos", **flags)
    shutil.rmtree(plan.folder, ignore_errors=True)
    locate(DEFAULT_MODEL, weights=True)
    relays = [Relay() for _ in range(plan.brokers)]
    with cluster([relay.port for relay in relays]) as brokers, ExitStack() as stack:
        trial = Trial(plan, stack, brokers, relays)

        async def run() -> None:
            with stack:
                await trial.run()

        uvloop.run(run())
    stories = (json.dumps(dataclasses.asdict(story)) + "\n" for story in trial.stories)
    (plan.folder / "stories.jsonl").write_text("".join(stories))
    verdict = _verdict(trial)
    print(json.dumps(verdict, indent=1))
    sys.exit(bool(verdict["violations"]))
