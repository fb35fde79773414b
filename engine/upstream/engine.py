"""Drives the upstream with one streamed request for each sequence that has a slot."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace

from ...broker.waiting import wait_for_event
from ...core.queue_policy import QueuePolicy
from ...schemas.flows import Flow
from ...schemas.lanes import Lane
from ..interface import EngineSettings, Failure, Report, Request, Scored, SequenceId, Summary, Token
from .answers import AnswerChecks, BadAnswer
from .dialects import Unsupported
from .driver import Driver
from .exchanges import StreamUpdate
from .handshake import Upstream
from .pace import ChatPace
from .preamble import PreambleReader
from .requests import SequenceRequests
from .server import MAX_ERRORS, OUTAGE_PAUSES, Server, UpstreamError
from .slots import Call, assign_slots

logger = logging.getLogger("fairlane.upstream")

# From the errors of vLLM, of SGLang, and of llama.cpp.
_TOO_MANY_LOGPROBS = "which is greater than max allowed"
_BAD_GRAMMAR = "Failed to compile"
_KV_OVERFLOW = "Context size has been exceeded"

# A chat's pace decides how much else can run, so slots are assigned again as it streams.
_REASSIGN_EVERY_TOKENS = 16


def _is_streamed_chat(call: Call) -> bool:
    return call.request.watched and call.is_chat


class UpstreamEngine(Driver[Call]):
    def __init__(self, server: Server, upstream: Upstream, settings: EngineSettings) -> None:
        super().__init__(server, upstream, settings)
        self._tasks: dict[Call, asyncio.Task[None]] = {}
        self._pace = ChatPace()
        self._calls_since_chat = 0
        self._checks = AnswerChecks(upstream.model)
        # The server has sent something that is in no report.
        self._is_alive = False
        # Lanes that wait out a refusal, and each one's pauses since its last token.
        self._held_back: set[Lane] = set()
        self._pauses: Counter[Lane] = Counter()

    def add(self, requests: list[Request]) -> None:
        for request in requests:
            call = self._jobs[request.id] = self._new_call(request)
            self._calls_since_chat = 0 if call.is_chat else self._calls_since_chat + 1
        self._schedule()

    def abort(self, ids: list[SequenceId]) -> None:
        for each in ids:
            if call := self._jobs.pop(each, None):
                self._close(call)
        self._schedule()

    async def reports(self) -> AsyncIterator[Report]:
        silent_s = 0
        while True:
            await wait_for_event(self._has_news, 1)
            if self._has_news.is_set() or self._report.tokens:
                self._has_news.clear()
                report, self._report, silent_s = self._report, Report([], [], set()), 0
                report.unserved.update(self._unserved())
                yield report
            silent_s = silent_s + 1 if self._tasks and not self._is_alive else 0
            self._is_alive = False
            if silent_s > (limit_s := self._settings.step_timeout_s) + 1:
                raise self._crashed(f"it gave no token within --step-timeout-s {limit_s}")
            if self._crash:
                raise self._crash

    async def restart(self) -> None:
        await super().restart()
        self._requests = SequenceRequests(self._server, self._upstream.model, self._info)
        self._pauses.clear()

    def stop(self) -> None:
        super().stop()
        self._checks.close()

    def _new_call(self, request: Request) -> Call:
        call, model = Call(request, list(request.generated)), self._upstream.model
        if request.preamble and call.generated:
            reader = PreambleReader(request.preamble, model, request, call.generated)
            call.preamble_tokens = 0 if reader.has_answer else len(call.generated)
        return call

    def _unserved(self) -> set[Flow]:
        """The flows that wait for a slot, except those at `max_running`, which bank no credit."""
        caps, running = self._ledger.rules.max_running, Counter(c.flow.tenant for c in self._tasks)
        waiting = {call.flow for call in self._jobs.values() if not call.is_open}
        return {flow for flow in waiting if running[flow.tenant] != caps.get(flow.tenant)}

    def _schedule(self) -> None:
        if not self._jobs or self._crash:
            return
        calls, policy = self._jobs.values(), QueuePolicy.of(self._ledger)
        chats = sum(each.is_chat for each in calls)
        is_paced = policy.favours_interactive and any(map(_is_streamed_chat, calls))
        most_offline = self._pace.most_offline(chats) if is_paced else None
        # An empty slot slows llama.cpp's steps, so none is kept once chats have stopped coming.
        lends = self._info.kind == "llamacpp" and self._calls_since_chat > self.limits.max_num_seqs
        closing, opening = assign_slots(
            calls, self._ledger, self.limits, self._held_back, most_offline, lends
        )
        for call in closing:
            self._close(call)
            self._report.preemptions += 1
        for call in opening:
            if call.request.is_withheld and call.generated:
                self._start_again(call)
            call.is_open, call.is_prefilling, call.opened_at = True, True, call.length
            self._tasks[call] = asyncio.create_task(self._run(call))

    def _start_again(self, call: Call) -> None:
        report, name = self._report, call.request.id
        call.generated.clear()
        call.preamble_tokens = 0
        report.scored[:] = [each for each in report.scored if each.id != name]
        report.tokens[:] = [each for each in report.tokens if each.id != name]
        report.restarted.append(name)

    def _close(self, call: Call) -> None:
        call.is_open = call.is_prefilling = call.has_time_slice = False
        call.held_tokens, call.last_token = 0, None
        task = self._tasks.pop(call, None)
        if task and task is not asyncio.current_task():
            task.cancel()

    async def _run(self, call: Call) -> None:
        try:
            if not call.keeps_progress:
                what = "a grammar" if call.request.chat is None else "messages"
                why = f"the upstream cannot go on from part of an answer to {what}"
                self._fail(call, "cannot_resume", f"The job was interrupted, and {why}.")
            elif call.request.chat is None:
                await self._stream(call)
            else:
                await self._relay(call)
        except Unsupported as what:
            self._fail(call, "upstream_unsupported", f"The upstream server cannot apply {what}.")
        except BadAnswer as error:
            self._fail(call, "upstream_failed", str(error))
        except UpstreamError as error:
            self._back_off(call, error)
        except Exception as error:  # a fault of ours, which must end the worker and not be lost
            self._crash = error
        self._close(call)
        self._schedule()

    async def _stream(self, call: Call) -> None:
        request, is_first_try = call.request, not call.generated
        if is_first_try and request.sampling.prompt_logprobs is not None:
            call.prompt_scores = await self._requests.prompt_scores(request)
        # The last token waits for the stream's end, which brings the count of cached tokens.
        last = StreamUpdate()
        async with aclosing(self._requests.of_tokens(call)) as updates:
            async for update in updates:
                last.cached_tokens = update.cached_tokens or last.cached_tokens
                if not last.token_ids:
                    self._take(call, update, last)
                elif update.token_ids:
                    break  # It does not know the token that ends the answer.
                last.finish_reason = last.finish_reason or update.finish_reason
                if call.held_tokens:
                    self._is_alive = True
                    self._end_prefill(call)
                if last.token_ids and request.preamble:
                    break
        is_cut_short = any(each in request.sampling.stop_token_ids for each in last.token_ids)
        if last.finish_reason != "length" and not is_cut_short:
            await self._checks.check_tokens(request, call.generated[call.preamble_tokens :])
        if is_first_try and last.cached_tokens and call.prompt_scores is None:
            self._report.cached.append((request.id, min(last.cached_tokens, len(request.prompt))))
        if last.token_ids:
            scores = b"".join(last.scores)
            self._emit(call, Token(request.id, last.token_ids[0], last.finish_reason, scores))
        else:
            self._begin_output(call)
            self._report.ended.append((request.id, last.finish_reason or "stop"))
        self._finish(call)

    async def _relay(self, call: Call) -> None:
        request, reason = call.request, None
        exchange = self._requests.chat_exchange(request)
        async with aclosing(self._requests.of_chat(call, exchange)) as updates:
            async for update in updates:
                reason = reason or update.finish_reason
                # Any event counts, since a server may hold back a call until it is whole.
                self._is_alive = True
                if update.text:
                    self._emit(call, Token(request.id, 0, None, text=update.text))
                if isinstance(exchange.stop_reason, str):
                    break  # It has not been told the stop strings.
                if len(call.generated) > 2 * self.limits.max_model_len:
                    break  # It heeds no limit.
        if reason == "stop" and exchange.stop_reason is None:
            await self._checks.check_chat(request, exchange)
        if cached := min(exchange.usage.cached_tokens, len(request.prompt)):
            self._report.cached.append((request.id, cached))
        self._report.summaries.append(Summary(request.id, exchange.usage, exchange.stop_reason))
        self._report.ended.append((request.id, reason or "length"))
        self._finish(call)

    def _take(self, call: Call, update: StreamUpdate, last: StreamUpdate) -> None:
        request = call.request
        room = self.limits.max_model_len - len(request.prompt)
        for index, token_id in enumerate(update.token_ids):
            scores = update.scores[index : index + 1]
            is_end = token_id in request.sampling.ending_token_ids
            if is_end or len(call.generated) + 1 >= min(request.sampling.max_tokens, room):
                last.token_ids, last.scores = [token_id], scores
                last.finish_reason = "stop" if is_end else "length"
                return
            self._emit(call, Token(request.id, token_id, None, b"".join(scores)))

    def _begin_output(self, call: Call) -> None:
        if not call.generated:
            self._report.prefilled.append((call.request.id, len(call.request.prompt)))
            if call.prompt_scores:
                self._report.scored.append(Scored(call.request.id, True, call.prompt_scores))

    def _emit(self, call: Call, token: Token) -> None:
        self._begin_output(call)
        call.generated.append(token.token_id)
        self._report.tokens.append(token)
        # Other tokens wait for the next report, which comes within a second.
        if call.request.watched or call.is_prefilling:
            self._has_news.set()
        if _is_streamed_chat(call):
            self._time_token(call)
        self._end_prefill(call)

    def _time_token(self, call: Call) -> None:
        loop, chats = asyncio.get_running_loop(), sum(each.is_chat for each in self._tasks)
        now, offline = loop.time(), len(self._tasks) - chats
        if call.last_token and call.last_token[1] == offline:
            self._pace.observe(now - call.last_token[0], chats, offline)
        call.last_token = (now, offline)
        if not len(call.generated) % _REASSIGN_EVERY_TOKENS:
            loop.call_soon(self._schedule)

    def _end_prefill(self, call: Call) -> None:
        if call.is_prefilling:
            call.is_prefilling, call.is_cached, self._pauses[call.flow.lane] = False, True, 0
            # One that starts again after each error would otherwise never give up.
            call.errors *= call.can_start_again
            # Not from here, since that may close this very call.
            asyncio.get_running_loop().call_soon(self._schedule)

    def _back_off(self, call: Call, error: UpstreamError) -> None:
        said, lane = f": {error.said}" if error.said else ".", call.flow.lane
        if not (error.is_outage or error.is_overload):
            call.errors += 1
            if error.is_too_long:
                limit = f"This model's maximum context length is {self.limits.max_model_len} tokens"
                message = f"{limit}. The upstream refused the prompt{said}"
                return self._fail(call, "context_length_exceeded", message)
            if _TOO_MANY_LOGPROBS in error.said:
                said += " Start the upstream with --max-logprobs -1 to lift its limit."
            if self._info.kind == "sglang" and _BAD_GRAMMAR in error.said:
                said += " For Lark and strict calls, start it with --grammar-backend llguidance."
            if _KV_OVERFLOW in error.said and not self.limits.shares_kv:
                logger.warning("the upstream's slots share one KV cache, so fewer will be used")
                self.limits = replace(self.limits, shares_kv=True)
            if error.status < 500:
                return self._fail(call, "upstream_refused", f"The upstream refused the job{said}")
            if call.errors >= MAX_ERRORS:
                message = f"The upstream failed {call.errors} times; at last {error}{said}"
                return self._fail(call, "upstream_failed", message)
        if lane in self._held_back:
            return None
        pauses = self._pauses[lane] = self._pauses[lane] + 1
        if error.is_outage and pauses > OUTAGE_PAUSES:
            self._crash = self._crashed(str(error))
            return self._has_news.set()
        pause_s = error.pause_s(pauses)
        logger.warning("the upstream: %s; the %s lane waits %.1f s", error, lane, pause_s)
        self._held_back.add(lane)
        asyncio.get_running_loop().call_later(pause_s, self._end_pause, lane)
        return None

    def _end_pause(self, lane: Lane) -> None:
        self._held_back.discard(lane)
        self._schedule()

    def _fail(self, call: Call, code: str, message: str) -> None:
        self._report.failed.append(Failure(call.request.id, code, message))
        self._finish(call)

    def _finish(self, call: Call) -> None:
        del self._jobs[call.request.id]
        self._has_news.set()
