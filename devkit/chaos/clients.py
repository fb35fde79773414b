"""Clients that retry on any replica, as real ones would, and write down what they see."""

import asyncio
import json
import random
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiohttp

from .checker import Story

_TROUBLE = (aiohttp.ClientError, TimeoutError)
_RETRY_S = 0.5
_WAIT_S = 5
# Longer than a long poll or the gap between keep-alives, so it means that the replica is stuck.
TIMEOUT = aiohttp.ClientTimeout(sock_connect=2, sock_read=_WAIT_S + 3)


class Surprise(Exception):
    pass


class Client:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        urls: Callable[[], list[str]],
        story: Story,
        rng: random.Random,
    ) -> None:
        self._session = session
        self._urls = urls
        self._story = story
        self._rng = rng

    async def play(self) -> None:
        story, rng = self._story, self._rng
        try:
            if story.kind == "wait":
                await self._wait_on_openai_route()
            else:
                await self._submit()
            if story.kind == "cancel":
                await asyncio.sleep(rng.choice([0, 0.1, 1]))
                self._note(await self.call("POST", f"/v1/jobs/{story.ids[0]}/cancel"))
            elif story.kind == "stream":
                await self._stream()
            elif story.kind == "move" or (story.kind == "scheduled" and rng.random() < 0.3):
                await asyncio.gather(self._stream(), self._move(), self._move())
            while not story.endings:
                await self.look(_WAIT_S)
        except Surprise as surprise:
            story.surprises.append(str(surprise))

    async def look(self, wait_s: float = 0) -> None:
        self._note(await self.call("GET", f"/v1/jobs/{self._story.ids[0]}?wait={wait_s}"))

    def _note(self, job: dict[str, Any]) -> None:
        if job["status"] not in ("queued", "running"):
            self._story.endings.append(job)

    async def _submit(self) -> None:
        story, rng = self._story, self._rng
        job = {
            "url": "/v1/completions",
            "body": story.body,
            "lane": rng.choice(["interactive", "standard", "batch"]),
            "ttl_s": rng.choice([0.001, 0.05, 2]) if story.kind == "short_ttl" else 3600,
        }
        if story.kind == "scheduled":
            job["start_at"] = story.start_at = time.time() + story.delay_s
        key = {"Idempotency-Key": uuid.uuid4().hex}
        # Some are sent twice at once, as by an impatient proxy.
        copies = range(2 if rng.random() < 0.1 else 1)
        sent = (self.call("POST", "/v1/jobs", json=job, headers=key) for _ in copies)
        story.ids += [reply["id"] for reply in await asyncio.gather(*sent)]

    async def _move(self) -> None:
        path, rng = f"/v1/jobs/{self._story.ids[0]}", self._rng
        for _ in range(2):
            await asyncio.sleep(rng.choice([0, 0.1, 1]))
            await self.call("PATCH", path, json={"priority": rng.choice([0, 3, 5, 10])})

    async def _stream(self) -> None:
        story, resume = self._story, {}
        while True:
            # It also hangs up by itself now and then.
            patience, fields = self._rng.choice([5, 50, 10_000]), {}
            with suppress(*_TROUBLE):
                path = f"/v1/jobs/{story.ids[0]}/events"
                async with await self._open("GET", path, headers=resume) as reply:
                    async for line in reply.content:
                        if line != b"\n":
                            name, _, fields[name] = line.decode(errors="replace").partition(": ")
                            continue
                        data, resume = (
                            json.loads(fields["data"]),
                            {"Last-Event-ID": fields["id"].strip()},
                        )
                        if fields["event"] == "done\n":
                            story.stream_was_whole = True
                            self._note(data)
                            return
                        story.streamed += data.get("text", "")
                        if not (patience := patience - 1):
                            break

    async def _wait_on_openai_route(self) -> None:
        story = self._story
        body = story.body | {"stream": True, "ttl_s": 3600}
        with suppress(*_TROUBLE):
            async with await self._open("POST", "/v1/completions", json=body) as reply:
                story.ids.append(reply.headers["X-Job-Id"])
                async for line in reply.content:
                    if line.startswith(b"data: {") and line.endswith(b"\n"):
                        for choice in json.loads(line[6:]).get("choices", ()):
                            story.streamed += choice["text"]
                            story.stream_was_whole |= bool(choice["finish_reason"])

    async def call(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        while True:
            with suppress(*_TROUBLE):
                async with await self._open(method, path, **options) as reply:
                    return await reply.json()

    async def _open(self, method: str, path: str, **options: Any) -> aiohttp.ClientResponse:
        while True:
            with suppress(*_TROUBLE):
                url = self._rng.choice(self._urls()) + path
                reply = await self._session.request(method, url, **options)
                # A move may find that its job has ended, or lose to other moves.
                if reply.status in (200, 202) or (method, reply.status) == ("PATCH", 409):
                    return reply
                complaint = await reply.text()
                if reply.status not in (429, 503):
                    raise Surprise(f"status {reply.status}: {complaint}")
            await asyncio.sleep(_RETRY_S)
