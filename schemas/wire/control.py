"""The records in the compacted `control` topic."""

from typing import Any

import msgspec

from .base import Wire


class Pause(Wire, frozen=True):
    """Whether a lane is paused. It is in `control`, under a key for each lane."""

    v: int
    paused: bool


class LayoutRecord(Wire, frozen=True):
    """A count of partitions, in `control` under `partitions.<count>`. The highest is in force."""

    v: int
    count: int


class Format(Wire, frozen=True):
    """The newest version that the log holds, and the release that brought it. In `control`."""

    v: int
    release: str = ""


class PolicyRecord(Wire, frozen=True):
    """A revision of the policy, in `control` under `policy.<revision>.<random>`."""

    v: int
    policy: dict[str, Any]
    # Digests of the files published so far, newest last.
    files: tuple[str, ...] = ()
    # The settings in the last of them.
    file: dict[str, Any] | None = None
    # Digests of the keys that this revision removed. The next gives each a record of its own.
    revoked: tuple[str, ...] = ()
    revision: int = 0
    # For each name, the times at which a tenant of that name was removed.
    removed: dict[str, tuple[float, ...]] = msgspec.field(default_factory=dict)


class KeyRecord(Wire, frozen=True):
    """A named key, in `control` under `key.<id>`. It is written once."""

    v: int
    id: str
    digest: str
    tenant: str
    name: str
    created_at: float
    expires_at: float | None = None
    # As in `accepted`.
    generation: int = 0


class Action(Wire, frozen=True):
    """What an admin did, in `control` under `audit.<id>`. An edit of the file has no tenant."""

    v: int
    at: float
    tenant: str | None
    key: str | None
    action: str
    details: dict[str, Any]
