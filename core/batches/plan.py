"""How much of a tenant's work must go to the standard lane now, and when each batch should end.

Work that the batch lane gets through in time should stay there, and nobody knows in advance how
much that is. So work moves as late as is safe: only what is left over at a cautious rate. That rate
is the batch lane's alone, or well below that of both lanes, which leaves room to catch up.

Both functions take one tenant's batches, the most urgent first, and spans from `Outlook`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .outlook import Rates, Span
from .windows import LEAD

# The parts of its expected rates that a batch counts on: in the batch lane, in both lanes, and in
# both at a time of day whose load has not been seen.
_TRUST_BATCH_LANE, _TRUST_BOTH_LANES, _TRUST_UNSEEN = 0.8, 0.6, 0.5
# Rows stay in the batch lane if moving them would make them less than this many times as fast.
_LEAST_GAIN = 1.05
# A batch aims to end early by this part of its whole time, two rows' time, and these seconds.
_SPARE_PART, _SPARE_S = 0.02, 2.0


class Pending(NamedTuple):
    """What is left of one batch."""

    id: str
    work: float
    # How long one row runs, which no rate can shorten.
    row_s: float
    starts_at: float
    finish_by: float | None

    @property
    def aim(self) -> float:
        """When its last row should be done, if it is to be sure of its deadline."""
        if self.finish_by is None:
            return math.inf
        spare_s = _SPARE_PART * max(0.0, self.finish_by - self.starts_at) + _SPARE_S
        return self.finish_by - spare_s - 2 * self.row_s


def work_to_move(batches: Sequence[Pending], spans: Sequence[Span], now: float) -> list[float]:
    """For each batch, the work that it and those before it should now have in the standard lane."""
    present, total = spans[0].rates, sum(each.work for each in batches)
    moved, due = [], 0.0
    for batch in batches:
        due += batch.work
        # The tenant's other batches keep some of its turns in the batch lane.
        kept = LEAD if total - due > 1e-6 * total else 1.0
        if batch.finish_by is None or present.both_lanes <= _LEAST_GAIN * kept * present.batch_lane:
            moved.append(0.0)
            continue
        lost = min(total - due, (1 - kept) * _work_in(spans, now, batch.aim, _in_batch_lane))
        moved.append(min(due, max(0.0, due + lost - _work_in(spans, now, batch.aim, _cautious))))
    return moved


def expected_ends(batches: Sequence[Pending], spans: Sequence[Span], now: float) -> list[float]:
    """For each batch, when it should end. That is infinite if it is expected to get nothing."""
    unmoved = _ends(batches, spans, now, _in_batch_lane)
    if all(end <= batch.aim for batch, end in zip(batches, unmoved, strict=True)):
        return unmoved
    soonest = _ends(batches, spans, now, lambda span: span.rates.both_lanes)
    return [
        min(slow, max(fast, batch.aim + batch.row_s))
        for batch, slow, fast in zip(batches, unmoved, soonest, strict=True)
    ]


def limited(spans: Sequence[Span], most: float) -> list[Span]:
    """The spans, if the standard lane may add only so much work a second."""
    return [
        Span(until, Rates(batch_lane, min(both_lanes, batch_lane + most)), is_seen)
        for until, (batch_lane, both_lanes), is_seen in spans
    ]


def _in_batch_lane(span: Span) -> float:
    return span.rates.batch_lane


def _cautious(span: Span) -> float:
    trust = _TRUST_BOTH_LANES if span.is_seen else _TRUST_UNSEEN
    return max(_TRUST_BATCH_LANE * span.rates.batch_lane, trust * span.rates.both_lanes)


def _work_in(
    spans: Sequence[Span], since: float, until: float, rate: Callable[[Span], float]
) -> float:
    work = 0.0
    for span in spans:
        if since >= until:
            break
        work += rate(span) * (min(span.until, until) - since)
        since = span.until
    return work


def _ends(
    batches: Sequence[Pending], spans: Sequence[Span], now: float, rate: Callable[[Span], float]
) -> list[float]:
    """Plays the batches out, with the turns that `Windows` gives them."""
    left = {n: each.work for n, each in enumerate(batches)}
    ends, at = [math.inf] * len(batches), now
    for span in spans:
        while left and at < span.until:
            running = [n for n in left if batches[n].starts_at <= at]
            starts = (batches[n].starts_at for n in left if batches[n].starts_at > at)
            speeds = dict.fromkeys(running, rate(span) / max(1, len(running)))
            if len(running) > 1 and batches[running[0]].finish_by:
                speeds = dict.fromkeys(running, (1 - LEAD) * rate(span) / (len(running) - 1))
                speeds[running[0]] = LEAD * rate(span)
            done_at = {n: at + left[n] / speed for n, speed in speeds.items() if speed > 0}
            if (until := min([span.until, *starts, *done_at.values()])) == math.inf:
                return ends
            for n, end in done_at.items():
                left[n] -= speeds[n] * (until - at)
                if end <= until:
                    ends[n] = max(end, max(now, batches[n].starts_at) + batches[n].row_s)
                    del left[n]
            at = until
    return ends
