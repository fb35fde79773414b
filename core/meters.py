"""Recent totals and samples, for drain rates, achieved shares and latencies.

The clock can step back, so what seems to lie a minute ahead is as stale as what lies one behind.
"""

import math
from collections import deque

WINDOW_S = 60


class Meter:
    """A sum over the last minute, kept by the second."""

    def __init__(self) -> None:
        self._seconds: deque[list[float]] = deque(maxlen=WINDOW_S + 1)

    def add(self, now: float, amount: float) -> None:
        if not self._seconds or abs(now - self._seconds[-1][0]) >= 1:
            self._seconds.append([now, 0.0])
        self._seconds[-1][1] += amount

    def total(self, now: float) -> float:
        return sum(amount for _, amount in self._recent(now))

    def rate(self, now: float) -> float:
        """The sum a second, since the last minute's first `add`. Add 0 to mark when work began."""
        recent = self._recent(now)
        return self.total(now) / max(1.0, now - recent[0][0]) if recent else 0.0

    def _recent(self, now: float) -> list[list[float]]:
        return [second for second in self._seconds if abs(now - second[0]) <= WINDOW_S]


class Samples:
    """The last minute's values, up to a thousand."""

    def __init__(self) -> None:
        self._values: deque[tuple[float, float]] = deque(maxlen=1000)

    def add(self, now: float, value: float) -> None:
        self._values.append((now, value))

    def quantile(self, now: float, fraction: float) -> float | None:
        recent = sorted(value for at, value in self._values if abs(now - at) <= WINDOW_S)
        return recent[math.ceil(fraction * len(recent)) - 1] if recent else None
