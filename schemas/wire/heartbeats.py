"""The record with which a process shows that it is alive, and says what it can do."""

import msgspec

from ..partitions import Following, Peer, Summary
from .base import Fingerprint, Wire


class Capacity(Wire, frozen=True):
    """What a worker can run."""

    model: str
    fingerprint: Fingerprint
    slots: int
    kv_tokens: int
    max_model_len: int
    upstream: bool = False
    # It finishes the jobs that it has, and takes no more.
    draining: bool = False
    # Its `--files-url` is not the deployment's file store.
    wrong_store: bool = False
    # Its upstream has said that the model takes only text.
    refuses_images: bool = False
    # Such as "bfloat16, int4 weights". It changes answers, but not which jobs a worker may take.
    precision: str = ""


class Load(Wire, frozen=True):
    """What only a worker's engine knows."""

    kv_usage: float | None = None
    # Since the worker started.
    preemptions: int = 0
    # How many it holds, for a replica that does not follow their partitions.
    jobs: int = 0


class Heartbeat(Wire, frozen=True):
    v: int
    # Fresh at each process start.
    id: str
    lease_s: float
    # Only from workers.
    capacity: Capacity | None = None
    leaving: bool = False
    # From API replicas: the models whose batches and webhooks they see to.
    models: tuple[str, ...] = msgspec.field(default=(), name="fronts")
    load: Load = Load()
    # Sent once by an API replica: for each of these workers, whether it is to drain.
    drain: dict[str, bool] | None = None
    # From API replicas: their copy of each model, and whether they lack the deployment's files.
    renders_for: dict[str, Fingerprint] | None = None
    wrong_store: bool = False
    # By model. A process that does not say follows partition 0.
    following: dict[str, Following] | None = None
    # From API replicas, with several partitions: of those that they speak for, by model.
    summaries: dict[str, list[Summary]] | None = None
    peer: Peer | None = None
