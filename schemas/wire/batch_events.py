"""The events of a batch. core/folds/batch_fold.py says when each is valid, and what it does."""

from .base import BaseEvent, Route, Wire, namespace_of


class LineError(Wire, frozen=True):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Segment(Wire, frozen=True):
    """Two files of result lines."""

    output: str | None = None
    errors: str | None = None


class BatchPart(Wire, frozen=True):
    """Some of a batch's rows, which run as a batch of their own in another partition."""

    id: str
    partition: int
    rows_file: str
    total: int


class PartOf(Wire, frozen=True):
    """The batch to which a part reports."""

    id: str
    partition: int
    created_at: float
    part: BatchPart


class BatchSize(Wire, frozen=True):
    """A batch's likely size, from its file's first lines. The tokens are those of a mean row."""

    rows: int
    prompt_tokens: int
    # None unless each row states a limit.
    max_tokens: int | None
    # By `min_tokens` or `ignore_eos`.
    min_tokens: int = 0


class BatchCreated(BaseEvent, frozen=True, tag="batch_created"):
    tenant: str
    url: Route
    input_file_id: str
    # As the client wrote it, and in seconds.
    window: str
    window_s: float
    output_life_s: int
    sent_at: float
    metadata: dict[str, str] | None = None
    request_digest: str | None = None
    notify: bool = False
    retry_of: str | None = None
    # Only the rows that this file of results names are run.
    only_file_id: str | None = None
    key: str | None = None
    # What its tenant could call its model then. An alias may since have moved to another.
    model_names: tuple[str, ...] = ()
    # The adapter that its rows run with.
    lora: str | None = None
    # As in `accepted`.
    partition: int = 0
    partitions: int = 1
    generation: int = 0
    part_of: PartOf | None = None
    # Of its input file. Earlier releases did not note it.
    filename: str | None = None
    # It was made from a table, by /v1/reports.
    is_report: bool = False
    start_at: float | None = None
    # A goal, and no expiry. `batch_rescheduled` replaces this and the first forecast, below.
    finish_by: float | None = None
    expected_end_at: float | None = None
    size: BatchSize | None = None

    @property
    def namespace(self) -> str:
        return namespace_of(self.tenant, self.generation)


class BatchValidated(BaseEvent, frozen=True, tag="batch_validated"):
    rows_file: str
    total: int
    # These have all the rows, in place of `rows_file`. They were placed among `partitions`.
    parts: tuple[BatchPart, ...] = ()
    partitions: int = 1


class PartReported(BaseEvent, frozen=True, tag="part_reported"):
    """A part's totals so far."""

    part: str
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    # All its results. Only its last report has them.
    segment: Segment | None = None
    # These are among `failed`.
    cancelled: int = 0
    expired: int = 0


class BatchRescheduled(BaseEvent, frozen=True, tag="batch_rescheduled"):
    """These take the place of the same fields of `batch_created`."""

    # From 1 for each batch, so that a late or repeated change cannot undo a later one.
    number: int
    finish_by: float | None = None
    expected_end_at: float | None = None


class BatchForecast(BaseEvent, frozen=True, tag="batch_forecast"):
    """When a batch's feeder expects it to end. None if it cannot tell."""

    # The id of the batch, or of one of its parts.
    source: str
    # Of the last `batch_rescheduled` that the feeder had read, or 0.
    number: int
    expected_end_at: float | None = None


class RowRefused(BaseEvent, frozen=True, tag="row_refused"):
    position: int
    custom_id: str
    status: int
    code: str
    message: str
    param: str | None = None


class BatchCollected(BaseEvent, frozen=True, tag="batch_collected"):
    number: int
    positions: tuple[int, ...]
    segment: Segment
    # Of these rows. It is known only once their replies have been read.
    reasoning_tokens: int = 0


class BatchCancelled(BaseEvent, frozen=True, tag="batch_cancelled"):
    pass


class BatchExpired(BaseEvent, frozen=True, tag="batch_expired"):
    pass


class BatchFinished(BaseEvent, frozen=True, tag="batch_finished"):
    """Its output and error files are in place."""


class BatchFailed(BaseEvent, frozen=True, tag="batch_failed"):
    errors: tuple[LineError, ...]


BatchEvent = (
    BatchCreated
    | BatchValidated
    | PartReported
    | BatchRescheduled
    | BatchForecast
    | RowRefused
    | BatchCollected
    | BatchCancelled
    | BatchExpired
    | BatchFinished
    | BatchFailed
)
