"""A request becomes token ids and sampling settings. Every route's request comes through here."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from msgspec import structs

from ..schemas.errors import Refusal, invalid
from ..schemas.requests import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    GenerateRequest,
    GenerationRequest,
    SamplingParams,
    TextRequest,
)
from ..schemas.sampling import Sampling
from ..schemas.wire import ReplyOptions
from ..text.conversation import chat_text
from ..text.grammars import constraint_of
from ..text.model import Model
from ..text.tokens import TooLong, check_ids, decode, encode, encode_end
from ..text.tools import plan_for_upstream, plan_tools
from .chat.images import for_upstream, has_images
from .responses import input as response_input
from .responses.request import ResponsesRequest
from .settings import Caps, RouteSettings, Setting, resolve
from .unsupported import refuse_unsupported

_COMPLETION_MAX_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Rendered:
    prompts: list[list[int]]
    sampling: Sampling
    n: int
    shape: ReplyOptions = field(default_factory=ReplyOptions)
    cache_salt: str | None = None
    # What `sampling.grammar` was made from, as in `structured_outputs`.
    constraint: dict[str, Any] | None = None
    # With images, the request as an upstream needs it.
    chat: dict[str, Any] | None = None

    @property
    def is_shaped(self) -> bool:
        return self.shape != ReplyOptions() or self.sampling.logprobs is not None


def may_block(request: GenerationRequest) -> bool:
    """Whether rendering can be slow even though the request is small."""
    params = request.sampling_params if isinstance(request, GenerateRequest) else request
    fields = ("structured_outputs", "response_format", "tools", "text", "previous_response_id")
    return any(params.__dict__.get(name) for name in fields)


@dataclass(frozen=True, slots=True)
class Renderer:
    """Its methods block for as long as the text and the grammar take, but release the GIL."""

    model: Model
    context: int
    caps: Caps = field(default_factory=Caps)
    takes_images: bool = False

    def render(
        self, request: GenerationRequest, history: Sequence[dict[str, Any]] = ()
    ) -> Rendered:
        """`history` holds the items of the response that a Responses request follows."""
        refuse_unsupported(request)
        match request:
            case ChatRequest():
                return self._chat(request)
            case CompletionRequest():
                return self._completion(request)
            case ResponsesRequest():
                return self._response(request, history)
            case _:
                assert isinstance(request, GenerateRequest)
                return self._generate(request)

    def _chat(self, request: ChatRequest) -> Rendered:
        model = self.model
        tools = None if request.tool_choice == "none" else request.tools
        text = chat_text(model, request.messages, request, tools)
        with_images = has_images("messages", request.messages, self.takes_images)
        plan = (plan_for_upstream if with_images else plan_tools)(
            model, request, constraint_of(request)
        )
        limit = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        settings = RouteSettings(
            max_tokens=Setting(limit, getattr(request, limit)),
            default_max_tokens=model.defaults.get("max_new_tokens"),
            logprobs=Setting(
                "top_logprobs", (request.top_logprobs or 0) if request.logprobs else None
            ),
            prompt_logprobs=Setting("prompt_logprobs", request.prompt_logprobs),
            defaults=model.defaults,
            constraint=plan.constraint,
            keeps_special_tokens=plan.keeps_special_tokens,
        )
        prompt, _ = self._prompt(
            request, "messages", text, bool(request.add_special_tokens), settings
        )
        rendered = self._finish(request, request, settings, [prompt], ReplyOptions(tools=plan.use))
        return replace(rendered, chat=for_upstream(request)) if with_images else rendered

    def _completion(self, request: CompletionRequest) -> Rendered:
        given = request.prompt
        single = isinstance(given, str) or not given or isinstance(given[0], int)
        inputs = cast(list[str | list[int]], [given] if single else given)
        if (request.n or 1) * len(inputs) > MAX_CHOICES:
            raise invalid("n", f"`n` times the number of prompts must be at most {MAX_CHOICES}.")
        # The prompt is scored in the steps that lead to a first token, so one is made and hidden.
        prompt_only = bool(request.echo) and request.max_tokens == 0
        scoring = [Setting("prompt_logprobs", request.prompt_logprobs)]
        scoring += [Setting("logprobs", request.logprobs)] if request.echo else []
        settings = RouteSettings(
            max_tokens=Setting("max_tokens", 1 if prompt_only else request.max_tokens),
            default_max_tokens=_COMPLETION_MAX_TOKENS,
            logprobs=Setting("logprobs", request.logprobs),
            prompt_logprobs=max(scoring, key=_breadth),
            defaults=self.model.defaults,
            constraint=constraint_of(request),
        )
        add_special = request.add_special_tokens is not False
        prompts = [self._prompt(request, "prompt", each, add_special, settings) for each in inputs]
        echo = None
        if request.echo:
            echo = tuple(
                "" if request.return_token_ids else text or decode(self.model, ids)
                for ids, text in prompts
            )
        shape = ReplyOptions(echo=echo, prompt_only=prompt_only)
        return self._finish(request, request, settings, [ids for ids, _ in prompts], shape)

    def _response(self, request: ResponsesRequest, history: Sequence[dict[str, Any]]) -> Rendered:
        if isinstance(request.input, list):
            has_images("input", request.input, self.takes_images)
        items = response_input.items_of(request, history)
        with response_input.own_field_names():
            rendered = self._chat(response_input.as_chat(request, items))
        settings = response_input.repeated_settings(request, rendered.sampling)
        shape = structs.replace(rendered.shape, response=settings, items=items)
        return replace(rendered, shape=shape)

    def _generate(self, request: GenerateRequest) -> Rendered:
        params = request.sampling_params
        refuse_unsupported(params)
        settings = RouteSettings(
            max_tokens=Setting("max_tokens", params.max_tokens),
            default_max_tokens=None,
            logprobs=Setting("logprobs", params.logprobs),
            prompt_logprobs=Setting("prompt_logprobs", params.prompt_logprobs),
            # Rendering has applied the model's, and leaves out what equals the engine's.
            defaults={},
            constraint=constraint_of(params),
        )
        prompts = [self._checked("token_ids", request.token_ids)]
        shape = ReplyOptions(with_text=request.output_mode == "text")
        return self._finish(request, params, settings, prompts, shape)

    def _finish(
        self,
        request: GenerationRequest,
        params: SamplingParams,
        settings: RouteSettings,
        prompts: list[list[int]],
        shape: ReplyOptions,
    ) -> Rendered:
        if request.stream and params.prompt_logprobs:
            message = "`prompt_logprobs` are not available when `stream=True`."
            raise invalid("prompt_logprobs", f"{message} (parameter=prompt_logprobs)")
        lengths = list(map(len, prompts))
        sampling = resolve(self.model, params, settings, lengths, self.context, self.caps)
        is_text = isinstance(request, TextRequest)
        shown = params.prompt_logprobs
        shape = structs.replace(
            shape,
            request_id=request.request_id,
            service_tier=request.service_tier,
            prompt_logprobs=self.model.vocab_size if shown == -1 else shown,
            token_ids=bool(is_text and request.return_token_ids),
            tokens_as_ids=bool(is_text and request.return_tokens_as_token_ids),
        )
        constraint = settings.constraint and {settings.constraint.kind: settings.constraint.value}
        return Rendered(prompts, sampling, params.n or 1, shape, request.cache_salt, constraint)

    def _prompt(
        self,
        request: TextRequest,
        name: str,
        given: str | list[int],
        add_special: bool,
        settings: RouteSettings,
    ) -> tuple[list[int], str | None]:
        """The token ids, and the caller's text if they stand for all of it."""
        context, keep = self.context, request.truncate_prompt_tokens
        if keep is not None and not (keep == -1 or 0 < keep <= context):
            message = f"`truncate_prompt_tokens` must be -1, or from 1 to the context of {context}."
            raise invalid("truncate_prompt_tokens", message)
        if isinstance(given, list):
            ids = given
        elif keep:
            ids = encode_end(self.model, given, add_special, context + 1)
        else:
            try:
                ids = encode(self.model, given, add_special, context)
            except TooLong as error:
                raise self._too_long(name, f"about {error.about}") from None
        if keep == -1:
            room = settings.max_tokens.value or min(
                settings.default_max_tokens or context, context // 8
            )
            keep = max(1, context - max(1, room))
        if keep and len(ids) > keep:
            return self._checked(name, ids[-keep:]), None
        return self._checked(name, ids), given if isinstance(given, str) else None

    def _checked(self, name: str, ids: list[int]) -> list[int]:
        if not ids:
            raise invalid(name, f"`{name}` is empty.")
        if len(ids) >= self.context:
            raise self._too_long(name, str(len(ids)))
        check_ids(self.model, name, ids)
        return ids

    def _too_long(self, name: str, tokens: str) -> Refusal:
        message = (
            f"The model's context is {self.context} tokens, but `{name}` has {tokens} tokens, "
            "which leaves no room for an answer."
        )
        return Refusal(400, "context_length_exceeded", message, param=name)


def _breadth(setting: Setting) -> float:
    return -1 if setting.value is None else float("inf") if setting.value == -1 else setting.value
