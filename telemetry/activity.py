"""One model's recent work: the last minute for the queue's report, and an hour for charts."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

from ..core.folds.progress import Progress
from ..core.meters import Meter, Samples
from ..schemas.bodies.replies import LaneReport
from ..schemas.flows import ShareRules
from ..schemas.lanes import Lane

SAMPLE_EVERY_S = 15


class Activity:
    def __init__(self) -> None:
        self.work = {lane: Meter() for lane in Lane}
        self.first_token_s = {lane: Samples() for lane in Lane}
        self.history: deque[dict[str, Any]] = deque(maxlen=3600 // SAMPLE_EVERY_S)
        # Tokens since the last sample.
        self._input: Counter[Lane] = Counter()
        self._output: Counter[Lane] = Counter()

    def sample(self, now: float, reports: Mapping[Lane, LaneReport], seen: float = 1.0) -> None:
        """`seen` is the part of the model's partitions that this replica follows."""
        span_s = max(1.0, now - self.history[-1]["at"]) if self.history else SAMPLE_EVERY_S
        lanes = {
            lane.value: {
                "depth": report.depth,
                "oldest_wait_s": round(report.oldest_wait_s, 3) if report.depth else None,
                "first_token_p50_s": report.first_token_p50_s,
                "input_tokens_per_s": round(self._input.pop(lane, 0) / span_s / seen, 1),
                "tokens_per_s": round(self._output.pop(lane, 0) / span_s / seen, 1),
            }
            for lane, report in reports.items()
        }
        self.history.append({"at": now, "lanes": lanes})

    def on_output(self, progress: Progress, now: float, rules: ShareRules) -> None:
        for (lane, _), tokens in progress.tokens.items():
            self.work[lane].add(now, rules.work(tokens.prefilled, tokens.output))
            self._input[lane] += tokens.prompt + tokens.pooled
            self._output[lane] += tokens.output
        for job in progress.begun:
            self.first_token_s[job.spec.lane].add(now, (job.began_at or now) - job.waits_since)
