"""All that a worker knows of an engine: add, abort, and a stream of reports."""

import hashlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from ..core.ledger import Ledger
from ..schemas.flows import Flow, Standing
from ..schemas.inference.images import Image, Vision
from ..schemas.inference.pooling import Pooling
from ..schemas.inference.sampling import Sampling
from ..schemas.inference.usage import ServerUsage

if TYPE_CHECKING:
    from ..schemas.wire import Lora, Preamble


class SequenceId(NamedTuple):
    job: str
    # Part of the id so that a late report on an aborted attempt is never taken for a new one.
    attempt: int
    choice: int


class LoraFiles(NamedTuple):
    # Empty for the adapter that came with the model, which requests without one get.
    name: str
    folder: str


@dataclass(frozen=True, slots=True)
class EngineSettings:
    model_folder: str
    device: str = "auto"
    dtype: str = "auto"
    # None is chosen to suit the device or the model.
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_model_len: int | None = None
    kv_cache_memory_bytes: int | None = None
    kv_cache_dtype: str = "auto"
    gpu_memory_utilization: float = 0.9
    threads: int | None = None
    quantization: str = "none"
    speculative: str = "auto"
    enable_prefix_caching: bool = True
    cpu_kernels: bool = True
    cuda_kernels: bool = True
    enforce_eager: bool = False
    step_timeout_s: int = 120
    # For an embedder or a cross-encoder, whose engine takes only `PoolingRequest`s.
    pooling: Pooling | None = None
    vision: Vision | None = None
    loras: tuple[LoraFiles, ...] = ()

    def precision(self, dtype: str) -> str:
        """The number formats that decide a model's answers, given the one that it computes in."""
        weights = [] if self.quantization == "none" else [f"{self.quantization} weights"]
        cache = [] if self.kv_cache_dtype == "auto" else [f"{self.kv_cache_dtype} cache"]
        return ", ".join([dtype, *weights, *cache])


@dataclass(frozen=True, slots=True)
class Limits:
    """What a started engine can hold."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    kv_tokens: int
    # For the start-up log.
    description: str = ""
    is_upstream: bool = False
    # An upstream's requests must together fit in one context, or it fails them all.
    shares_kv: bool = False
    # An upstream has said that its model takes only text.
    refuses_images: bool = False
    # The memory of the built-in engine's cache. It asks for the same when it restarts.
    kv_cache_bytes: int | None = None
    # The built-in engine's `EngineSettings.precision`.
    precision: str = ""


@dataclass(frozen=True, slots=True)
class Request:
    id: SequenceId
    prompt: list[int]
    sampling: Sampling
    standing: Standing
    arrived_at: float
    # A client is reading the tokens as they come.
    watched: bool = False
    # Output of an earlier attempt to go on from.
    generated: list[int] = field(default_factory=list)
    # Suspected of crashing engines. Nothing else runs until it has produced a token.
    on_trial: bool = False
    # Which of the seed's streams of random draws to use.
    draw: int = 0
    # Cached prompts are shared only within one tenant, one salt and one adapter.
    cache_salt: str | None = None
    lora: "Lora | None" = None
    images: Sequence[Image] = ()
    # These are for an upstream; see `wire.Ticket`.
    constraint: dict[str, Any] | None = None
    is_strict: bool = False
    chat: dict[str, Any] | None = None
    preamble: "Preamble | None" = None
    is_relayed: bool = False
    traceparent: str | None = None

    @property
    def upstream_can_resume(self) -> bool:
        """Whether an upstream can go on from part of its output: not with a grammar or messages."""
        return self.chat is None and self.sampling.grammar is None

    @property
    def thinks_first(self) -> bool:
        """Whether a thought comes first. An upstream can resume it, and withholds the answer."""
        return bool(self.preamble and self.preamble.closer)

    @property
    def is_withheld(self) -> bool:
        """Whether an upstream's output is published only once whole, so that it can start again."""
        return not (self.upstream_can_resume or self.thinks_first or self.watched or self.generated)

    @property
    def cache_owner(self) -> bytes:
        """A digest that two requests have in common exactly when they may share cached prompts."""
        owner = (self.standing.flow.tenant, self.cache_salt, *(self.lora or ()))
        return hashlib.sha256(ascii(owner).encode()).digest()


