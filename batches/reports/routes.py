"""The routes that make reports from tables."""

import re
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.responses import FileResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ...api.http.auth import Auth
from ...api.http.incoming import Bodies, IdempotencyKey
from ...api.http.outgoing import json_response, until_disconnect
from ...api.jobs.idempotency import Idempotency
from ...api.openapi import takes
from ...protocols.adapter import PageLimit
from ...schemas.bodies.replies import Json
from ...schemas.bodies.reports import (
    AnsweredRows,
    Report,
    ReportEstimate,
    ReportList,
    ReportRequest,
    ReportSettings,
    TablePreview,
    Trial,
    TrialRequest,
)
from ...schemas.errors import Refusal
from ...schemas.policy import Caller
from ...schemas.times import Timestamp
from ..listing import BatchFilter
from . import tasks
from .answers import LocalReport
from .registry import ReportRegistry
from .workspaces import READING

_Result = TypeVar("_Result")
_Body = TypeVar("_Body", bound=ReportSettings)
_Format = Literal["csv", "tsv", "xlsx", "parquet", "jsonl"]


class _SheetRefusal(Refusal):
    """A workbook's sheet cannot be read. It names the others, one of which may be the table."""

    def __init__(self, cause: Refusal, sheets: list[str]) -> None:
        super().__init__(cause.status, cause.code, cause.message, param=cause.param)
        self._sheets = sheets

    def body(self) -> Json:
        return {"error": super().body()["error"] | {"sheets": self._sheets}}


class _Download(FileResponse):
    """Sends a file from a workspace, and then closes that workspace, however the reply ends."""

    def __init__(self, path: Path, filename: str, workspace: AsyncExitStack) -> None:
        headers = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
        super().__init__(path, 200, headers, "application/octet-stream", filename=filename)
        self._workspace = workspace

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._workspace:
            await super().__call__(scope, receive, send)


