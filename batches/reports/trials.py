"""What comes before a report: checking its settings, trying a few rows, and its estimate."""

import asyncio
import dataclasses
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ...api.http.incoming import Bodies
from ...api.jobs.catalog import Catalog
from ...api.jobs.intake import Intake
from ...api.jobs.lookup import Found
from ...api.jobs.preparer import PreparedJob, Preparer, Submission
from ...api.jobs.replies import Replies
from ...protocols.lazy_json import write
from ...protocols.registry import ADAPTERS
from ...schemas import wire
from ...schemas.bodies.reports import ReportEstimate, ReportSettings, Trial, TrialRequest
from ...schemas.errors import FatalError, Refusal, shutting_down
from ...schemas.jobs import MAX_LIFE_S, Status
from ...schemas.lanes import USUAL_PRIORITY, Lane
from ...schemas.policy import Caller
from ...table_runner.models import ServedModel
from ...table_runner.spec import RunSpec
from ...tables.results import Json, Summary
from ...text.model import Model
from . import tasks
from .stored import LocalTable, Recipe, ReportFiles
from .workspaces import READING, Workspace, Workspaces, refusal_of

CHAT = ADAPTERS[wire.Route.CHAT]

_ESTIMATE_SAMPLE = 200
# A trial's row may wait this long for a worker, and take this long in all.
_TRIAL_TTL_S, _TRIAL_TIMEOUT_S = 60.0, 600.0
_TRIAL_MARK = {"trial": "report"}
_NOT_TRIED = {"code": "not_run", "message": "The rows before this one were too long to try it too."}


class Draft(NamedTuple):
    """A report that could be started: its table and its requests, in a workspace."""

    recipe: Recipe
    table: LocalTable
    requests: Path
    prepared: tasks.Prepared