@dataclass(frozen=True, slots=True)
class PoolingRequest:
    """A job's inputs, each of which becomes one vector or one row of scores. It takes one slot."""

    id: SequenceId
    # With their special tokens.
    inputs: list[list[int]]
    standing: Standing
    arrived_at: float
    # Which text of a pair each token belongs to. None stands for all zeros.
    type_ids: list[list[int]] | None = None
    # Suspected of crashing engines. It shares no step with another job.
    on_trial: bool = False
    # Vectors are cut to this length before the model's last normalising, if it has one.
    dimensions: int | None = None
    # False leaves out the last normalising, or a score's activation. True normalises in any case.
    use_activation: bool | None = None
    # For each input, how many of its first tokens are an instruction that is not pooled.
    unpooled: list[int] | None = None
    # For an upstream, which scores only text.
    pairs: list[tuple[str, str]] | None = None
    traceparent: str | None = None


class Pooled(NamedTuple):
    """The results of a request's next inputs: a row of little-endian float32 for each."""

    id: SequenceId
    start: int
    rows: int
    data: bytes
    is_last: bool


class Token(NamedTuple):
    id: SequenceId
    token_id: int
    finish_reason: Literal["stop", "length"] | None
    # Its row of log probabilities, from an engine whose reports can hold several of its tokens.
    scores: bytes = b""
    # From an upstream's chat route. The id then only marks progress.
    text: str = ""


class Summary(NamedTuple):
    """What an upstream's chat route says of a sequence at its end."""

    id: SequenceId
    usage: ServerUsage
    stop_reason: str | int | None


class Scored(NamedTuple):
    """Rows of log probabilities: for the prompt's next tokens, or for this step's new one."""

    id: SequenceId
    of_prompt: bool
    data: bytes


class Failure(NamedTuple):
    """A sequence that was given up. The code and message are for its job's owner."""

    id: SequenceId
    code: str
    message: str


@dataclass(slots=True)
class Report:
    """What one step did."""

    tokens: list[Token]
    # Prompt tokens computed for the first time. Recomputation after a preemption is left out.
    prefilled: list[tuple[SequenceId, int]]
    # Flows that had more to run than the step took.
    unserved: set[Flow]
    # Prompt tokens that never had to be computed, thanks to the prefix cache.
    cached: list[tuple[SequenceId, int]] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    pooled: list[Pooled] = field(default_factory=list)
    summaries: list[Summary] = field(default_factory=list)
    # Sequences that ended with no further token.
    ended: list[tuple[SequenceId, Literal["stop", "length"]]] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)
    # Withheld sequences whose earlier tokens are void. All else in the report came afterwards.
    restarted: list[SequenceId] = field(default_factory=list)
    preemptions: int = 0
    # The part of the KV cache that sequences hold, if the engine knows.
    kv_usage: float | None = None


class EngineCrashed(Exception):
    def __init__(self, what: str, on_trial: str | None) -> None:
        super().__init__(what)
        # The job that was running alone, if one was.
        self.on_trial = on_trial


class Engine(Protocol):
    """An engine as its worker uses it. No method blocks."""

    @property
    def limits(self) -> Limits: ...

    def add(self, requests: list[Any]) -> None:
        """Takes `Request`s, or `PoolingRequest`s if the model is an embedder or a cross-encoder."""
        ...

    def abort(self, ids: list[SequenceId]) -> None:
        """Frees the sequences' slots and memory. Unknown ids are ignored."""
        ...

    def move(self, ids: list[SequenceId], standing: Standing) -> None:
        """Gives the sequences another lane or priority. Unknown ids are ignored."""
        ...

    def set_shares(self, ledger: Ledger, queued: set[Flow]) -> None:
        """Hand over the ledger, and the flows that still have jobs waiting outside."""
        ...

    def reports(self) -> AsyncIterator[Report]:
        """Yields a report for each step. Raises `EngineCrashed` if the engine dies or hangs."""
        ...

    async def restart(self) -> None:
        """Comes back empty, perhaps with other limits. Raises `FatalError` if it cannot."""
        ...
