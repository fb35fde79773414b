"""One job's story: what it was given, what has happened to it, and why it waits."""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import FastAPI, Query, Request

from ...protocols.adapter import PageLimit
from ...schemas.bodies.inputs import Input, InputList
from ...schemas.bodies.replies import Json, Timeline
from ...schemas.errors import BrokerUnavailable, Refusal
from ...schemas.wire import Route, Ticket
from ...text.model import Model
from ..http.auth import Auth
from ..jobs.describer import Describer
from ..jobs.lookup import Found, Jobs
from ..jobs.results import Results

_SHOWN_PROMPT_TOKENS = 4000


def add_timeline_routes(
    app: FastAPI, auth: Auth, jobs: Jobs, describer: Describer, results: Results
) -> None:
    @app.get("/v1/jobs/{job_id}/timeline", tags=["Jobs"])
    async def get_timeline(request: Request, job_id: str, prompt: bool = False) -> Timeline:
        """What has happened to the job, and why it waits. `prompt` adds its prompt's end."""
        found = await jobs.find(auth.reader(request), job_id)
        timeline = describer.timeline(found)
        if prompt and found.model.has_tokenizer:
            with suppress(Refusal, BrokerUnavailable):
                ids = (await results.ticket(found)).prompts[0]
                decode, end = found.model.tokenizer.decode, ids[-_SHOWN_PROMPT_TOKENS:]
                timeline.prompt = "…" * (end != ids) + await asyncio.to_thread(decode, end, False)
        return timeline

    @app.get("/admin/jobs/{job_id}/timeline", tags=["Operating"])
    async def get_any_timeline(request: Request, job_id: str) -> Timeline:
        """Of any tenant's job, and never with its prompt or answer."""
        auth.require_admin(request)
        return describer.timeline(await jobs.find(None, job_id))

    @app.get("/v1/jobs/{job_id}/inputs", tags=["Jobs"])
    async def list_inputs(
        request: Request,
        job_id: str,
        after: Annotated[int | None, Query(ge=0)] = None,
        limit: PageLimit = 20,
    ) -> InputList:
        """The job's prompts, or the texts that it embeds or scores, whole and in order."""
        found = await jobs.find(auth.reader(request), job_id)
        ticket, start = await results.ticket(found), 0 if after is None else after + 1
        return await results.threads.run(
            found.job.spec.tenant, lambda: _inputs(found, ticket, start, limit)
        )


def _inputs(found: Found, ticket: Ticket, start: int, limit: int) -> InputList:
    total, pool, pooling = len(ticket.prompts), ticket.pool, found.model.pooling
    data = [
        Input(index=index, text=_text(found.model, ticket, ids), tokens=len(ids))
        for index, ids in enumerate(ticket.prompts[start : start + limit], start)
    ]
    embeds = found.job.spec.url == Route.EMBEDDINGS
    return InputList(
        data=data,
        last_id=str(data[-1].index) if data else None,
        has_more=start + limit < total,
        total=total,
        n=0 if pool else ticket.n,
        dimensions=(pool.dimensions or pooling.dimensions) if embeds and pool and pooling else None,
    )


def _text(model: Model, ticket: Ticket, ids: list[int]) -> str:
    if ticket.chat:
        return "\n\n".join(map(_message_text, ticket.chat["messages"]))
    if not model.has_tokenizer:
        return " ".join(map(str, ids))
    return model.tokenizer.decode(ids, False)


def _message_text(message: Json) -> str:
    """A message for an upstream's chat route, with a mark in the place of each image."""
    content = message.get("content") or []
    parts = [{"text": content}] if isinstance(content, str) else content
    texts = [part.get("text", "[image]") for part in parts]
    calls = (call["function"] for call in message.get("tool_calls") or ())
    texts += [f"{call['name']}({call['arguments']})" for call in calls]
    return f"{message['role']}: " + "\n".join(texts)
