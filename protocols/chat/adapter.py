"""Renders a conversation, and writes the reply as a message."""

import dataclasses

from ...schemas.replies import Json
from ...schemas.wire import ReplyOptions, Route
from ...text.conversation import chat_text
from ...text.grammars import constraint_of
from ...text.tools import plan_for_upstream, plan_tools
from ..adapter import Adapter, JobOptions
from ..choices import ChoiceFormat
from ..output import Piece, Source
from ..rendering import Rendered, Renderer
from ..settings import RouteSettings, Setting
from ..unsupported import refuse_unsupported
from .images import for_upstream, has_images
from .request import ChatRequest


class ChatFormat(ChoiceFormat):
    def identity(self, origin: Json, tier: Json) -> Json:
        kind = "chat.completion.chunk" if self.streamed else "chat.completion"
        return {"id": f"chatcmpl-{self.request_id}", "object": kind, **origin, **tier}

    def opening(self, piece: Piece) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [{"index": piece.choice, "delta": delta, "logprobs": None, "finish_reason": None}]

    def content(self, piece: Piece) -> Json:
        text = piece.text
        calls = piece.tool_calls(self.source) if self.source.options.tools else []
        if self.streamed:
            message: Json = {"content": text} if text or not calls else {}
        else:
            content = text or (None if calls else "")
            message = {"role": "assistant", "content": content, "refusal": None}
            for call in calls:
                del call["index"]
        return {
            "delta" if self.streamed else "message": message | {"tool_calls": calls}
            if calls
            else message
        }


class Chat(Adapter[ChatRequest]):
    url = Route.CHAT
    request_type = ChatRequest
    format = ChatFormat
    operation = "chat_completion"
    description = "Answer a conversation. The job is cancelled if the client leaves."
    prompt_fields = ("tools", "messages")

    def options(self, request: ChatRequest) -> JobOptions:
        return JobOptions(
            states_max_tokens=bool(request.max_tokens or request.max_completion_tokens),
            may_block=bool(request.structured_outputs or request.response_format or request.tools),
        )

    def render(self, renderer: Renderer, request: ChatRequest, previous: Source | None) -> Rendered:
        refuse_unsupported(request)
        model = renderer.model
        tools = None if request.tool_choice == "none" else request.tools
        text = chat_text(model, request.messages, request, tools)
        with_images = has_images("messages", request.messages, renderer.takes_images)
        planner = plan_for_upstream if with_images else plan_tools
        plan = planner(model, request, constraint_of(request))
        limit = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        top_logprobs = (request.top_logprobs or 0) if request.logprobs else None
        settings = RouteSettings(
            max_tokens=Setting(limit, getattr(request, limit)),
            default_max_tokens=model.defaults.get("max_new_tokens"),
            logprobs=Setting("top_logprobs", top_logprobs),
            prompt_logprobs=Setting("prompt_logprobs", request.prompt_logprobs),
            defaults=model.defaults,
            constraint=plan.constraint,
            keeps_special_tokens=plan.keeps_special_tokens,
        )
        add_special = bool(request.add_special_tokens)
        prompt, _ = renderer.prompt(request, "messages", text, add_special, settings)
        options = ReplyOptions(tools=plan.use)
        rendered = renderer.finish(request, request, settings, [prompt], options)
        return (
            dataclasses.replace(rendered, chat=for_upstream(request)) if with_images else rendered
        )
