"""vLLM's routes that turn requests into tokens and back. They run no inference and keep nothing."""

from functools import partial

from fastapi import FastAPI, Request, Response

from ...protocols.generate.bodies import generate_bodies
from ...schemas.errors import invalid
from ...schemas.requests import DetokenizeRequest, TextRequest, TokenizeRequest
from ...schemas.wire import Route
from ...text.tokens import detokenize, tokenize
from ..http.incoming import REQUEST_TYPES, Door, parse_json, validate
from ..http.outgoing import json_response
from ..jobs.replies import read_submission
from ..openapi import takes


def add_token_routes(app: FastAPI, door: Door) -> None:
    service = door.service

    def add_render_route(url: Route) -> None:
        @app.post(f"{url}/render", openapi_extra=takes(REQUEST_TYPES[url]), tags=["Tokens"])
        async def render(request: Request) -> Response:
            """The token ids and settings that generation would use, as a body for generate."""
            caller, data = door.caller(request), await door.body(request)
            submission = await read_submission(door, request, url, caller, data)
            body = submission.body
            assert isinstance(body, TextRequest)
            if url is Route.RESPONSES and getattr(body, "previous_response_id", None):
                message = "Rendering reads no state; give the history in `input`."
                raise invalid("previous_response_id", f"`previous_response_id` is set. {message}")
            order = await service.order(submission)
            bodies = generate_bodies(order.queue.renderer, body, order.rendered, order.priority)
            return json_response(bodies if url is Route.COMPLETIONS else bodies[0])

    for url in (Route.CHAT, Route.COMPLETIONS, Route.RESPONSES):
        add_render_route(url)

    @app.post("/tokenize", openapi_extra=takes(TokenizeRequest, False), tags=["Tokens"])
    async def tokenize_text(request: Request) -> Response:
        """The tokens of a prompt, or of messages in the chat template."""
        tenant, data = door.caller(request).tenant, await door.body(request)
        compute = partial(service.compute, tenant, len(data))
        body = await compute(lambda: validate(TokenizeRequest, parse_json(data)))
        queue = service.queue_for(body.model)
        model, context = queue.model, queue.context
        return json_response(await compute(lambda: tokenize(model, body, context)))

    @app.post("/detokenize", openapi_extra=takes(DetokenizeRequest, False), tags=["Tokens"])
    async def detokenize_ids(request: Request) -> Response:
        """The text of tokens, special ones included."""
        tenant, data = door.caller(request).tenant, await door.body(request)
        compute = partial(service.compute, tenant, len(data))
        body = await compute(lambda: validate(DetokenizeRequest, parse_json(data)))
        queue = service.queue_for(body.model)
        model, context = queue.model, queue.context
        return json_response(await compute(lambda: detokenize(model, body, context)))
