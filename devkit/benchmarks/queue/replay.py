"""The records that a busy fleet would write, made up so that two cores can play a large one."""

import random
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from ....core.partitions.groups import kind_of
from ....schemas import compact, wire
from ....schemas.inference.sampling import Sampling
from ....schemas.lanes import Lane
from ....schemas.partitions import Following, LaneSummary, Summary
from ....schemas.policy import OPEN_TENANT
from ....text.model import Model

# One GPU: it streams 64 chats at once, and so 2,500 tokens a second.
STREAMS, STEP_S = 64, 0.0256
PROMPT_TOKENS, OUTPUT_TOKENS = 1000, 512


class Write(NamedTuple):
    at_s: float
    is_ticket: bool
    record: bytes


@dataclass(slots=True)
class _Stream:
    id: str
    left: int
    position: int = 1


class Replay:
    """One partition's records."""

    def __init__(self, model: Model, tokens_per_flush: int) -> None:
        self.tokens = 0
        self._model = model
        self._per_flush = tokens_per_flush
        self._began_at = time.time()
        self._rng = random.Random(0)
        self._numbers: dict[str, int] = {}
        self._words = [(n, model.tokenizer.decode([n])) for n in range(200, 20_000, 3)]

    def writes(self, workers: list[str], seconds: float) -> list[Write]:
        every = (each for worker in workers for each in self._of_worker(worker, seconds))
        return sorted(every, key=lambda each: each.at_s)

    def _of_worker(self, worker: str, seconds: float) -> Iterator[Write]:
        rng, gap_s = self._rng, self._per_flush * STEP_S
        streams = [_Stream("", 0) for _ in range(STREAMS)]
        at_s = rng.uniform(0, gap_s)
        while at_s < seconds:
            for stream in (each for each in streams if not each.left):
                # The first jobs are of every length, so that they do not all end at once.
                stream.left = OUTPUT_TOKENS - 1 if stream.id else rng.randrange(1, OUTPUT_TOKENS)
                stream.id, stream.position = f"job_{uuid.uuid4().hex}", 1
                yield from self._start(stream.id, worker, at_s + rng.uniform(0, gap_s / 2))
            at_s += gap_s
            events = [event for stream in streams for event in self._output(stream, worker)]
            yield Write(at_s, False, self._packed(events))

    def _start(self, job_id: str, worker: str, at_s: float) -> Iterator[Write]:
        prompt = [self._rng.choice(self._words)[0] for _ in range(PROMPT_TOKENS)]
        ticket = wire.Ticket(wire.VERSION, job_id, [prompt], Sampling(OUTPUT_TOKENS))
        spec = replace(
            accepted(self._model, job_id, OUTPUT_TOKENS),
            lane=Lane.INTERACTIVE,
            priority=0,
            sent_at=self._began_at + at_s,
            ticket_offset=len(self._numbers),
            prompt_lengths=(PROMPT_TOKENS,),
            stream=True,
        )
        self._numbers[job_id] = spec.number
        first = wire.Output(job_id, 1, worker, 0, 0, [1000], " word")
        yield Write(at_s, True, wire.encode(ticket))
        for step, event in enumerate((spec, wire.Started(job_id, 1, worker), first), 1):
            yield Write(at_s + step * 0.003, False, self._packed([event]))

    def _output(self, stream: _Stream, worker: str) -> Iterator[compact.Outgoing]:
        author, count = (stream.id, 1, worker), min(self._per_flush, stream.left)
        token_ids, texts = map(list, zip(*self._rng.choices(self._words, k=count), strict=True))
        start, stream.position = stream.position, stream.position + count
        stream.left, self.tokens = stream.left - count, self.tokens + count
        run = compact.Run(*author, 0, start, token_ids, [1] * count, texts)
        if stream.left:
            yield run
            return
        *others, last = run.events()
        yield from (*others, replace(last, finish_reason="length"))
        yield wire.Completed(*author, [stream.position])

    def _packed(self, events: list[compact.Outgoing]) -> bytes:
        return compact.pack(events, self._numbers.get)[0].record


def accepted(model: Model, job_id: str, max_tokens: int) -> wire.Accepted:
    return wire.Accepted(
        id=job_id,
        url=wire.Route.COMPLETIONS,
        tenant=OPEN_TENANT,
        lane=Lane.BATCH,
        priority=10,
        ttl_s=86400,
        timeout_s=86400,
        keep_s=86400,
        sent_at=time.time(),
        ticket_offset=0,
        fingerprint=model.fingerprint,
        prompt_lengths=(128,),
        max_tokens=max_tokens,
    )


def heartbeats(like: wire.Heartbeat, workers: int, partitions: int) -> list[wire.Heartbeat]:
    """Workers that are like a real one, the first of each eight in partition 0, and replicas."""
    assert like.capacity is not None
    model, kind, beats = like.capacity.model, kind_of(like.capacity), []
    for number in range(workers):
        following = Following(kind, group := number * partitions // workers, (group,))
        beats.append(replace(like, id=f"worker-{number:012x}", following={model: following}))
    for number in range(workers // 4):
        home = number % partitions
        summary = Summary(home, [LaneSummary(running=500) for _ in Lane])
        replica = wire.Heartbeat(
            wire.VERSION,
            f"api-{number:012x}",
            like.lease_s,
            models=(model,),
            renders_for={model: like.capacity.fingerprint},
            following={model: Following("api", home, (home,))},
            summaries={model: [summary]} if 1 < partitions > number else None,
        )
        beats.append(replica)
    return beats
