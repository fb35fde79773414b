"""Sends a round's requests as batches, and gathers their results."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..schemas.errors import FatalError, ServiceError
from ..tables.results import Json
from .models import ServedModels
from .progress import PendingBatch
from .rounds import Round
from .schedule import Schedule
from .service import ENDINGS, Service, delete_files, downloaded, result_files, unless_lost, upload

# A short batch is seen to end at once, and a long one is not asked after all night.
_QUICKEST_POLL_S, _SLOWEST_POLL_S = 0.1, 3.0
# The tenant has as many batches, or as many bytes of files, as it may.
_NO_ROOM = ("throttled", "storage_full")
# Nobody is awake to start a nightly run again, so it sits out an outage of this length.
_SCHEDULED_PATIENCE_S = 3600.0
_MODEL_CHANGED = "the service's model changed during the run, and a report must not mix two"


class Status(NamedTuple):
    """How far a round is. Times are Unix seconds."""

    # 0 for the table's rows. The rounds of a reduce follow.
    round: int
    done: int
    total: int
    # Set until that time has come.
    starts_at: float | None = None
    # Whether it will end in time, and when it should end, once the service can tell.
    on_track: bool | None = None
    ends_at: float | None = None
    # Whether the service has had to refuse some of the batches for now.
    is_held_back: bool = False


Show = Callable[[Status], None]


@dataclass
class Driver:
    """Takes one round to its end. After any interruption, a new one carries on."""

    service: Service
    round: Round
    # Asks the service what it offers now.
    list_models: Callable[[], ServedModels]
    is_failure: Callable[[Json], bool]
    schedule: Schedule
    _rows_left: dict[str | None, int] = field(default_factory=dict)

    def run(self, show: Show, is_trial: bool = False) -> None:
        """Blocks until every request has a result.

        An earlier run's batch that holds other requests is cancelled, unless this is a trial.
        """
        batches = self._resume(is_trial)
        began, has_room, is_held_back = time.monotonic(), True, False
        while batches or has_room:
            if has_room:
                is_held_back, has_room = not self._send(batches), False
                self._rows_left = self.round.rows_left_by_batch()
            under_way: dict[PendingBatch, Json] = {}
            for pending in batches.copy():
                if (batch := self._poll(pending)) and batch["status"] not in ENDINGS:
                    under_way[pending] = batch
                    continue
                batches.remove(pending)
                _check_ending(batch, is_unmixed=self._gather(pending, batch))
                has_room, self._rows_left = True, self.round.rows_left_by_batch()
            show(self._status(under_way, is_held_back))
            if batches and not has_room:
                waited_s = time.monotonic() - began
                time.sleep(min(max(waited_s / 20, _QUICKEST_POLL_S), _SLOWEST_POLL_S))

    def cancel(self, batches: list[PendingBatch]) -> None:
        """Stops batches, and keeps what they have finished."""
        for pending in batches:
            self._call(pending, "POST", "/cancel")
        for pending in batches:
            while (batch := self._call(pending)) and batch["status"] not in ENDINGS:
                time.sleep(_QUICKEST_POLL_S)
            self._gather(pending, batch)

    def _resume(self, is_trial: bool) -> list[PendingBatch]:
        """The earlier run's batches that this one waits for."""
        resumed, unwanted = [], []
        for pending in self.round.progress.pending_batches():
            if pending.round != self.round.number:
                continue
            # A run that was cut off just as it made a batch finds it by asking again.
            if pending.file_id and not pending.batch_id:
                with suppress(ServiceError):
                    pending = self._create(pending)
            if pending.batch_id and self.round.resume(pending):
                (resumed if self._reschedule(pending) else unwanted).append(pending)
            elif not is_trial:
                unwanted.append(pending)
        self.cancel(unwanted)
        return resumed

    def _send(self, batches: list[PendingBatch]) -> bool:
        """Gives the service every request, so that it can go on alone. False if it lacks room."""
        progress, (start_at, finish_by) = self.round.progress, self.schedule.times(time.time())
        while pending := self.round.new_batch():
            try:
                if not self.round.is_still_assigned(self.list_models()):
                    raise FatalError(_MODEL_CHANGED)
                file_id = upload(self.service, self.round.lines(pending), progress.folder)
                pending = pending._replace(start_at=start_at, finish_by=finish_by, file_id=file_id)
                pending = self._create(progress.update(pending))
            except ServiceError as error:
                if 400 <= (error.status or 0) < 500:
                    self._gather(pending, None)
                if error.code in _NO_ROOM and batches:
                    return False
                raise
            if pending.model is None:
                self.cancel([pending])
                raise FatalError(_MODEL_CHANGED)
            batches.append(pending)
        return True

    def _create(self, pending: PendingBatch) -> PendingBatch:
        """Makes the batch, or finds it. If it is on another model, its results will not be kept."""
        times = {"start_at": pending.start_at, "finish_by": pending.finish_by}
        body = {"input_file_id": pending.file_id, "endpoint": pending.url}
        body |= {name: at for name, at in times.items() if at}
        made = self.service.request("POST", "/v1/batches", json=body, idempotency_key=pending.name)
        # An alias may have been pointed elsewhere since the models were listed.
        model = self.round.progress.model(pending.model)
        id = pending.model if model and model.root == made["model"] else None
        return self.round.progress.update(pending._replace(batch_id=made["id"], model=id))

    def _reschedule(self, pending: PendingBatch) -> bool:
        """Gives an earlier run's batch this one's deadline. False if it starts at another time."""
        start_at, finish_by = self.schedule.times(now := time.time())
        if start_at != (pending.start_at if (pending.start_at or 0) > now else None):
            return False
        if finish_by != pending.finish_by:
            try:
                self._call(pending, "PATCH", json={"finish_by": finish_by})
            except ServiceError as error:
                # A batch's window cannot grow to hold a later deadline.
                if error.status not in (400, 409):
                    raise
                return False
            self.round.progress.update(pending._replace(finish_by=finish_by))
        return True

    def _poll(self, pending: PendingBatch) -> Json | None:
        is_scheduled = self.schedule.start_at or self.schedule.finish_by
        gives_up_at = time.monotonic() + (_SCHEDULED_PATIENCE_S if is_scheduled else 0)
        while True:
            try:
                return self._call(pending)
            except ServiceError as error:
                if (error.status or 500) < 500 or time.monotonic() >= gives_up_at:
                    raise
            time.sleep(_QUICKEST_POLL_S)

    def _call(
        self, pending: PendingBatch, method: str = "GET", action: str = "", **body: Any
    ) -> Json | None:
        """Calls one of a batch's routes. None if the service has no such batch."""
        path = f"/v1/batches/{pending.batch_id}{action}"
        with unless_lost():
            return self.service.request(method, path, **body) if pending.batch_id else None

    def _gather(self, pending: PendingBatch, batch: Json | None) -> bool:
        """Stores an ended batch's results, unless its model was replaced: then it returns False."""
        progress = self.round.progress
        before = progress.model(pending.model)
        now = before and {each.root: each for each in self.list_models().values()}.get(before.root)
        is_unmixed = before is not None and (now is None or before.still_is(now))
        if before and now and before.is_same(now):
            # The workers may have been down when the batch was sent, and the weights unknown.
            progress.identify(now)
        files = result_files(self.service, pending.batch_id, batch)
        with downloaded(self.service, files if is_unmixed else (), progress.folder) as results:
            self.round.finish(pending, results, self.is_failure)
        delete_files(self.service, [*files, pending.file_id])
        return is_unmixed

    def _status(self, under_way: dict[PendingBatch, Json], is_held_back: bool) -> Status:
        done = self.round.total - sum(self._rows_left.values())
        for pending, batch in under_way.items():
            counts = batch["request_counts"]
            if ended := counts["completed"] + counts["failed"]:
                done += self._rows_left.get(pending.name, 0) * ended // counts["total"]
        verdicts = {batch["on_track"] for batch in under_way.values()}
        ends = [batch["expected_end_at"] for batch in under_way.values()]
        is_known = bool(under_way) and not is_held_back
        return Status(
            round=self.round.number,
            done=done,
            total=self.round.total,
            starts_at=self.schedule.times(time.time())[0] if under_way else None,
            on_track=False if False in verdicts else (is_known and verdicts == {True}) or None,
            ends_at=max(filter(None, ends)) if is_known and all(ends) else None,
            is_held_back=is_held_back,
        )


def _check_ending(batch: Json | None, is_unmixed: bool) -> None:
    """Stops the run unless the batch completed, or ran some rows before its time was up."""
    if not is_unmixed:
        raise FatalError(_MODEL_CHANGED)
    if batch is None:
        return
    if batch["status"] == "failed":
        raise FatalError(f"{batch['id']} failed: {batch['errors']['data'][0]['message']}")
    if batch["status"] == "cancelled":
        raise FatalError(f"{batch['id']} was cancelled on the service")
    if batch["status"] == "expired" and not batch["request_counts"]["completed"]:
        raise FatalError(f"{batch['id']} expired before any row had run; is a worker up?")
