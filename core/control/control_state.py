"""The control state: the policy, keys, paused lanes, partitions and audit log, folded from records.

The `control` topic is compacted, so a key keeps only its last value. Whatever must not be undone
therefore has a key of its own, which is written once: a named key, a revocation, a count of
partitions, and each revision of the policy. Such records can be written again, in any order and by
any number of processes, with no harm. That is how a lost topic is restored from its copy.

Of two edits that give the policy the same revision, the first in the log counts. The other's
writer sees that, and makes its edit again on top of the winner's.
"""

from importlib.metadata import version

from pydantic import ValidationError

from ...schemas import wire
from ...schemas.errors import FatalError
from ...schemas.lanes import Lane
from ...schemas.policy import Policy
from ..partitions.layout import Layout
from .keys import KeyRing

# A record's key is its kind, a dot and a name.
POLICY = "policy"
KEY = "key"
REVOKED = "revoked"
AUDIT = "audit"
PARTITIONS = "partitions"
PAUSE = "pause"

# Says which release's formats the log holds. Before 0.2.0 the policy itself was here, so those
# releases read this record too, and stop.
FORMAT_KEY = b"policy"
# The marker of the deployment's file store.
STORE_KEY = b"store"
# The first release kept the marker here. Any process could write it, even a worker with a folder of
# its own, so it is evidence and not proof.
FIRST_STORE_KEY = b"files"


class TooOld(FatalError):
    """A later release has written to the log."""


def key_of(kind: str, name: object) -> bytes:
    return f"{kind}.{name}".encode()


def split_key(key: bytes) -> tuple[str, str]:
    kind, _, name = key.decode(errors="replace").partition(".")
    return kind, name


class ControlState:
    def __init__(self) -> None:
        self.policy = Policy()
        # None until the log has a policy. It then always has one, perhaps empty.
        self.policy_record: wire.PolicyRecord | None = None
        self.policy_key = b""
        self.format = wire.VERSION
        self.paused: frozenset[Lane] = frozenset()
        self.keys = KeyRing()
        self.layout = Layout()
        # The audit log by id.
        self.actions: dict[str, wire.Action] = {}
        # Every record that has not been deleted.
        self.records: dict[bytes, bytes] = {}

    @property
    def revision(self) -> int:
        return self.policy_record.revision if self.policy_record else 0

    @property
    def access_changes(self) -> int:
        """A count that rises with every change that can take access away, and never falls."""
        return self.revision + len(self.keys.revocations)

    def apply(self, key: bytes, value: bytes, at: float) -> None:
        """Folds a record in. Raises `Undecodable`."""
        kind, name = split_key(key)
        if kind == REVOKED:
            # Its key says all that matters, so no damage to its value brings the API key back.
            self.keys.revocations.setdefault(name, at)
        elif not value:
            # Only audit entries and old policies are ever deleted.
            self.records.pop(key, None)
            self.actions.pop(name, None)
            return
        elif kind == POLICY:
            self._apply_policy(key, value)
        elif kind == PAUSE:
            is_paused, lane = wire.decode(value, wire.Pause).paused, {Lane(name)}
            self.paused = self.paused | lane if is_paused else self.paused - lane
        elif kind == KEY:
            self.keys.add(wire.decode(value, wire.KeyRecord))
        elif kind == AUDIT:
            self.actions[name] = wire.decode(value, wire.Action)
        elif kind == PARTITIONS:
            self.layout = self.layout.raised(wire.decode(value, wire.LayoutRecord).count, at)
        self.records[key] = value

    def audit_log(self) -> list[str]:
        """The audit entries' ids, newest first. Restored entries are not in order in the log."""
        return sorted(self.actions, key=lambda id: self.actions[id].at)[::-1]

    def is_spent(self, key: bytes) -> bool:
        """Whether the record is a policy that is not in force, and never will be."""
        kind, name = split_key(key)
        return kind == POLICY and bool(name) and key != self.policy_key

    def _apply_policy(self, key: bytes, value: bytes) -> None:
        try:
            if key == FORMAT_KEY:
                self._apply_format(wire.decode(value, wire.Format))
                if self.format == wire.NEWEST_VERSION:
                    return
            record = wire.decode(value, wire.PolicyRecord)
            policy = Policy.model_validate(record.policy, extra="ignore")
        except (wire.Undecodable, ValidationError):
            # Going on under an older policy could honour a key that has been revoked.
            raise FatalError("the policy in the log is one that this release cannot read") from None
        # Policies from before 0.2.0 all have revision 0, and the last one counts.
        if record.revision > self.revision or not self.revision:
            self.policy, self.policy_record, self.policy_key = policy, record, key
            self.keys.follow(record)

    def _apply_format(self, found: wire.Format) -> None:
        if found.v > wire.NEWEST_VERSION:
            raise TooOld(
                f"this is Fairlane {version('fairlane')}, which is too old for the log: Fairlane "
                f"{found.release or 'of a later release'} has written to it. Upgrade this process"
            )
        self.format = found.v
