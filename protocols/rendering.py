"""The steps by which every adapter turns its request into token ids and sampling settings."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

from msgspec import structs

from ..schemas.bodies.requests import GenerationRequest, SamplingParams, TextRequest
from ..schemas.errors import ContextExceeded, invalid
from ..schemas.reply_options import ReplyOptions
from ..schemas.wire import VERSION, Capacity, Ticket
from ..text.model import Model
from ..text.prompts.control_tokens import encode_prompt
from ..text.tokens import TooManyTokens, check_ids, encode, encode_end, require_tokenizer
from .settings import RenderFlags, RouteSettings, resolve


class Rendered(Ticket, frozen=True):
    """A request with nothing of its protocol left in it: a ticket that has no id yet."""

    # A hash that all turns of its conversation have in common.
    conversation: int | None = None

    @property
    def needs_ticket(self) -> bool:
        return self.options != ReplyOptions() or self.sampling.logprobs is not None


def context_for(model: Model, workers: Collection[Capacity]) -> int:
    """The context that a request must fit: the model's, or less if no live worker has as much."""
    limit = model.max_model_len
    if not (model.is_context_given or model.pooling):
        # A server may extend the context that the model's config states, as with YaRN.
        limit = max([limit, *(each.max_model_len for each in workers if each.upstream)])
    return min(limit, max((each.max_model_len for each in workers), default=limit))


@dataclass(frozen=True, slots=True)
class Renderer:
    """Turns requests for one model into token ids and settings.

    Its methods block for as long as the text and the grammar take, but release the GIL.
    """

    model: Model
    context: int
    flags: RenderFlags = field(default_factory=RenderFlags)
    # Images go to an upstream, and not to the built-in engine.
    relays_images: bool = False
    # Every live upstream has a model that cannot see.
    upstreams_refuse_images: bool = False

    @classmethod
    def for_workers(
        cls, model: Model, flags: RenderFlags, workers: Collection[Capacity]
    ) -> "Renderer":
        refusals = [each.refuses_images for each in workers if each.upstream]
        relays_images = flags.upstream or flags.relays_chat or bool(refusals)
        is_refused = bool(refusals) and all(refusals)
        return cls(model, context_for(model, workers), flags, relays_images, is_refused)

    @property
    def takes_images(self) -> bool:
        if self.relays_images:
            return not self.upstreams_refuse_images
        return self.model.vision is not None

    def finish(
        self,
        request: GenerationRequest,
        params: SamplingParams,
        settings: RouteSettings,
        prompts: list[list[int]],
        options: ReplyOptions,
    ) -> Rendered:
        if request.stream and params.prompt_logprobs:
            message = "`prompt_logprobs` are not available when `stream=True`."
            raise invalid("prompt_logprobs", f"{message} (parameter=prompt_logprobs)")
        lengths = list(map(len, prompts))
        sampling = resolve(self.model, params, settings, lengths, self.context, self.flags)
        is_text = isinstance(request, TextRequest)
        shown = params.prompt_logprobs
        options = structs.replace(
            options,
            request_id=request.request_id,
            service_tier=request.service_tier,
            prompt_logprobs=self.model.vocab_size if shown == -1 else shown,
            token_ids=bool(is_text and request.return_token_ids),
            tokens_as_ids=bool(is_text and request.return_tokens_as_token_ids),
        )
        bound = settings.constraint
        return Rendered(
            VERSION,
            "",
            prompts,
            sampling,
            params.n or 1,
            options,
            request.cache_salt,
            constraint=bound and {bound.kind: bound.value},
            is_strict=bool(bound and bound.is_strict),
        )

    def prompt(
        self,
        request: TextRequest,
        name: str,
        given: str | list[int],
        add_special: bool,
        settings: RouteSettings,
    ) -> tuple[list[int], str | None]:
        """A prompt's token ids, and the caller's text if none of it was truncated."""
        context, keep = self.context, request.truncate_prompt_tokens
        if keep is not None and not (keep == -1 or 0 < keep <= context):
            message = f"`truncate_prompt_tokens` must be -1, or from 1 to the context of {context}."
            raise invalid("truncate_prompt_tokens", message)
        if isinstance(given, list):
            ids = given
        elif keep:
            ids = encode_prompt(
                self.model, given, partial(encode_end, add_special=add_special, count=context + 1)
            )
        else:
            try:
                ids = encode_prompt(
                    self.model, given, partial(encode, add_special=add_special, limit=context)
                )
            except TooManyTokens as error:
                raise ContextExceeded(name, error.about, context, is_exact=False) from None
        if keep == -1:
            room = settings.max_tokens.value or min(
                settings.default_max_tokens or context, context // 8
            )
            keep = max(1, context - max(1, room))
        if keep and len(ids) > keep:
            return self.checked(name, ids[-keep:]), None
        return self.checked(name, ids), given if isinstance(given, str) else None

    def checked(self, name: str, ids: list[int]) -> list[int]:
        require_tokenizer(self.model)
        if not ids:
            raise invalid(name, f"`{name}` is empty.")
        if len(ids) >= self.context:
            raise ContextExceeded(name, len(ids), self.context)
        check_ids(self.model, name, ids)
        return ids
