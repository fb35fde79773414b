"""Settles a request's priority, and checks and renders it. Nothing is written."""

import zlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from msgspec.structs import astuple

from ...protocols.adapter import Adapter, JobOptions, StoredJobs
from ...protocols.rendering import Rendered
from ...schemas import wire
from ...schemas.bodies.requests import GenerationRequest, JobRequest, StreamOptions
from ...schemas.errors import invalid
from ...schemas.lanes import Lane, lane_of
from ...schemas.policy import Caller
from ...text.model import Model
from ..http.priority import cap, choose_priority
from ..http.turns import RequestThreads
from .catalog import Catalog
from .lookup import Found

_AFFINITY_TOKENS = 64


@dataclass(frozen=True)
class Submission:
    caller: Caller
    adapter: Adapter[Any]
    body: GenerationRequest
    body_bytes: int
    header_priority: int | None
    # Present for /v1/jobs.
    job: JobRequest | None = None
    traceparent: str | None = None
    reply_to: wire.ReplyTo | None = None
    # For a batch's row, whose model was settled when the batch was made.
    model: Model | None = None

    @cached_property
    def options(self) -> JobOptions:
        return self.adapter.options(self.body)

    @property
    def client_waits(self) -> bool:
        return not (self.job or self.options.is_background)

    @property
    def readers(self) -> wire.Readers:
        if self.client_waits and self.body.store is False:
            return "key_until_end"
        # Responses are stored unless they say otherwise, and chats are not.
        return "key" if self.client_waits and not self.adapter.has_background else "tenant"


@dataclass(frozen=True, slots=True)
class PreparedJob:
    caller: Caller
    model: Model
    url: wire.Route
    priority: int
    rendered: Rendered
    # None for the default.
    ttl_s: float | None
    timeout_s: float | None
    stream: bool
    client_waits: bool
    readers: wire.Readers
    metadata: dict[str, str] | None
    retry_of: str | None = None
    # What a webhook would call it.
    kind: Literal["job", "response"] = "job"
    traceparent: str | None = None
    stated_max_tokens: bool = False
    webhook_url: str | None = None
    reply_to: wire.ReplyTo | None = None
    start_at: float | None = None

    @property
    def affinity(self) -> int:
        """Jobs that have the same are likely to share a prefix. Tenants share no cache."""
        if (conversation := self.rendered.conversation) is not None:
            return zlib.crc32(self.caller.tenant.encode(), conversation)
        return zlib.crc32(array("I", self.rendered.prompts[0][:_AFFINITY_TOKENS]))


@dataclass(frozen=True)
class Preparer:
    catalog: Catalog
    threads: RequestThreads
    stored: StoredJobs

    async def prepare(
        self, submission: Submission, check: Callable[[Model, Lane], None] = lambda *_: None
    ) -> PreparedJob:
        """Checks and renders a request. `check` may refuse one that had to wait for a thread."""
        caller, body, job = submission.caller, submission.body, submission.job
        adapter, waits = submission.adapter, submission.client_waits
        model = submission.model or self.catalog.resolve(body.model, caller.settings, adapter)
        options = submission.options
        priority = choose_priority(submission.header_priority, job, body, caller.settings, waits)
        webhook_url = job.webhook_url if job else None
        if webhook_url is not None and (problem := _webhook_problem(webhook_url, caller)):
            raise invalid("webhook_url", f"`webhook_url`: {problem}.")
        if body.model_extra and body.model_extra.get("start_at") is not None:
            # Like any unknown field it would be ignored, and the job would start at once.
            message = "`start_at` goes beside `body` in POST /v1/jobs, or in POST /v1/batches."
            raise invalid("start_at", message)
        previous = await adapter.previous(body, caller.namespace, self.stored)
        renderer = self.catalog.renderer(model)
        reads_images = bool(model.vision or renderer.flags.allowed_media_domains)
        return PreparedJob(
            caller=caller,
            model=model,
            url=adapter.url,
            priority=priority,
            rendered=await self.threads.run(
                caller.tenant,
                submission.body_bytes,
                lambda: adapter.render(renderer, body, previous),
                options.may_block or reads_images,
                lambda: check(model, lane_of(priority)),
            ),
            ttl_s=(job and job.ttl_s) or body.ttl_s or options.window_s,
            timeout_s=(job and job.timeout_s) or body.timeout_s or options.window_s,
            stream=bool(body.stream),
            client_waits=waits,
            readers=submission.readers,
            traceparent=submission.traceparent,
            stated_max_tokens=options.states_max_tokens,
            kind="job" if job else adapter.webhook_kind,
            metadata=job.metadata if job else options.metadata,
            webhook_url=webhook_url,
            reply_to=submission.reply_to,
            start_at=job and job.start_at,
        )


def _webhook_problem(url: str, caller: Caller) -> str | None:
    webhook = caller.settings.webhook
    if not (webhook and webhook.allowed_prefixes):
        return "this tenant has no `webhook.allowed_prefixes`, which an admin sets in the policy"
    return webhook.objection(url)


def prepare_retry(caller: Caller, found: Found, ticket: wire.Ticket) -> PreparedJob:
    """A job with the same prompt, settings, seed and `start_at`."""
    spec, url = found.job.spec, found.job.spec.webhook_url
    return PreparedJob(
        caller=caller,
        model=found.model,
        url=spec.url,
        priority=cap(0 if spec.demoted else spec.priority, caller.settings),
        rendered=Rendered(*astuple(ticket)),
        ttl_s=None if spec.has_lanes_ttl else spec.ttl_s,
        timeout_s=spec.timeout_s,
        stream=spec.stream,
        client_waits=False,
        readers="tenant" if spec.readers == "tenant" else "key",
        metadata=spec.metadata,
        retry_of=spec.id,
        stated_max_tokens=spec.stated_max_tokens,
        webhook_url=url if url and not _webhook_problem(url, caller) else None,
        start_at=spec.start_at,
    )


class Submitted(NamedTuple):
    """What a reply needs of its request. The body, which can be large, is not kept for the wait."""

    found: Found
    request_id: str | None
    is_streamed: bool
    stream_options: StreamOptions | None
