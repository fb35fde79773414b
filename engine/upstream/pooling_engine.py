"""Drives an upstream that embeds or scores.

A request to it cannot be paused. So jobs are sent in parts, and the tokens that are in flight are
capped, which bounds what a query can find ahead of it on the server.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from ...broker.waiting import wait_for_event
from ...core.queue_policy import QueuePolicy, Schedulable
from ..interface import EngineSettings, Failure, Pooled, PoolingRequest, Report, SequenceId
from .dialects import Unsupported
from .driver import Driver
from .handshake import Upstream
from .pooling_requests import PoolingRequests
from .server import MAX_ERRORS, OUTAGE_PAUSES, Server, UpstreamError

logger = logging.getLogger("fairlane.upstream")

# SGLang and llama.cpp have no limit, and vLLM's is 1,024.
_PART_INPUTS = 256


@dataclass(eq=False)
class _Job(Schedulable):
    request: PoolingRequest
    # The first input that has not been sent, and the first that has not been reported.
    sent: int = 0
    reported: int = 0
    # Parts that came back before an earlier one, by their first input.
    early: dict[int, Pooled] = field(default_factory=dict)


class PoolingUpstreamEngine(Driver[_Job]):
    def __init__(self, server: Server, upstream: Upstream, settings: EngineSettings) -> None:
        super().__init__(server, upstream, settings)
        # Each with its job and its number of tokens.
        self._calls: dict[asyncio.Task[None], tuple[_Job, int]] = {}

    def add(self, requests: list[PoolingRequest]) -> None:
        self._jobs |= {each.id: _Job(each) for each in requests}
        self._schedule()

    def abort(self, ids: list[SequenceId]) -> None:
        gone = {self._jobs.pop(each, None) for each in ids}
        for call in [call for call, (job, _) in self._calls.items() if job in gone]:
            del self._calls[call]
            call.cancel()
        self._schedule()

    async def reports(self) -> AsyncIterator[Report]:
        while True:
            await wait_for_event(self._has_news, 1)
            if self._has_news.is_set():
                self._has_news.clear()
                report, self._report = self._report, Report([], [], set())
                report.unserved.update(job.flow for job in self._waiting())
                yield report
                self._schedule()
            if self._crash:
                raise self._crash

    async def restart(self) -> None:
        await super().restart()
        assert self._upstream.model.pooling is not None
        self._requests = PoolingRequests(self._server, self._info, self._upstream.model.pooling)

    def _waiting(self) -> list[_Job]:
        return [job for job in self._jobs.values() if job.sent < len(job.request.inputs)]

    def _schedule(self) -> None:
        """Sends parts in the policy's order. Queries have a second allowance beside the first."""
        ledger, in_flight = self._ledger.copy(), 0
        for job, tokens in self._calls.values():
            ledger.charge(job.flow, tokens, 0)
            in_flight += tokens
        while not self._crash and (waiting := self._waiting()):
            job = min(waiting, key=QueuePolicy.of(ledger).place)
            allowance = self.limits.max_num_batched_tokens
            part, tokens = self._next_part(job, allowance // 2)
            if job.is_chat:
                is_alone = not any(e.is_chat for e, _ in self._calls.values())
                has_room = is_alone or in_flight + tokens <= 2 * allowance
            else:
                has_room = not in_flight or in_flight + tokens <= allowance
            if not has_room:
                return
            job.sent, in_flight = part.stop, in_flight + tokens
            ledger.charge(job.flow, tokens, 0)
            self._calls[asyncio.create_task(self._run(job, part, tokens))] = (job, tokens)

    def _next_part(self, job: _Job, most_tokens: int) -> tuple[range, int]:
        inputs, start = job.request.inputs, job.sent
        end, tokens = start + 1, len(inputs[start])
        while (
            end < min(len(inputs), start + _PART_INPUTS)
            and tokens + len(inputs[end]) <= most_tokens
            and self._requests.may_share(job.request, start, end)
        ):
            end, tokens = end + 1, tokens + len(inputs[end])
        return range(start, end), tokens

    async def _run(self, job: _Job, part: range, tokens: int) -> None:
        name, failure = job.request.id, None
        try:
            data = await self._fetch(job, part)
        except Unsupported as what:
            failure = ("upstream_unsupported", f"The upstream server cannot apply {what}.")
        except UpstreamError as error:
            said = f": {error.said}" if error.said else "."
            failure = (
                ("upstream_refused", f"The upstream refused the job{said}")
                if error.status < 500
                else ("upstream_failed", f"The upstream failed again; at last {error}{said}")
            )
        except Exception as error:  # an outage, or a fault of ours that must end the worker
            self._crash = error
        else:
            self._report.prefilled.append((name, tokens))
            is_last = part.stop == len(job.request.inputs)
            job.early[part.start] = Pooled(name, part.start, len(part), data, is_last)
            while pooled := job.early.pop(job.reported, None):
                self._report.pooled.append(pooled)
                job.reported += pooled.rows
        self._calls = {
            call: each for call, each in self._calls.items() if call is not asyncio.current_task()
        }
        if failure:
            self._report.failed.append(Failure(name, *failure))
        if failure or job.reported == len(job.request.inputs):
            self.abort([name])
        self._has_news.set()

    async def _fetch(self, job: _Job, part: range) -> bytes:
        """Gets a part's rows. It keeps its place between tries, which slows other jobs too."""
        errors, pauses, limit_s = 0, 0, self._settings.step_timeout_s
        while True:
            try:
                async with asyncio.timeout(limit_s):
                    return await self._requests.rows(job.request, part)
            except TimeoutError:
                raise self._crashed(f"it gave nothing within --step-timeout-s {limit_s}") from None
            except UpstreamError as error:
                pauses += 1
                if error.is_outage and pauses > OUTAGE_PAUSES:
                    raise self._crashed(str(error)) from None
                if not (error.is_outage or error.is_overload):
                    errors += 1
                    if error.status < 500 or errors >= MAX_ERRORS:
                        raise
                pause_s = error.pause_s(pauses)
                logger.warning("the upstream: %s; trying again in %.1f s", error, pause_s)
            await asyncio.sleep(pause_s)
