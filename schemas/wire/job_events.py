"""The events of a job. core/folds/fold.py says when each is valid, and what it does."""

from typing import Literal

import msgspec

from ..flows import Flow
from ..inference.usage import ServerUsage
from ..lanes import LANE_ORDER, Lane
from .base import BaseEvent, Fingerprint, Route, Wire, namespace_of

FinishReason = Literal["stop", "length"]

# Any key of a job's tenant; only the key that sent it; or that key, and only until the job ends.
Readers = Literal["tenant", "key", "key_until_end"]


class Row(Wire, frozen=True):
    """Where a job stands in its batch."""

    batch: str
    # In the order of feeding.
    position: int
    custom_id: str
    # It waits as if it had been accepted at this time, so that batches alternate.
    queued_at: float = msgspec.field(name="turn")
    # How often it has been rendered again, for another tokenizer.
    round: int = 0
    # If `batch` is a part: the batch that its client knows.
    whole: str | None = None


class PoolingShape(Wire, frozen=True):
    """What every process needs to know of a job that embeds or scores."""

    longest_input: int
    # Its results go to the file store.
    in_file: bool = False


class ReplyTo(Wire, frozen=True):
    """Where the result goes of a job that came from its tenant's own topic."""

    topic: str
    key: bytes | None = None
    headers: tuple[tuple[str, bytes], ...] = ()


class Accepted(BaseEvent, frozen=True, tag="accepted"):
    url: Route
    tenant: str
    lane: Lane
    priority: int
    ttl_s: float
    timeout_s: float
    # How long the job is remembered after it ends. It is part of the event so that all readers
    # agree on when the id is free again.
    keep_s: float
    # The broker's time as the writer knew it. An event that lands much later is void.
    sent_at: float
    ticket_offset: int
    fingerprint: Fingerprint
    prompt_lengths: tuple[int, ...]
    max_tokens: int
    n: int = 1
    # A hash of the prompt's start, or of its conversation's. It picks the preferred worker.
    affinity: int = 0
    stream: bool = False
    # The API replica on which a client waits. The job is cancelled if that replica dies.
    waiter: str | None = None
    # Set when the interactive quota moved the job one lane down.
    demoted: bool = False
    request_digest: str | None = None
    metadata: dict[str, str] | None = None
    retry_of: str | None = None
    # The reply cannot be made from the events alone.
    needs_ticket: bool = msgspec.field(default=False, name="shaped")
    row: Row | None = None
    # The kind of webhook that its ending calls for.
    notify: Literal["job", "response"] | None = None
    # The ticket has `chat`, which only an upstream can run.
    as_messages: bool = msgspec.field(default=False, name="has_images")
    traceparent: str | None = None
    # The client chose `max_tokens`. Otherwise that is only what the longest context had left.
    stated_max_tokens: bool = False
    # The ticket is in the file store, or log probabilities may go there.
    ticket_in_file: bool = False
    scored: bool = False
    # `ttl_s` is the lane's, and not the client's choice.
    has_lanes_ttl: bool = False
    # Where its webhook goes, in place of the tenant's own URL.
    webhook_url: str | None = None
    # The fold sets this when the job leaves the lane whose topic holds its ticket.
    first_lane: Lane | None = None
    pool: PoolingShape | None = None
    reply_to: ReplyTo | None = None
    # The ticket has `images`, which only the built-in engine can run.
    needs_vision: bool = False
    # What usage calls the API key that sent it.
    key: str | None = None
    # `affinity` is the same for every turn of its conversation.
    is_turn: bool = False
    # The partition that holds its ticket and its events, and how many there were at the time.
    partition: int = 0
    partitions: int = 1
    # How many earlier tenants have had its tenant's name.
    generation: int = 0
    # Who may read it. Earlier releases did not say.
    stated_readers: Readers | None = None
    # It does not start before this time, and its TTL and timeout count from then.
    start_at: float | None = None

    @property
    def readers(self) -> Readers:
        return self.stated_readers or ("key" if self.waiter else "tenant")

    @property
    def namespace(self) -> str:
        return namespace_of(self.tenant, self.generation)

    @property
    def lora(self) -> str | None:
        """The name of the adapter that it runs with."""
        return self.fingerprint.loras[0].name if self.fingerprint.loras else None

    @property
    def has_own_place(self) -> bool:
        """Whether it waits under a limit other than the queue's `capacity`, and is never shed."""
        return self.row is not None or self.start_at is not None

    @property
    def ticket_lane(self) -> Lane:
        return self.first_lane or self.lane

    @property
    def number(self) -> int:
        """A number that is unique in the job's partition, and far shorter than its id."""
        return self.ticket_offset * 4 + LANE_ORDER[self.ticket_lane]

    @property
    def flow(self) -> Flow:
        return Flow(self.lane, self.tenant)

    @property
    def choices(self) -> int:
        return len(self.prompt_lengths) * self.n

    @property
    def prompt_tokens(self) -> int:
        return sum(self.prompt_lengths)

    @property
    def prefill_tokens(self) -> int:
        """The prompt tokens to compute without the prefix cache, where each choice does its own."""
        return self.prompt_tokens * self.n


