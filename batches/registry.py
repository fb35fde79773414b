"""Creates, finds, describes and changes the batches of every model. The feeder does the rest."""

import asyncio
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from ..api.jobs.catalog import Catalog
from ..api.jobs.idempotency import Idempotency
from ..api.partitions.directory import Directory, Misplaced
from ..api.partitions.queries import CountBatches, Get
from ..api.store_errors import in_store
from ..api.usage.budgets import Budgets
from ..broker.events import Events
from ..core.folds.batch_fold import row_cancellations
from ..core.partitions.layout import Address
from ..protocols.output import token_usage
from ..schemas import wire
from ..schemas.batches import BatchState, Phase
from ..schemas.bodies.replies import Json
from ..schemas.errors import BrokerUnavailable, Refusal, invalid
from ..schemas.policy import Caller
from ..store.batch_archive import BatchArchive, FoundBatch
from ..store.views import Views
from .creation import check_deadline
from .deadlines import DeadlineKeeper
from .files import published_file_id
from .listing import BatchFilter, recent_page, with_archived

# A new deadline is void if another request's lands first. It is then written again.
_CHANGE_TRIES = 3


@dataclass(frozen=True)
class Batches:
    views: Mapping[str, Views]
    directory: Directory
    events: Events
    catalog: Catalog
    budgets: Budgets
    archive: BatchArchive
    deadlines: Mapping[str, DeadlineKeeper]
    # Cancels a model's batch whose client was told that it was not created.
    abandon: Callable[[str, Address], None]

    async def create(
        self, caller: Caller, model: str, spec: wire.BatchCreated, once: Idempotency | None
    ) -> FoundBatch:
        self.events.status.require_connection()
        self.views[model].require_disk()
        self.budgets.check(caller.tenant)
        most = caller.settings.max_batches
        answers = await self.directory.ask_all(CountBatches(model, tenant=caller.tenant))
        if sum(each.batch_count for each in answers) >= most:
            message = f"This tenant may have {most} batches under way."
            raise Refusal(429, "throttled", message, reason="max_batches", retry_after_s=30)
        spec = replace(
            spec,
            request_digest=once and once.digest,
            key=caller.key_id,
            generation=caller.generation,
            model_names=self.catalog.names_of(spec.lora or model, caller.settings),
            notify=caller.settings.webhook is not None,
        )
        spec = replace(spec, expected_end_at=self._forecast(model, spec))
        while True:
            place = await self._place(caller, once)
            if isinstance(place, FoundBatch):
                return place
            with suppress(Misplaced):
                found = await self._write(model, spec, place)
                if once:
                    once.require_same(found.batch.spec.request_digest)
                return found

    async def repeated(self, caller: Caller, once: Idempotency | None) -> FoundBatch | None:
        place = await self._place(caller, once)
        return place if isinstance(place, FoundBatch) else None

    async def find(self, namespace: str | None, batch_id: str) -> FoundBatch:
        """None finds any tenant's, but only until the job view forgets it."""
        # Another replica may have accepted it a moment ago.
        located = await self.directory.find(batch_id) or await self.directory.find(batch_id, True)
        for batch in located.answer.batches if located else ():
            if located and namespace in (None, batch.spec.namespace) and not batch.spec.part_of:
                return FoundBatch(located.model, batch)
        if namespace is not None:
            now = self.events.status.now()
            if found := await in_store(lambda: self.archive.get(namespace, batch_id, now)):
                return found
        raise Refusal(404, "batch_not_found", "There is no such batch.")

    async def page(
        self, caller: Caller, after: str | None, limit: int, wanted: BatchFilter
    ) -> list[FoundBatch]:
        """The caller's batches, newest first."""
        namespace, cursor = caller.namespace, await self._cursor(caller.namespace, after)
        found = await recent_page(self.directory, caller.tenant, cursor, limit, wanted)
        # Earlier tenants of the name are left out. Their batches are all older.
        recent = [each for each in found if each.batch.spec.namespace == namespace]
        query = (namespace, cursor, limit, wanted, self.events.status.now())
        try:
            return await asyncio.to_thread(with_archived, recent, self.archive, *query)
        except OSError:
            # Running batches must stay in sight, and no older one's results can be read anyway.
            return recent

    async def page_of_all(
        self, tenant: str | None, after: str | None, limit: int
    ) -> list[FoundBatch]:
        """Any tenant's batches that the job views have, newest first."""
        cursor = await self._cursor(None, after)
        return await recent_page(self.directory, tenant, cursor, limit, BatchFilter())

    async def pieces(self, found: FoundBatch) -> list[BatchState]:
        """The batch and its parts, which together have each outcome so far once."""
        model, whole = found
        pieces = [
            replace(whole, segments=list(whole.segments), uncollected=dict(whole.uncollected))
        ]
        for part in whole.unfinished_parts:
            answer = await self.directory.ask(Get(model, (part.partition,), id=part.id))
            for batch in answer.batches:
                # The feeder moves on meanwhile, so these are copies.
                copies = {"segments": list(batch.segments), "uncollected": dict(batch.uncollected)}
                pieces.append(replace(batch, **copies))
        return pieces

    async def cancel(self, found: FoundBatch) -> FoundBatch:
        model, batch = found
        if not batch.is_open:
            return found
        self.events.status.require_connection()
        events = [wire.BatchCancelled(batch.id), *row_cancellations(batch)]
        end = await self.events.publish(model, partition := batch.spec.partition, events)
        answer = await self.directory.ask(Get(model, (partition,), id=batch.id, end=end))
        return FoundBatch(model, next(iter(answer.batches), batch))

    async def reschedule(self, found: FoundBatch, finish_by: float | None) -> FoundBatch:
        """Gives a batch another deadline, or none."""
        model, batch = found
        partition = batch.spec.partition
        if batch.is_open and finish_by is not None:
            check_deadline(finish_by, batch.spec.start_at, batch.expires_at)
        for _ in range(_CHANGE_TRIES):
            if not batch.is_open:
                message = "The batch has ended or is ending, so its deadline cannot change."
                raise Refusal(409, "batch_ended", message)
            self.events.status.require_connection()
            changed = replace(batch, spec=replace(batch.spec, finish_by=finish_by))
            expected = self.deadlines[model].forecast(changed)
            event = wire.BatchRescheduled(
                batch.id, batch.times_rescheduled + 1, finish_by, expected
            )
            end = await self.events.publish(model, partition, [event])
            answer = await self.directory.ask(Get(model, (partition,), id=batch.id, end=end))
            batch = next(iter(answer.batches), batch)
            if batch.spec.finish_by == finish_by:
                return FoundBatch(model, batch)
        message = "Other requests are changing this batch."
        raise Refusal(409, "batch_being_changed", message, retry_after_s=1)

    def describe(self, found: FoundBatch) -> Json:
        (model, batch), now = found, self.events.status.now()
        spec, expected = batch.spec, batch.expected_end_at(now)
        times = {f"{phase}_at": batch.times.get(phase) for phase in list(Phase)[1:]}
        errors = list(map(msgspec.structs.asdict, batch.errors))
        return {
            "id": batch.id,
            "object": "batch",
            "status": batch.phase,
            "endpoint": spec.url,
            "model": spec.lora or model,
            "input_file_id": spec.input_file_id,
            "input_filename": spec.filename,
            "output_file_id": published_file_id(batch, "output"),
            "error_file_id": published_file_id(batch, "errors"),
            "errors": {"object": "list", "data": errors} if errors else None,
            "completion_window": spec.window,
            "created_at": int(batch.created_at),
            "expires_at": int(batch.expires_at),
            **{name: at and int(at) for name, at in times.items()},
            "request_counts": {
                "total": batch.total,
                "completed": batch.completed,
                "failed": batch.failed,
            },
            "unfinished_counts": {"cancelled": batch.cancelled, "expired": batch.expired},
            "usage": token_usage(
                batch.input_tokens, batch.output_tokens, batch.cached_tokens, batch.reasoning_tokens
            ),
            "start_at": spec.start_at,
            "finish_by": spec.finish_by,
            "on_track": batch.is_on_track(now),
            "expected_end_at": expected and round(expected, 1),
            "eta_s": expected and round(expected - now, 1),
            "metadata": spec.metadata,
            "retry_of": spec.retry_of,
            "is_report": spec.is_report,
        }

    def _forecast(self, model: str, spec: wire.BatchCreated) -> float | None:
        """The first forecast of a new batch, so that the reply can have one."""
        batch = BatchState(spec, self.events.status.now())
        return self.deadlines[model].forecast(batch) if batch.is_timed else None

    async def _cursor(self, namespace: str | None, after: str | None) -> BatchState | None:
        try:
            return (await self.find(namespace, after)).batch if after else None
        except Refusal as refusal:
            if refusal.status != 404:
                raise
            raise invalid("after", "`after` is not the id of a batch.") from None

    async def _place(self, caller: Caller, once: Idempotency | None) -> FoundBatch | Address:
        """Where a new batch goes, or the one that its Idempotency-Key has made."""
        if once is None:
            layout = self.directory.control.layout
            return layout.new_address("batch", random.randrange(layout.count))
        place = await self.directory.find_keyed(once.id_for("batch", caller.namespace, once.key))
        if isinstance(place, Address):
            return place
        once.require_same(place.answer.batches[0].spec.request_digest)
        return FoundBatch(place.model, place.answer.batches[0])

    async def _write(self, model: str, spec: wire.BatchCreated, address: Address) -> FoundBatch:
        spec = replace(spec, **address._asdict(), sent_at=self.events.status.clocks.latest())
        try:
            answer = await self.directory.create(model, spec)
        except (BrokerUnavailable, asyncio.CancelledError):
            if spec.request_digest is None:
                self.abandon(model, address)
            raise
        if not answer.batches:
            raise BrokerUnavailable("the batch reached it too late")
        return FoundBatch(model, answer.batches[0])
