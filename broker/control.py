"""Reads and writes the `control` topic. `ControlState` says what its records mean."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Mapping
from importlib.metadata import version
from typing import NamedTuple

from msgspec.structs import replace

from ..core.control import control_state as kinds
from ..core.control.control_state import FORMAT_KEY, ControlState, key_of
from ..core.control.policy_edits import changed_settings, first_revision, next_revision
from ..schemas import wire
from ..schemas.lanes import Lane
from ..schemas.policy import Policy
from .client import LogClient
from .log import Extent, Record

MAX_AUDIT_ENTRIES = 10_000
_DELETED_AT_ONCE = 500
_FILES_REMEMBERED = 1000
_SETTINGS_NAMED = 50


class Edit(NamedTuple):
    """A new policy, and where it came from."""

    policy: Policy
    # The admin's tenant and key. An edit of the policy file has neither.
    tenant: str | None = None
    key: str | None = None
    # What the file is now taken to say, and its digest if all of it has been applied.
    file: Policy | None = None
    digest: str | None = None


class Control(ControlState):
    def __init__(
        self,
        client: LogClient,
        on_change: Callable[[ControlState], None],
        after_write: Callable[[ControlState], Awaitable[None]],
    ) -> None:
        """`on_change` follows every record. A write of this process waits for `after_write`."""
        super().__init__()
        self.layout_changed = asyncio.Event()
        # Whether the log may have held compact records before this process started.
        self.was_compact = False
        self._client = client
        self._on_change, self._after_write = on_change, after_write
        self._topic = client.topics.control
        # For each of this process's edits that is on its way: whether it came into force.
        self._edits: dict[bytes, bool] = {}

    async def start(self, extent: Extent) -> int:
        return extent.start

    def take(self, record: Record) -> None:
        layout, key = self.layout, record.key or b""
        self.apply(key, record.value, record.at)
        if key in self._edits and key == self.policy_key:
            self._edits[key] = True
        if self.layout is not layout:
            self._client.partitions = self.layout.count
            self.layout_changed.set()
            self.layout_changed.clear()
        self._on_change(self)

    async def catch_up(self) -> None:
        await self._client.catch_up([self._topic])

    async def set(self, key: bytes, value: bytes) -> None:
        await self.set_all({key: value})

    async def set_all(self, records: Mapping[bytes, bytes]) -> None:
        """Writes the records in order, and returns once they have been read back."""
        if records:
            writes = (self._client.append(self._topic, records[key], key) for key in records)
            *_, last = await asyncio.gather(*writes)
            await self._client.read_up_to(self._topic, last.offset + 1)
            await self._after_write(self)

    async def upgrade(self) -> None:
        """Brings an earlier release's log to this one's formats, which stops that release."""
        self.was_compact = self.format > wire.VERSION or b"version.2" in self.records
        if self.records.keys() & {FORMAT_KEY, kinds.STORE_KEY, kinds.FIRST_STORE_KEY}:
            if self.policy_record and not self.revision:
                named = {key.tenant for key in self.keys.by_id.values()}
                now = self._client.status.now()
                await self._write_policy(first_revision(self.policy_record, named, now))
            await self._write_format()

    async def begin(self, revision: int = 1) -> None:
        """Gives the log a policy of at least this revision: the one in force, or an empty one."""
        while self.revision < revision:
            record = self.policy_record or wire.PolicyRecord(wire.NEWEST_VERSION, {})
            await self._write_policy(replace(record, revision=revision))
        await self._write_format()

    async def edit_policy(self, decide: Callable[[], Edit | None]) -> None:
        """Calls `decide` with the latest state, and again whenever another edit lands first.

        Raises `Conflict` if the edit would bring back a key that was removed.
        """
        while True:
            await self.catch_up()
            if (edit := decide()) is None:
                return None
            last, now = self.policy_record, self._client.status.now()
            record = next_revision(last, self.policy, edit.policy, self.keys, now)
            if edit.file:
                record = replace(record, file=edit.file.as_json(only_stated=True))
            if edit.digest:
                record = replace(record, files=(*record.files, edit.digest)[-_FILES_REMEMBERED:])
            # The entry names the settings, and never their values.
            if changed := changed_settings(self.policy, edit.policy):
                details = {"settings": changed[:_SETTINGS_NAMED], "count": len(changed)}
                action = "policy.set" if edit.tenant else "policy.file"
                await self.audit(edit.tenant, edit.key, action, details)
            # The last revision is about to go, and the keys that it removed must stay removed.
            await self.revoke(*(last.revoked if last else ()))
            if await self._write_policy(record):
                return await self._write_format()

    async def set_partitions(self, count: int) -> None:
        await self.set(key_of(kinds.PARTITIONS, count), wire.encode(wire.LayoutRecord(2, count)))

    async def add_key(self, key: wire.KeyRecord) -> None:
        await self.set(key_of(kinds.KEY, key.id), wire.encode(key))

    async def revoke(self, *keys: str) -> None:
        """Each is a named key's id, or the digest of a key of the policy."""
        new = (key for key in keys if key not in self.keys.revocations)
        value = wire.encode({"v": wire.VERSION})
        await self.set_all({key_of(kinds.REVOKED, key): value for key in new})

    async def audit(
        self, tenant: str | None, key: str | None, action: str, details: dict[str, object]
    ) -> None:
        """Adds an entry to the audit log, and deletes the oldest ones beyond its limit."""
        entry = wire.Action(wire.VERSION, self._client.status.now(), tenant, key, action, details)
        too_old = self.audit_log()[MAX_AUDIT_ENTRIES - 1 :][-_DELETED_AT_ONCE:]
        records = {key_of(kinds.AUDIT, id): b"" for id in too_old}
        records[key_of(kinds.AUDIT, f"act_{uuid.uuid4().hex[:20]}")] = wire.encode(entry)
        await self.set_all(records)

    async def set_paused(self, lane: Lane, paused: bool) -> None:
        await self.set(key_of(kinds.PAUSE, lane), wire.encode(wire.Pause(wire.VERSION, paused)))

    async def _write_policy(self, record: wire.PolicyRecord) -> bool:
        """Returns whether it came into force. Deletions go first, so that no topic ends in one."""
        key = key_of(kinds.POLICY, f"{record.revision}.{uuid.uuid4().hex[:12]}")
        spent = {each: b"" for each in self.records if self.is_spent(each)}
        self._edits[key] = False
        try:
            await self.set_all(spent | {key: wire.encode(record)})
            return self._edits[key]
        finally:
            del self._edits[key]

    async def _write_format(self) -> None:
        if self.format < wire.NEWEST_VERSION:
            found = wire.Format(wire.NEWEST_VERSION, version("fairlane"))
            await self.set(FORMAT_KEY, wire.encode(found))