def add_report_routes(app: FastAPI, auth: Auth, bodies: Bodies, reports: ReportRegistry) -> None:
    tags: list[Any] = ["Reports"]
    trials, answers = reports.trials, reports.answers

    async def read(request: Request, kind: type[_Body]) -> tuple[Caller, _Body]:
        caller = auth.caller(request)
        return caller, await bodies.parse(caller.tenant, await bodies.read(request), kind)

    @app.get("/v1/files/{file_id}/table", tags=tags)
    async def preview_table(
        request: Request,
        file_id: str,
        sheet: str | None = None,
        header_line: Annotated[int | None, Query(ge=1, lt=2**31)] = None,
    ) -> TablePreview:
        """A table's sheets, columns and first rows. Upload it to `/v1/files`, as a `table`."""
        preview = _preview(reports, auth.caller(request), file_id, sheet, header_line)
        return await _while_connected(request, preview)

    @app.post("/v1/reports/trial", openapi_extra=takes(TrialRequest, False), tags=tags)
    async def try_report(request: Request) -> Trial:
        """Answer the first rows now, in the tenant's most urgent lane. Leaving cancels them."""
        return await _while_connected(request, trials.run(*await read(request, TrialRequest)))

    @app.post("/v1/reports/estimate", openapi_extra=takes(ReportSettings, False), tags=tags)
    async def estimate_report(request: Request) -> ReportEstimate:
        """Check every row, and estimate the tokens and the time. Nothing is queued."""
        estimate = trials.estimate(*await read(request, ReportSettings))
        return await _while_connected(request, estimate)

    @app.post(
        "/v1/reports", response_model=Report, openapi_extra=takes(ReportRequest, False), tags=tags
    )
    async def start_report(request: Request, key: IdempotencyKey = None) -> Response:
        """Run a prompt on every row of a table, as a batch."""
        caller, body = await read(request, ReportRequest)
        once = Idempotency.of(key, body.model_dump(exclude_unset=True)) if key else None
        return json_response(reports.brief(await reports.start(caller, body, once)))

    @app.get("/v1/reports", response_model=ReportList, tags=tags)
    async def list_reports(
        request: Request,
        wanted: Annotated[BatchFilter, Depends(_filter)],
        after: str | None = None,
        limit: PageLimit = 20,
    ) -> Response:
        """The caller's reports, newest first. For the next page, pass `last_id` as `after`."""
        return json_response(await reports.page(auth.caller(request), after, limit, wanted))

    @app.get("/v1/reports/{report_id}", response_model=Report, tags=tags)
    async def get_report(request: Request, report_id: str) -> Response:
        """The report, with its settings, and a summary of its rows once it has ended."""
        found = await reports.find(auth.namespace(request), report_id)
        return json_response(await reports.describe(found))

    @app.get("/v1/reports/{report_id}/rows", tags=tags)
    async def get_report_rows(
        request: Request, report_id: str, limit: PageLimit = 20
    ) -> AnsweredRows:
        """The first rows with their answers so far, as text for a page."""
        found = await reports.find(auth.namespace(request), report_id)
        return await _while_connected(request, answers.first_rows(found, limit))

    @app.get("/v1/reports/{report_id}/content", response_class=FileResponse, tags=tags)
    async def download_report(
        request: Request, report_id: str, format: _Format = "csv"
    ) -> Response:
        """The table with its answers, as `fairlane run` writes it.

        Unless the report has completed, the file's name ends in `-partial`, and its `error` column
        says which rows have not run.
        """
        found = await reports.find(auth.namespace(request), report_id)
        async with AsyncExitStack() as stack:
            tenant = found.batch.spec.tenant
            workspace = await stack.enter_async_context(reports.workspaces.open(tenant))
            path = workspace.folder / f"output.{format}"
            report = await _while_connected(request, answers.write(found, workspace, path))
            return _Download(path, f"{_stem(report)}.{format}", stack.pop_all())

    @app.post("/v1/reports/{report_id}/cancel", response_model=Report, tags=tags)
    async def cancel_report(request: Request, report_id: str) -> Response:
        """Rows that have finished are kept. Safe to repeat."""
        found = await reports.find(auth.namespace(request), report_id)
        return json_response(reports.brief(await reports.batches.cancel(found)))

    @app.post("/v1/reports/{report_id}/retry", response_model=Report, tags=tags)
    async def retry_report(
        request: Request, report_id: str, key: IdempotencyKey = None
    ) -> Response:
        """A new report, which keeps this one's answers and runs the rows that have none."""
        caller = auth.caller(request)
        found = await reports.find(caller.namespace, report_id)
        return json_response(reports.brief(await reports.retry(caller, found, key)))

    @app.delete("/v1/reports/{report_id}", tags=tags)
    async def delete_report(request: Request, report_id: str) -> Json:
        """Delete the prompt, the answers and the copy of the table of a report that has ended."""
        await reports.delete(await reports.find(auth.namespace(request), report_id))
        return {"id": report_id, "object": "report", "deleted": True}


async def _filter(
    filename: Annotated[
        str | None, Query(max_length=255, description="Part of it, in any case.")
    ] = None,
    created_after: Timestamp | None = None,
    created_before: Timestamp | None = None,
) -> BatchFilter:
    return BatchFilter(filename, created_after, created_before, is_report=True)


async def _preview(
    reports: ReportRegistry, caller: Caller, id: str, sheet: str | None, header_line: int | None
) -> TablePreview:
    async with reports.workspaces.open(caller.tenant) as workspace:
        table = await reports.stored.fetch_table(caller.namespace, id, workspace.folder)
        sheets = await workspace.call(READING, tasks.list_sheets, table.path)
        try:
            return await workspace.call(
                READING, tasks.preview, table.path, table.filename, sheets, sheet, header_line
            )
        except Refusal as refusal:
            raise (
                _SheetRefusal(refusal, sheets) if sheets and refusal.status < 500 else refusal
            ) from None


async def _while_connected(request: Request, work: Coroutine[Any, Any, _Result]) -> _Result:
    """The result of `work`, which is cancelled if the client leaves."""
    results: list[_Result] = []

    async def run() -> None:
        results.append(await work)

    await until_disconnect(request.receive, run())
    if not results:
        raise ClientDisconnect
    return results[0]


def _stem(report: LocalReport) -> str:
    """The name of a report's download, without anything that could make it a path."""
    stem = re.sub(r"[\\/\x00-\x1f\x7f]", "_", report.table.filename)
    ending = "answers" if report.is_complete else "answers-partial"
    return f"{PurePosixPath(stem).stem[:100]}-{ending}"
