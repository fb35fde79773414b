"""Recent totals, for drain rates and achieved shares."""

from collections import deque

_WINDOW_S = 60


class Meter:
    """A sum over the last minute, kept by the second."""

    def __init__(self) -> None:
        self._seconds: deque[list[float]] = deque(maxlen=_WINDOW_S + 1)

    def add(self, now: float, amount: float) -> None:
        if not self._seconds or now - self._seconds[-1][0] >= 1:
            self._seconds.append([now, 0.0])
        self._seconds[-1][1] += amount

    def total(self, now: float) -> float:
        return sum(amount for _, amount in self._recent(now))

    def rate(self, now: float) -> float:
        """Per second, since the first `add` of the last minute. Add 0 to mark when work began."""
        recent = self._recent(now)
        return self.total(now) / max(1.0, now - recent[0][0]) if recent else 0.0

    def _recent(self, now: float) -> list[list[float]]:
        return [second for second in self._seconds if now - second[0] <= _WINDOW_S]
