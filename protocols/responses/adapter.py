"""Renders a Responses request as a chat, with the history that it names."""

from collections.abc import Callable

from fastapi import FastAPI, Request
from msgspec.structs import replace

from ...schemas.bodies.replies import Json
from ...schemas.bodies.requests import StreamOptions
from ...schemas.errors import Refusal, invalid
from ...schemas.jobs import JobState, Status
from ...schemas.wire import Route
from ..adapter import Adapter, JobOptions, StoredJobs
from ..chat.adapter import Chat
from ..chat.output import ChatFormat
from ..output import Source
from ..rendering import Rendered, Renderer
from ..streams import ReplyStream
from ..unsupported import refuse_unsupported
from .ids import response_id
from .input import as_chat, configuration_of, own_field_names, repeated_settings
from .items import MessageItem
from .listing import items_of
from .output import EventWriter, ended_status, history_after, whole_response
from .references import find_items
from .request import ResponsesRequest
from .routes import add_response_routes, find_response

_PREVIOUS = "previous_response_id"


class Responses(Adapter[ResponsesRequest]):
    url = Route.RESPONSES
    request_type = ResponsesRequest
    format = ChatFormat
    operation = "create_response"
    description = "Unless it is in the `background`, the job is cancelled if the client leaves."
    tag = "Responses"
    prompt_fields = ("tools", "instructions", "input")
    has_background = True
    webhook_kind = "response"

    def options(self, request: ResponsesRequest) -> JobOptions:
        # An item can bring tools, a schema or a stored history of any size.
        has_more = isinstance(request.input, list) and not all(
            isinstance(item, MessageItem) for item in request.input
        )
        is_slow = any((request.text, request.tools, request.previous_response_id, has_more))
        return JobOptions.of(request, request.max_output_tokens, is_slow)._replace(
            is_background=bool(request.background),
            window_s=request.window_s,
            metadata=request.metadata,
        )

    async def previous(
        self, request: ResponsesRequest, namespace: str, jobs: StoredJobs
    ) -> Source | None:
        source = await self._continued(request, namespace, jobs)
        request.referenced.update(await find_items(request, source, namespace, jobs))
        return source

    async def _continued(
        self, request: ResponsesRequest, namespace: str, jobs: StoredJobs
    ) -> Source | None:
        if request.previous_response_id is None:
            return None
        if (source := await find_response(jobs, namespace, request.previous_response_id)) is None:
            message = f"`{_PREVIOUS}` is not the id of a stored response."
            raise Refusal(400, "previous_response_not_found", message, param=_PREVIOUS)
        if not source.job.ended:
            # The client may have had its reply from a replica that was further on.
            await jobs.catch_up(source)
        if source.job.status is not Status.COMPLETED:
            message = f"`{_PREVIOUS}` names a response that is {source.job.status}."
            raise invalid(_PREVIOUS, message)
        return source

    def require_stateless(self, request: ResponsesRequest) -> None:
        advice = "Rendering reads no state; give the history in `input`."
        if request.previous_response_id:
            raise invalid(_PREVIOUS, f"`{_PREVIOUS}` is set. {advice}")
        if request.references:
            raise invalid("input", f"`input` has an `item_reference`. {advice}")

    def render(
        self, renderer: Renderer, request: ResponsesRequest, previous: Source | None
    ) -> Rendered:
        refuse_unsupported(request)
        history = history_after(previous) if previous else ()
        items = items_of(request, history, renderer.takes_images)
        configuration = configuration_of(request, items)
        with own_field_names():
            rendered = Chat().render(renderer, as_chat(request, items, configuration), None)
        settings = repeated_settings(request, configuration, rendered.sampling)
        options = configuration.tool_set.add_to_options(rendered.options)
        options = replace(options, response=settings, items=items)
        return replace(rendered, options=options)

    def reply(self, source: Source) -> Json:
        return whole_response(source)

    def receipt(self, source: Source) -> Json:
        return EventWriter(source).response("queued")

    def stream(self, source: Source, options: StreamOptions | None) -> ReplyStream:
        return EventWriter(source)

    def public_id(self, job_id: str) -> str:
        return response_id(job_id)

    def public_status(self, job: JobState) -> str:
        return ended_status(job)

    def add_routes(
        self, app: FastAPI, namespace_of: Callable[[Request], str], jobs: StoredJobs
    ) -> None:
        add_response_routes(app, namespace_of, jobs)
