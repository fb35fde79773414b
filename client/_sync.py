"""The client that blocks. Do not edit: `python -m devkit unasync` generates it."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from os import PathLike
from time import sleep
from typing import IO, TYPE_CHECKING, Any, Self

import httpx2

from ..tables import Long
from . import _calls as calls
from ._blocking import Caller
from ._errors import FairlaneError
from ._types import JobInfo, Json, Lane, Rows, Status, When

if TYPE_CHECKING:
    from pydantic import BaseModel


class Client:
    """Calls a Fairlane service. It is safe to share between threads.

    `api_key` is by default FAIRLANE_API_KEY. A call that fails for a passing reason is tried again
    for up to `patience_s` seconds, or `first_contact_s` if the service has never answered.
    With a `transport`, the environment's proxy settings are not used.
    """

    def __init__(
        self,
        url: str = calls.DEFAULT_URL,
        api_key: str | None = None,
        *,
        patience_s: float = calls.PATIENCE_S,
        first_contact_s: float = calls.FIRST_CONTACT_S,
        transport: httpx2.BaseTransport | None = None,
    ) -> None:
        self._http = httpx2.Client(transport=transport, **calls.settings(url, api_key))
        self._http.event_hooks = {"response": [self._check]}
        self._patience_s, self._retry_for_s = patience_s, min(patience_s, first_contact_s)

    def submit(
        self,
        body: Mapping[str, Any],
        url: str = calls.CHAT,
        *,
        lane: Lane | None = None,
        priority: int | None = None,
        start_at: datetime | float | str | None = None,
        ttl_s: float | None = None,
        timeout_s: float | None = None,
        metadata: Mapping[str, str] | None = None,
        webhook_url: str | None = None,
        idempotency_key: str | None = None,
    ) -> "Job":
        """Queues the request that `url` would take, and returns once the job is durable."""
        fields = calls.without_none(
            body=dict(body),
            url=url,
            lane=lane,
            priority=priority,
            start_at=start_at.timestamp() if isinstance(start_at, datetime) else start_at,
            ttl_s=ttl_s,
            timeout_s=timeout_s,
            metadata=None if metadata is None else dict(metadata),
            webhook_url=webhook_url,
        )
        job = self.request("POST", "/v1/jobs", json=fields, idempotency_key=idempotency_key)
        return Job(self, job["id"])

    def job(self, job_id: str) -> "Job":
        """A job that was submitted before. Nothing is sent yet."""
        return Job(self, job_id)

    def jobs(
        self,
        *,
        status: Status | None = None,
        lane: Lane | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Iterator["Job"]:
        """The tenant's jobs that match all that is given, oldest first."""
        query = {f"metadata[{name}]": value for name, value in (metadata or {}).items()}
        query |= {"status": status, "lane": lane, "order": "asc", "limit": 100}
        page: Json = {"has_more": True, "last_id": None}
        while page["has_more"]:
            page = self.request("GET", "/v1/jobs", query | {"after": page["last_id"]})
            for each in page["data"]:
                yield Job(self, each["id"])

    def map(
        self,
        rows: Rows,
        prompt: str,
        *,
        system: str | None = None,
        schema: "Json | type[BaseModel] | None" = None,
        model: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        embed: bool = False,
        long: Long = "fail",
        start_at: When | None = None,
        finish_by: When | None = None,
        fresh: bool = False,
        progress_dir: str | PathLike[str] | None = None,
        keep_answers: bool = True,
        progress_bar: bool | None = None,
    ) -> Rows:
        """Runs a prompt on each row as a batch, and returns the rows with the answers added.

        `rows` is a list of dicts, or a frame of pandas or Polars. `{column}` in the prompt stands
        for a row's cell. A row that fails has its reason in the column `error`.

        After an interrupt, the same call collects the same batch. Answers are kept for reuse in
        `progress_dir`, or else for a week in ~/.cache/fairlane/map, unless `keep_answers` is false.
        """
        from ._map import MapCall

        asked = {"prompt": prompt, "system": system, "schema": schema, "embed": embed, "long": long}
        call = MapCall(
            url=str(self._http.base_url),
            authorization=self._http.headers.get("Authorization", ""),
            rows=rows,
            asked=asked | {"model": model, "max_tokens": max_tokens, "temperature": temperature},
            start_at=start_at,
            finish_by=finish_by,
            fresh=fresh,
            progress_dir=progress_dir,
            keep_answers=keep_answers,
            progress_bar=progress_bar,
        )
        return Caller(self.request).call(call.run)

    def request(
        self,
        method: str,
        path: str,
        params: Mapping[str, Any] | None = None,
        *,
        idempotency_key: str | None = None,
        save_to: IO[bytes] | None = None,
        **body: Any,
    ) -> Any:
        """Calls any route, with the usual retries, and returns the JSON of its reply.

        `body` is httpx's `json`, `content`, `data` or `files`. Parameters that are None are left
        out. With `save_to`, the reply is written to that file instead, from its present position.
        """
        return self._send(calls.Call(method, path, params, idempotency_key, **body), save_to)

    def close(self) -> None:
        """Closes the connections. Jobs go on."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, call: calls.Call, sink: IO[bytes] | None = None) -> Any:
        start = sink.tell() if sink else 0
        while True:
            try:
                with self._http.stream(**call.options()) as reply:
                    if sink is None:
                        reply.read()
                        return calls.json_of(reply)
                    sink.truncate(sink.seek(start))
                    for chunk in reply.iter_bytes():
                        sink.write(chunk)
                    return None
            except (FairlaneError, httpx2.RequestError) as error:
                sleep(call.pause_after(error, self._retry_for_s))

    def _check(self, reply: httpx2.Response) -> None:
        """Sees each reply before its body is read, and raises the error that it may hold."""
        self._retry_for_s = self._patience_s
        if not reply.is_success:
            reply.read()
            raise calls.error_of(reply)


class Job:
    """A job on the service. It holds only the id, so every method asks the service."""

    def __init__(self, client: Client, job_id: str) -> None:
        self.id = job_id
        self._client = client

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"

    def info(self) -> JobInfo:
        """The whole job, as `GET /v1/jobs/{id}` gives it."""
        return self._client.request("GET", calls.job_path(self.id))

    def status(self) -> Status:
        """The job's status, such as "queued"."""
        job = self.info()
        return job["status"]

    def cancel(self) -> Status:
        """Cancels the job and returns its status, which stays as it is if the job had ended."""
        job = self._client.request("POST", f"{calls.job_path(self.id)}/cancel")
        return job["status"]

    def move(self, lane: Lane | None = None, *, priority: int | None = None) -> JobInfo:
        """Gives a job that has not ended another lane or priority."""
        target = calls.without_none(lane=lane, priority=priority)
        return self._client.request("PATCH", calls.job_path(self.id), json=target)

    def result(self, timeout: float | None = None) -> Json:
        """Waits for the job's reply, for at most `timeout` seconds.

        Raises `JobError` if the job ended without one, and `ResultTimeout` if it has not ended.
        """
        poll = calls.LongPoll(self.id, timeout)
        while (reply := poll.result_in(self._client._send(poll))) is None:
            poll.reset_backoff()
        return reply

    def stream(self, index: int = 0) -> Iterator[str]:
        """One choice's text, from its start. Raises `JobError` if the job does not complete."""
        for delta in self.deltas():
            if delta["index"] == index and delta["text"]:
                yield delta["text"]

    def deltas(self) -> Iterator[Json]:
        """The job's output from its start, with every choice, thoughts and tool calls."""
        client, call = self._client, calls.Call("GET", f"{calls.job_path(self.id)}/events")
        while True:
            try:
                with client._http.sse(**call.options(), max_event_size=None) as events:
                    for event in events:
                        data = calls.data_of(event)
                        call.headers = {"Last-Event-ID": event.id} if event.id else {}
                        call.reset_backoff()
                        if event.event == "done":
                            calls.result_of(data)
                            return
                        if event.event == "delta":
                            yield data
                raise FairlaneError("unreachable", "The stream ended before the job did.")
            except (FairlaneError, httpx2.RequestError) as error:
                sleep(call.pause_after(error, client._retry_for_s))
