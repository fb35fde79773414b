"""Chat completions: the protocol that others for conversations translate into."""

import zlib

from msgspec import structs

from ...schemas.bodies.conversation import Message
from ...schemas.wire import Route
from ...text.prompts.conversation import text_of
from ..adapter import Adapter, JobOptions
from ..output import Source
from ..rendering import Rendered, Renderer
from ..unsupported import refuse_unsupported
from .messages import conversation_of
from .output import ChatFormat
from .prompt import render_prompt
from .request import ChatRequest
from .upstream import render_messages


class Chat(Adapter[ChatRequest]):
    url = Route.CHAT
    request_type = ChatRequest
    format = ChatFormat
    operation = "chat_completion"
    description = "Answer a conversation. The job is cancelled if the client leaves."
    prompt_fields = ("tools", "messages")

    def options(self, request: ChatRequest) -> JobOptions:
        return JobOptions.of(request, request.max_completion_tokens, is_slow=bool(request.tools))

    def render(self, renderer: Renderer, request: ChatRequest, previous: Source | None) -> Rendered:
        refuse_unsupported(request)
        conversation = conversation_of(request.messages, renderer.takes_images)
        is_relayed = renderer.flags.relays_chat or (conversation.images and renderer.relays_images)
        rendered = (render_messages if is_relayed else render_prompt)(
            renderer, request, conversation
        )
        options = structs.replace(rendered.options, ignored_content=conversation.left_out)
        if tool_set := request.tool_set:
            options = tool_set.add_to_options(options)
        return structs.replace(
            rendered, options=options, conversation=_conversation_hash(request.messages)
        )


def _conversation_hash(messages: list[Message]) -> int:
    """A hash of the messages before the first answer, which all later requests repeat."""
    digest, has_asked = 0, False
    for message in messages:
        # A greeting may come before the first question.
        if message.role == "assistant" and has_asked:
            break
        has_asked |= message.role == "user"
        digest = zlib.crc32(text_of(message).encode(errors="replace"), digest)
    return digest
