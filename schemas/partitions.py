"""What heartbeats say about partitions: who follows which, and what waits in each."""

import msgspec

MAX_PARTITIONS = 256


class Following(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """How one process stands with one model's partitions."""

    # Processes of one kind divide the partitions among them. One with no kind takes no part.
    kind: str = msgspec.field(default="", name="pool")
    # Modulo the number of groups, this is its group among those of its kind.
    group: int | None = msgspec.field(default=None, name="seat")
    # The partitions that it has read to their end, and is responsible for.
    home: tuple[int, ...] = ()
    # Another group's partition with a backlog, from which a worker takes jobs too.
    visited: int | None = msgspec.field(default=None, name="guest")


class Peer(msgspec.Struct, frozen=True, gc=False):
    """Where other API replicas can ask this one about its partitions."""

    url: str
    token: str


class LaneSummary(msgspec.Struct, array_like=True, gc=False):
    waiting: int = 0
    waiting_tokens: int = 0
    # Those of `waiting` that have places of their own, and so take none of `capacity`.
    exempt: int = 0
    exempt_tokens: int = 0
    running: int = 0
    waits_since: float | None = None


class TenantSummary(msgspec.Struct, array_like=True, gc=False):
    # When its oldest unfinished job became eligible.
    since: float
    # Jobs that count towards `max_queued`.
    queued: int = 0
    # These count sequences: unfinished, running, running in chats, and of its widest job.
    wanted: int = 0
    running: int = 0
    chatting: int = 0
    widest: int = 0
    # Jobs that count towards `max_scheduled`, and their prompts' tokens.
    scheduled: int = 0
    scheduled_tokens: int = 0


class Summary(msgspec.Struct, array_like=True, gc=False):
    """The unfinished jobs of one partition."""

    partition: int
    # In the order of `Lane`.
    lanes: list[LaneSummary]
    # Jobs that have waited for a while, and that only lack a worker.
    stalled: int = 0
    # Only those with `max_queued` or `max_running`, or with jobs that have a `start_at`.
    tenants: dict[str, TenantSummary] = {}
    # Waiting jobs that have a `start_at`, whether or not it has come.
    scheduled: int = 0
    scheduled_tokens: int = 0
