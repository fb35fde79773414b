"""Renders a Messages request as a chat, and answers in Anthropic's shapes."""

import dataclasses

from msgspec.structs import replace

from ...schemas.bodies.replies import Json
from ...schemas.bodies.requests import StreamOptions
from ...schemas.errors import ContextExceeded, Refusal
from ...schemas.wire import Route
from ...text.tokens import require_tokenizer
from ..adapter import Adapter, JobOptions
from ..chat.adapter import Chat
from ..chat.output import ChatFormat
from ..lazy_json import LazyJson
from ..output import Source
from ..rendering import Rendered, Renderer
from ..streams import ReplyStream
from ..tokenize import MAX_COUNTED_TOKENS
from ..unsupported import refuse_unsupported
from .errors import error_body, error_frame, in_anthropic_terms
from .input import as_chat
from .output import MessageWriter
from .request import MessagesRequest
from .tools import chat_tools


class Messages(Adapter[MessagesRequest]):
    url = Route.MESSAGES
    request_type = MessagesRequest
    format = ChatFormat
    operation = "create_message"
    description = "Answer a conversation. The job is cancelled if the client leaves."
    tag = "Anthropic"
    prompt_fields = ("tools", "system", "messages")
    request_id_headers = ("X-Request-Id", "Request-Id")
    count_url = f"{Route.MESSAGES}/count_tokens"

    def options(self, request: MessagesRequest) -> JobOptions:
        # Any block may define a tool, and so a grammar.
        return JobOptions(states_max_tokens=request.max_tokens is not None, may_block=True)

    def render(
        self, renderer: Renderer, request: MessagesRequest, previous: Source | None
    ) -> Rendered:
        refuse_unsupported(request)
        tools = chat_tools(request)
        with in_anthropic_terms():
            chat = as_chat(request, tools.fields, renderer.takes_images)
            rendered = Chat().render(renderer, chat, None)
        # Some models think whatever they are told.
        is_off = bool(request.thinking and request.thinking.type == "disabled")
        is_omitted = bool(request.thinking and request.thinking.display == "omitted")
        asked = chat.max_tokens or renderer.model.defaults.get("max_new_tokens") or renderer.context
        options = replace(
            rendered.options,
            ignored_tools=tools.ignored,
            asked_max_tokens=asked if asked > rendered.sampling.max_tokens else None,
            prompt_only=request.max_tokens == 0,
            hides_thoughts=is_off or is_omitted,
            signs_thoughts=is_omitted and not is_off,
        )
        return replace(rendered, options=options)

    def count(self, renderer: Renderer, request: MessagesRequest) -> Json:
        require_tokenizer(renderer.model)
        roomy = dataclasses.replace(renderer, context=max(renderer.context, MAX_COUNTED_TOKENS))
        try:
            return {"input_tokens": len(self.render(roomy, request, None).prompts[0])}
        except ContextExceeded as refusal:
            return {"input_tokens": refusal.tokens}

    def reply(self, source: Source) -> Json:
        return MessageWriter(source).whole()

    def stream(self, source: Source, options: StreamOptions | None) -> ReplyStream:
        return MessageWriter(source)

    def error_body(self, refusal: Refusal) -> Json:
        return error_body(refusal)

    def error_frame(self, refusal: Refusal) -> LazyJson:
        return error_frame(refusal)
