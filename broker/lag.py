"""How far a reader is behind the log, in seconds of its own clock."""

import time
from collections import defaultdict, deque


class Lag:
    """The age of the oldest record that is known to exist and has not been read."""

    def __init__(self) -> None:
        # For each topic, rising: an end offset, and when it became known.
        self._marks: dict[str, deque[tuple[int, float]]] = defaultdict(deque)

    @property
    def seconds(self) -> float:
        now = time.monotonic()
        return now - min((marks[0][1] for marks in self._marks.values() if marks), default=now)

    def note_end(self, topic: str, end: int) -> None:
        marks = self._marks[topic]
        if not marks or end > marks[-1][0]:
            marks.append((end, time.monotonic()))

    def note_read(self, topic: str, next_offset: int) -> None:
        marks = self._marks[topic]
        while marks and marks[0][0] <= next_offset:
            marks.popleft()
