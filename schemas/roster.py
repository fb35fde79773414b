"""Who is alive, judged from the heartbeats in the log and never from a local clock."""

import hashlib

from .wire import Capacity, Heartbeat, Load

HEARTBEAT_S = 1.0
LEASE_S = 10.0
MIN_LEASE_S = 4.0

# Silence is noticed up to this late, so it is judged that much sooner: a lease bounds a takeover.
_NOTICE_S = 1.5 * HEARTBEAT_S

# A longer gap between the reader's own heartbeats means that it was not listening.
_GAP_S = 2 * HEARTBEAT_S


class Roster:
    """Time is the stamp on the reader's own latest heartbeat, as read back from the log.

    So silence counts only while the reader is connected and caught up: a broker outage, or a pause
    of the reader itself, is not mistaken for everyone else's death.
    """

    def __init__(self, own_id: str) -> None:
        self._own_id = own_id
        self._last: dict[str, tuple[Heartbeat, float]] = {}
        self._now = 0.0
        self._listening_since = 0.0
        self.is_told_to_drain = False

    def hear(self, beat: Heartbeat, at: float) -> None:
        self._last[beat.id] = (beat, at)
        if beat.drain:
            self.is_told_to_drain = beat.drain.get(self._own_id, self.is_told_to_drain)
        if beat.id == self._own_id:
            if at - self._now > _GAP_S:
                self._listening_since = at
            self._now = at
            self._last = {
                peer: (last, heard_at)
                for peer, (last, heard_at) in self._last.items()
                if self._silence_s(heard_at) <= 2 * last.lease_s
            }

    def is_dead(self, peer: str) -> bool:
        if peer not in self._last:
            return self._silence_s(0.0) > LEASE_S
        beat, heard_at = self._last[peer]
        return beat.leaving or self._silence_s(heard_at) > beat.lease_s - _NOTICE_S

    def workers(self, model: str) -> dict[str, Capacity]:
        """Those that were heard lately. One that is missing here may still hold its lease."""
        return {
            peer: beat.capacity
            for peer, (beat, heard_at) in self._last.items()
            if beat.capacity
            and beat.capacity.model == model
            and not beat.leaving
            and self._now - heard_at <= 3 * HEARTBEAT_S
        }

    def load(self, worker: str) -> Load:
        return self._last[worker][0].load

    def is_in_charge(self, model: str, subject: str) -> bool:
        """Whether a chore falls to this API replica. Around a death, two may think so."""
        peers = (p for p, (beat, _) in self._last.items() if model in beat.fronts)
        replicas = {self._own_id, *(peer for peer in peers if not self.is_dead(peer))}
        chosen = min(
            replicas, key=lambda each: hashlib.sha256(f"{each} {subject}".encode()).digest()
        )
        return chosen == self._own_id

    def _silence_s(self, heard_at: float) -> float:
        return self._now - max(heard_at, self._listening_since)