@dataclass(frozen=True)
class Trials:
    stored: ReportFiles
    workspaces: Workspaces
    catalog: Catalog
    bodies: Bodies
    preparer: Preparer
    intake: Intake
    replies: Replies

    def served(self, model: Model) -> ServedModel:
        fingerprint, thinks = self.catalog.fingerprint(model), self.catalog.thinks(model)
        return ServedModel(model.served_name, model.task, fingerprint, thinks)

    async def draft(
        self,
        caller: Caller,
        settings: ReportSettings,
        workspace: Workspace,
        sample_size: int,
        limit: int | None = None,
    ) -> Draft:
        """Makes the requests for a table's rows, or for the first `limit` of them."""
        (spec, model), requests = self._spec(caller, settings), workspace.folder / "requests.jsonl"
        table = await self.stored.fetch_table(caller.namespace, settings.file_id, workspace.folder)
        sampling = tasks.Sampling(sample_size, self.bodies.max_bytes)
        prepared = await workspace.call(
            READING, tasks.prepare, spec, table.path, requests, sampling, limit
        )
        kept = ReportSettings.model_fields.keys() - {"file_id"}
        given = settings.model_dump(include=kept, exclude_none=True, by_alias=True)
        return Draft(Recipe(spec, model, given, table.size), table, requests, prepared)

    async def render(self, caller: Caller, row: tasks.SampledRequest) -> PreparedJob | Refusal:
        """A row's job, or why that row would fail. Raises a fault that would fail every row."""
        if (body := row.body) is None:
            return Refusal(
                413, "body_too_large", "The body is above the limit on a request's size."
            )
        try:
            request = await self.bodies.parse(caller.tenant, body, CHAT.request_type)
            # This is lowered to the tenant's `max_lane`.
            priority = USUAL_PRIORITY[Lane.INTERACTIVE]
            return await self.preparer.prepare(
                Submission(caller, CHAT, request, len(body), priority)
            )
        except Refusal as refusal:
            if refusal.status == 413 or (refusal.param or "").startswith("messages"):
                return refusal
            if (refusal.param or "").startswith("response_format"):
                refusal.message = refusal.message.replace("`response_format`", "The schema")
                refusal.param = "schema"
            raise

    async def estimate(self, caller: Caller, settings: ReportSettings) -> ReportEstimate:
        async with self.workspaces.open(caller.tenant) as workspace:
            prepared = (await self.draft(caller, settings, workspace, _ESTIMATE_SAMPLE)).prepared
            refused, rows = Summary(), []
            for request in prepared.sample:
                job = await self.render(caller, request)
                if isinstance(job, Refusal):
                    refused.fail(request.line, _problem(job))
                else:
                    rows.append(self.replies.describer.estimate(job))
                await asyncio.sleep(0)
        scale = prepared.requests / max(1, len(prepared.sample))
        prompt_tokens = scale * sum(each.prompt_tokens for each in rows)
        output_tokens = scale * sum(each.max_output_tokens for each in rows)
        min_s = max_s = None
        if rows and rows[-1].prompt_token_s and rows[-1].output_token_s:
            min_s = prompt_tokens * rows[-1].prompt_token_s
            max_s = min_s + output_tokens * rows[-1].output_token_s
        return ReportEstimate(
            rows=prepared.rows,
            skipped=prepared.skipped,
            requests=prepared.requests,
            sampled=len(prepared.sample),
            problems=tasks.problems_of(refused),
            prompt_tokens=round(prompt_tokens),
            max_output_tokens=round(output_tokens),
            min_s=min_s,
            max_s=max_s,
            tokens_left=self.intake.budgets.check(caller.tenant),
        )

    async def run(self, caller: Caller, settings: TrialRequest) -> Trial:
        """Runs the first rows as jobs whose client waits. If this is cancelled, so are they."""
        self.intake.precheck(caller)
        async with self.workspaces.open(caller.tenant) as workspace:
            draft = await self.draft(caller, settings, workspace, settings.rows, settings.rows)
            sample, results = draft.prepared.sample, workspace.folder / "results.jsonl"
            outcomes = await self._run_all(
                caller, [await self.render(caller, each) for each in sample]
            )
            lines = [
                write({"custom_id": request.custom_id} | await self._result(outcome), after=b"\n")
                for request, outcome in zip(sample, outcomes, strict=True)
            ]
            data = b"".join(chunk for line in lines for chunk in line.chunks())
            await asyncio.to_thread(results.write_bytes, data)
            given = (draft.recipe.spec, draft.table.path, tasks.Results(results, _NOT_TRIED))
            shown = await workspace.call(READING, tasks.first_rows, *given, settings.rows)
        jobs = [each.job for each in outcomes if isinstance(each, Found)]
        lengths = [job.output_tokens for job in jobs if job.status is Status.COMPLETED]
        lane = jobs[0].spec.lane if jobs else None
        return Trial(**dict(shown), lane=lane, answer_tokens=fmean(lengths) if lengths else None)

    def _spec(self, caller: Caller, settings: ReportSettings) -> tuple[RunSpec, ServedModel]:
        name = settings.model or self.catalog.default(caller.settings, CHAT)
        model = self.served(self.catalog.resolve(name, caller.settings, CHAT))
        try:
            spec = RunSpec(
                prompt=settings.prompt,
                # So that an example in JSON needs no doubled braces.
                prompt_is_file=True,
                system=settings.system,
                schema=settings.answer_schema,
                max_tokens=settings.max_tokens,
                temperature=settings.temperature,
                model=name,
                sheet=settings.sheet,
                header_line=settings.header_line,
            )
        except FatalError as error:
            raise refusal_of(error) from None
        return spec.for_model(model.thinks), model

    async def _run_all(
        self, caller: Caller, jobs: list[PreparedJob | Refusal]
    ) -> list[Found | Refusal]:
        outcomes: list[Found | Refusal] = []
        at_once = caller.settings.max_queued or len(jobs)
        with ExitStack() as stack:
            for job in jobs:
                if isinstance(job, Refusal):
                    outcomes.append(job)
                    continue
                if len(outcomes) >= at_once:
                    await self._wait(outcomes[-at_once])
                times = {"ttl_s": _TRIAL_TTL_S, "timeout_s": _TRIAL_TIMEOUT_S}
                marked = dataclasses.replace(job, metadata=_TRIAL_MARK, **times)
                outcomes.append(found := await self.intake.accept(marked, None))
                stack.callback(self._cancel_unless_ended, found)
            for outcome in outcomes:
                await self._wait(outcome)
        return outcomes

    async def _wait(self, outcome: Found | Refusal) -> None:
        if isinstance(outcome, Found):
            await self.replies.watchers.ended(outcome.model.name, outcome.job, MAX_LIFE_S)
            if not outcome.job.ended:
                raise shutting_down()

    def _cancel_unless_ended(self, found: Found) -> None:
        if not found.job.ended:
            self.replies.sweeper.abandon(found.model.name, found.job.spec, "Its trial was stopped.")

    async def _result(self, outcome: Found | Refusal) -> Json:
        """The `response` and `error` of a row, as a batch would give them."""
        if isinstance(outcome, Refusal):
            return {"response": None, "error": _problem(outcome)}
        if outcome.job.status is not Status.COMPLETED:
            return {"response": None, "error": outcome.job.error}
        results = self.replies.results
        body = await results.reply(await results.source(outcome))
        return {"response": {"status_code": 200, "body": body}, "error": None}


def _problem(refusal: Refusal) -> Json:
    return {"code": refusal.code, "message": refusal.message}
