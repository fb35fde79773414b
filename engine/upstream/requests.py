"""The requests that one try at a sequence makes to the server, as a single stream of updates."""

import asyncio
import struct
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace

from ...text.model import Model
from ..interface import Request
from .dialects import Unsupported, token_settings
from .exchanges import ChatExchange, StreamUpdate, TokenExchange, prompt_rows
from .handshake import UpstreamInfo
from .ollama import OllamaExchange
from .preamble import PreambleReader
from .server import Server, UpstreamError
from .slots import Call

# They come as one JSON document, and no heartbeat is sent while that is parsed.
_MAX_PROMPT_LOGPROBS = 500_000


class SequenceRequests:
    def __init__(self, server: Server, model: Model, info: UpstreamInfo) -> None:
        self._server = server
        self._model = model
        self._info = info

    def chat_exchange(self, request: Request) -> ChatExchange:
        if self._info.ollama:
            return OllamaExchange(self._info.ollama, request)
        return ChatExchange(self._info.kind, request)

    async def of_chat(self, call: Call, exchange: ChatExchange) -> AsyncGenerator[StreamUpdate]:
        """Streams a chat, again without its output limit if the server finds that too long."""
        if exchange.body.get("max_tokens", 0) >= self._info.limits.max_model_len:
            del exchange.body["max_tokens"]
        while True:
            try:
                async with aclosing(self._updates(call.request, exchange)) as updates:
                    async for update in updates:
                        yield update
                return
            except UpstreamError as error:
                if call.generated or not (error.is_too_long and exchange.body.pop("max_tokens", 0)):
                    raise

    def of_tokens(self, call: Call) -> AsyncGenerator[StreamUpdate]:
        """Streams a call's tokens. The caller adds each update to the call before the next."""
        request = call.request
        if not self._info.takes_tokens:
            raise Unsupported("token ids, as it takes none or this worker lacks its tokenizer")
        room = self._info.limits.max_model_len - len(request.prompt)
        sampling = replace(request.sampling, max_tokens=min(request.sampling.max_tokens, room))
        request = replace(request, sampling=sampling)
        if preamble := request.preamble:
            reader = PreambleReader(preamble, self._model, request, call.generated)
            return self._after_preamble(call, request, reader)
        return self._continuation(call, request)

    async def prompt_scores(self, request: Request) -> bytes:
        """Fetches the prompt's log probabilities, which vLLM gives only in an unstreamed answer."""
        width = request.sampling.prompt_logprobs or 0
        if len(request.prompt) * (width + 1) > _MAX_PROMPT_LOGPROBS:
            raise Unsupported(f"prompt_logprobs of more than {_MAX_PROMPT_LOGPROBS} values")
        salt = token_settings(self._info.kind, request, 0)["cache_salt"]
        body = self._info.address(request) | {"prompt": request.prompt, "cache_salt": salt}
        body |= {"max_tokens": 1, "prompt_logprobs": width}
        priority, parent = request.standing.priority, request.traceparent
        answer = await self._server.complete("/v1/completions", body, priority, parent)
        with _known_form():
            return await asyncio.to_thread(prompt_rows, answer, request.prompt, width)

    async def _after_preamble(
        self, call: Call, request: Request, reader: PreambleReader
    ) -> AsyncGenerator[StreamUpdate]:
        # What the server would refuse is refused before it has thought for minutes.
        token_settings(self._info.kind, request, 0)
        if reader.in_thought:
            free = replace(request.sampling, grammar=None, skip_special_tokens=False)
            thinking = self._continuation(call, replace(request, sampling=free, constraint=None))
            async with aclosing(thinking) as updates:
                async for update in updates:
                    kept = reader.read(update)
                    call.preamble_tokens = len(call.generated) + len(kept.token_ids)
                    yield kept
                    if not reader.in_thought:
                        break
        if reader.in_thought:
            yield StreamUpdate(finish_reason="length")
            return
        lead = reader.lead()
        call.preamble_tokens = len(call.generated) + len(lead.token_ids)
        yield lead
        answer = StreamUpdate()
        async with aclosing(self._continuation(call, request)) as updates:
            async for update in updates:
                # The server has cached this job's own thought, which says nothing of the prompt.
                update.cached_tokens = 0
                if request.thinks_first:
                    answer.token_ids += update.token_ids
                    answer.scores += update.scores
                    answer.finish_reason = answer.finish_reason or update.finish_reason
                    call.held_tokens = len(answer.token_ids)
                yield StreamUpdate() if request.thinks_first else update
        yield answer

    def _continuation(self, call: Call, request: Request) -> AsyncGenerator[StreamUpdate]:
        exchange = TokenExchange(self._info.kind, self._model, request, call.generated)
        return self._updates(request, exchange)

    async def _updates(
        self, request: Request, exchange: TokenExchange | ChatExchange
    ) -> AsyncGenerator[StreamUpdate]:
        body, has_ended = exchange.body | self._info.address(request), False
        asked = (exchange.path, body, request.standing.priority, request.traceparent)
        async with aclosing(self._server.stream(*asked)) as events:
            async for event in events:
                with _known_form():
                    update = exchange.read(event)
                has_ended = has_ended or update.finish_reason is not None
                yield update
        if not has_ended:
            raise UpstreamError("its stream broke off", 500)


@contextmanager
def _known_form() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, struct.error):
        raise UpstreamError("its answer is not in a form that is known", 500) from None
