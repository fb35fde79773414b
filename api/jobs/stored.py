"""What the API offers to a protocol whose requests can name earlier jobs."""

from dataclasses import dataclass

from fastapi import Response

from ...protocols.output import Source
from ...protocols.streams import ReplyStream
from ..http.outgoing import job_headers, json_response
from .lookup import Found, Jobs
from .replies import Replies
from .results import Results


@dataclass(frozen=True)
class Stored:
    jobs: Jobs
    results: Results
    replies: Replies

    async def find(self, namespace: str, job_id: str) -> Source | None:
        """Finds a tenant's job, whichever key sent it. The protocol checks that it is stored."""
        found = await self.jobs.locate(job_id)
        if found is None or found.job.spec.namespace != namespace:
            return None
        return await self.results.source(found)

    async def catch_up(self, source: Source) -> None:
        await self.jobs.catch_up(Found(source.model, source.job))

    async def cancel(self, source: Source) -> None:
        await self.jobs.cancel(Found(source.model, source.job))

    async def delete(self, source: Source) -> None:
        await self.jobs.delete(Found(source.model, source.job))

    async def reply(self, source: Source) -> Response:
        headers = job_headers(source.job) | source.headers
        return json_response(await self.results.reply(source), headers=headers)

    def stream(self, source: Source, stream: ReplyStream) -> Response:
        headers = job_headers(source.job) | source.headers
        return self.replies.stream(source, stream, headers)
