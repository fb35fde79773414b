"""The routes that turn requests into tokens and back. They run no inference and keep nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

from ...protocols.adapter import Adapter
from ...protocols.generate.bodies import generate_bodies
from ...protocols.registry import ADAPTERS
from ...protocols.rendering import Renderer
from ...protocols.tokenize import (
    DetokenizeRequest,
    TokenizeRequest,
    detokenize,
    tokenize,
    tokenizer_info,
)
from ...schemas.bodies.replies import Json
from ...schemas.bodies.requests import TextRequest
from ..http.auth import Auth
from ..http.incoming import Bodies
from ..http.outgoing import json_response
from ..http.turns import RequestThreads
from ..jobs.catalog import Catalog
from ..jobs.preparer import Preparer
from ..jobs.submitter import Submitter
from ..openapi import takes


def add_render_routes(
    app: FastAPI,
    auth: Auth,
    bodies: Bodies,
    catalog: Catalog,
    submitter: Submitter,
    preparer: Preparer,
) -> None:
    def add(adapter: Adapter[Any]) -> None:
        @app.post(
            f"{adapter.url}/render", openapi_extra=takes(adapter.request_type), tags=["Tokens"]
        )
        async def render(request: Request) -> Response:
            """The token ids and settings that generation would use, as a body for generate."""
            caller, data = auth.caller(request), await bodies.read(request)
            submission = await submitter.parse(request, caller, adapter, data)
            adapter.require_stateless(body := submission.body)
            assert isinstance(body, TextRequest)
            job = await preparer.prepare(submission)
            made = generate_bodies(catalog.renderer(job.model), body, job.rendered, job.priority)
            return json_response(
                made if adapter.has_many_prompts else made[0], headers=job.rendered.options.headers
            )

    for adapter in ADAPTERS.values():
        if issubclass(adapter.request_type, TextRequest):
            add(adapter)


def add_token_routes(
    app: FastAPI, auth: Auth, bodies: Bodies, catalog: Catalog, threads: RequestThreads
) -> None:
    async def answer(
        request: Request,
        kind: type[Any],
        work: Callable[[Renderer, Any], Json],
        may_block: Callable[[Any], bool] = lambda _: False,
        adapter: Adapter[Any] | None = None,
    ) -> Response:
        (tenant, settings, *_), data = auth.caller(request), await bodies.read(request)
        body = await bodies.parse(tenant, data, kind)
        model = catalog.resolve(body.model, settings, adapter)
        call = partial(work, renderer := catalog.renderer(model), body)
        is_slow = bool(model.vision or renderer.flags.allowed_media_domains)
        return json_response(await threads.run(tenant, len(data), call, is_slow or may_block(body)))

    def add_count(adapter: Adapter[Any], url: str) -> None:
        def may_block(body: Any) -> bool:
            return adapter.options(body).may_block

        @app.post(url, openapi_extra=takes(adapter.request_type, False), tags=[adapter.tag])
        async def count_tokens(request: Request) -> Response:
            """The tokens in the prompt that this body would make, even if it is too long to run."""
            return await answer(request, adapter.request_type, adapter.count, may_block, adapter)

    for adapter in ADAPTERS.values():
        if adapter.count_url:
            add_count(adapter, adapter.count_url)

    @app.post("/tokenize", openapi_extra=takes(TokenizeRequest, False), tags=["Tokens"])
    async def tokenize_text(request: Request) -> Response:
        """The tokens of a prompt, or of messages in the chat template."""
        return await answer(request, TokenizeRequest, tokenize)

    @app.post("/detokenize", openapi_extra=takes(DetokenizeRequest, False), tags=["Tokens"])
    async def detokenize_ids(request: Request) -> Response:
        """The text of tokens, special ones included."""
        return await answer(request, DetokenizeRequest, detokenize)

    @app.get("/tokenizer_info", tags=["Tokens"])
    async def get_tokenizer_info(request: Request, model: str | None = None) -> Response:
        """The tokenizer's settings, its special tokens and the chat template."""
        return json_response(tokenizer_info(catalog.resolve(model, auth.caller(request).settings)))