class Eligible(BaseEvent, frozen=True, tag="eligible"):
    """The job's `start_at` has come."""


class _Attempt(BaseEvent, frozen=True):
    attempt: int
    worker: str


class Started(_Attempt, frozen=True, tag="started"):
    pass


class Scores(Wire, frozen=True):
    """Log probabilities (see scores.py) or vectors (see pooling.py), here or in the file store."""

    data: bytes = b""
    file: str | None = None
    # For vectors, which share a file with other jobs': where they start and end in it.
    span: tuple[int, int] | None = None


class Output(_Attempt, frozen=True, tag="output"):
    choice: int
    position: int
    token_ids: list[int]
    # Text that is safe to show. It can trail the tokens, for a stop string or a split character.
    text: str
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    scores: Scores | None = None
    # For each token of the prompt but the first. They come with the output at position 0.
    prompt_scores: Scores | None = None
    # How much more of the prompt is known to have come from a prefix cache.
    cached_tokens: int = 0
    # At position 0: when the first token was made, which can be well before it is published.
    began_at: float | None = None
    # At the end of a choice that went as messages. Its `token_ids` only mark its progress.
    usage: ServerUsage | None = None
    # In place of `token_ids`: how many inputs' vectors are in `scores`, and those inputs' tokens.
    rows: int = 0
    input_tokens: int = 0

    @property
    def advance(self) -> int:
        """How far it moves its choice's position."""
        return len(self.token_ids) + self.rows


class Released(_Attempt, frozen=True, tag="released"):
    # The owner's engine crashed, or the owner fell silent and another worker writes this for it.
    crashed: bool = False


class Completed(_Attempt, frozen=True, tag="completed"):
    positions: list[int]


class Failed(_Attempt, frozen=True, tag="failed"):
    code: str
    message: str


class Cancelled(BaseEvent, frozen=True, tag="cancelled"):
    message: str


class Moved(BaseEvent, frozen=True, tag="moved"):
    """Moves a job. Its fields take the place of the same fields of `accepted`."""

    id: str = msgspec.field(name="job")
    # From 1 for each job, so that a late or repeated move cannot undo a later one.
    number: int
    lane: Lane
    priority: int
    ttl_s: float
    demoted: bool = False


class TtlExpired(BaseEvent, frozen=True, tag="ttl_expired"):
    # How long the writer has known the job, by its own timer. Set only if the log's clock lags.
    waited_s: float = 0.0


class TimedOut(BaseEvent, frozen=True, tag="timed_out"):
    # As in `TtlExpired`.
    waited_s: float = 0.0


class Shed(BaseEvent, frozen=True, tag="shed"):
    pass


class Deleted(BaseEvent, frozen=True, tag="deleted"):
    pass


class Notified(BaseEvent, frozen=True, tag="notified"):
    """The webhook for a job or a batch was delivered, or given up."""


class Resized(BaseEvent, frozen=True, tag="resized"):
    """Voids, in its partition, any later Idempotency-Key that was hashed over fewer partitions."""

    partitions: int


class Unreadable(BaseEvent, frozen=True, tag="unreadable"):
    """Never written. A reader puts it in place of an event that it cannot decode."""

    problem: str
