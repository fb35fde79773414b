"""How many of a batch's rows may wait, and where they stand among its tenant's other rows.

A tenant's rows wait in one line, so its batches are served in proportion to their rows in it. They
take equal turns, unless one has a deadline. The earliest deadline then gets `LEAD` of the turns.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, count, takewhile

from ...schemas.batches import BatchState, Phase

LEAD = 0.9
_MIN_WINDOW = 64

# For each batch that has rows waiting, their places in line by job id.
Waiting = Mapping[str, Mapping[str, float]]


def urgency(batch: BatchState) -> tuple[float, float, str]:
    """A key that is lowest for the batch to run first. The parts of a batch have the same."""
    whole = batch.spec.part_of or batch
    return batch.spec.finish_by or math.inf, whole.created_at, whole.id


class Windows:
    """The windows of one tenant's batches at one moment."""

    def __init__(
        self, tenant: str, batches: Collection[BatchState], waiting: Waiting, now: float
    ) -> None:
        """`batches` has every tenant's."""
        feeding = [
            each
            for each in batches
            if each.phase is Phase.IN_PROGRESS and not (each.parts or each.awaits_start(now))
        ]
        self._waiting, self._now = waiting, now
        self._tenants = len({tenant, *(each.spec.tenant for each in feeding)})
        self._partitions: dict[int, list[BatchState]] = defaultdict(list)
        for batch in feeding:
            if batch.spec.tenant == tenant:
                self._partitions[batch.spec.partition].append(batch)
        # Of the turns in its partition, where the batches with the fewest have 1.
        self._weights: dict[str, float] = {}
        for rivals in self._partitions.values():
            self._weights |= dict.fromkeys((each.id for each in rivals), 1.0)
            unserved = (b for b in rivals if b.fed < b.total or b.id in waiting)
            first = min(unserved, key=urgency, default=None)
            if first and first.spec.finish_by and len(rivals) > 1:
                self._weights[first.id] = round(LEAD / (1 - LEAD)) * (len(rivals) - 1)

    def size(self, batch: BatchState, slots: int, cap: int) -> int:
        """How many of a batch's rows may wait. Tenants share the cap, and then their batches do."""
        weights = self._weights
        rivals = self._partitions[batch.spec.partition]
        weight = weights.get(batch.id, 1.0)
        top = max((weights[each.id] for each in rivals), default=weight)
        share = cap * weight // (self._tenants * max(1.0, sum(weights.values())))
        return max(1, int(min(share, max(_MIN_WINDOW, 2 * slots, top) * weight / top)))

    def room(self, batch: BatchState, slots: int, cap: int) -> int:
        """How many rows to queue now. Topping up in large steps costs readers fewer records."""
        most, waiting = self.size(batch, slots, cap), len(self._waiting.get(batch.id, ()))
        return most - waiting if waiting <= most * 3 // 4 else 0

    def turns(self, batch: BatchState) -> Iterator[float]:
        """Places in line for the batch's next rows, spread among its tenant's longest other."""
        others = (each.id for each in self._partitions[batch.spec.partition] if each.id != batch.id)
        other = max(others, key=lambda id: len(self._waiting.get(id, ())), default=batch.id)
        line = sorted(self._waiting.get(other, {}).values()) if other != batch.id else []
        stride = self._weights.get(other, 1.0) / self._weights.get(batch.id, 1.0)
        ranks = count(len(self._waiting.get(batch.id, ())) + 1)
        places = takewhile(lambda n: n < len(line), (math.ceil(n * stride) - 1 for n in ranks))
        # No two alike, so that another batch's row can come between any two.
        return chain((line[n] for n in places), count(self._now, 1e-5))
