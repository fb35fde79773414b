"""How many deadlines are met over simulated days, and how many rows leave the batch lane for it.

At each batch's start the simulation is forked, to see with hindsight what could be done by its
deadline on the same traffic: in the plain batch lane, and flat out in both lanes. The batch then
gets 30 to 100% of the rows that were done flat out. A batch's last rows leave slots empty, so the
largest are played flat out once more, to see whether the tenant's share can really meet them.
"""

import multiprocessing
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from statistics import median, quantiles
from typing import Any, NamedTuple

from ....bench.tables import duration, table
from ....schemas.flows import Flow
from ....schemas.lanes import Lane
from ..rig import Rig, console
from .days import DAY_S, MOVED, SLICES, TENANT, Days, Order, Outcome, orders

_SEEDS = [int(each) for each in os.environ.get("SEEDS", "20 21 22 23").split()]
_DAYS = 3.5


class Case(NamedTuple):
    """One batch."""

    starts_at: float
    rows: int
    can_be_met: bool
    is_met: bool
    # Whether its first forecast said so. None if there was none.
    was_on_track: bool | None
    moved: int
    # The rows that the plain batch lane would have left undone. No schedule can move fewer.
    undone: int
    fewest: float
    outcomes: dict[str, Outcome]


def cases(seed: int, days: float) -> Iterator[Case]:
    run = Days(seed, days)
    for order in orders(seed, days):
        run.run_until(order.starts_at)
        plain, flat_out = _replay(run, order, ()), _replay(run, order, range(SLICES))
        rows = max(1, int(order.demand * flat_out.completed.total()))
        undone = max(0, rows - plain.completed.total())
        fewest = _fewest_moved(run, order, undone, plain, flat_out) if undone else 0.0
        best = _replay(run, order, range(SLICES), rows) if order.demand > 0.85 else flat_out
        ours = run.with_deadline(order, rows)
        yield Case(
            starts_at=order.starts_at,
            rows=rows,
            can_be_met=max(best.completed.total(), ours.completed.total()) >= rows,
            is_met=ours.completed.total() == rows,
            was_on_track=ours.first_forecast <= order.finish_by if ours.first_forecast else None,
            # A late batch may move all the rest.
            moved=ours.completed_moved.total() + rows - ours.completed.total(),
            undone=undone,
            fewest=fewest,
            outcomes={"Plain batch lane": plain, "Flat out": flat_out, "With deadlines": ours},
        )


def _replay(run: Days, order: Order, flat_out: Collection[int], rows: int | None = None) -> Outcome:
    """What would come of going flat out in these slices. A fork leaves the run as it is."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    fork = context.Process(target=lambda: theirs.send(run.by_script(order, flat_out, rows)))
    fork.start()
    theirs.close()
    outcome = ours.recv()
    fork.join()
    return outcome


def _fewest_moved(run: Days, order: Order, undone: int, plain: Outcome, flat_out: Outcome) -> float:
    """The fewest rows to move, at the best rate of exchange that hindsight finds.

    A moved row gains less than one row, since it takes time that the batch lane would have had, at
    once or later. So two more schedules are played: flat out in just enough of the last slices, and
    in just enough of those in which a moved row gained the most. The best of the three counts. It
    profits from noise and keeps no time to spare, so it is likelier to be too low than too high.
    """
    gains = {n: flat_out.completed[n] - plain.completed[n] for n in range(SLICES)}

    def enough(slices: Iterable[int]) -> frozenset[int]:
        chosen: list[int] = []
        for number in slices:
            if sum(gains[each] for each in chosen) < undone:
                chosen.append(number)
        return frozenset(chosen)

    best = sorted(gains, key=lambda n: -gains[n] / max(1, flat_out.completed_moved[n]))
    schedules = {enough(reversed(gains)), enough(best)} - {frozenset(gains)}
    costs = [
        each.completed_moved.total() / gain
        for each in (flat_out, *(_replay(run, order, slices) for slices in schedules))
        if (gain := each.completed.total() - plain.completed.total()) > 0
    ]
    return undone * max(1.0, min(costs))


def least_shares(outcomes: list[Outcome]) -> list[float | None]:
    """What others got against their due, while they had a backlog and moved rows waited too.

    The first is for the worst-served tenant in the standard lane, who is due as much work as the
    moved rows. The second is for the batch lane, which is due a quarter of the standard lane's.
    """
    ratios: dict[Lane, list[float]] = {Lane.STANDARD: [], Lane.BATCH: []}
    for flow in {flow for each in outcomes for flow in each.contested if flow.tenant != TENANT}:
        work = sum((each.contested[flow] for each in outcomes), Counter[Flow]())
        lanes = {lane: sum(n for each, n in work.items() if each.lane is lane) for lane in Lane}
        if flow.lane is Lane.STANDARD and work[MOVED]:
            ratios[flow.lane].append(work[flow] / work[MOVED])
        elif flow.lane is Lane.BATCH and work[MOVED]:
            ratios[flow.lane].append(4 * lanes[Lane.BATCH] / lanes[Lane.STANDARD])
    return [min(each, default=None) for each in ratios.values()]


def _totals(found: list[Case]) -> dict[str, object]:
    moved, fewest = sum(each.moved for each in found), sum(each.fewest for each in found)
    return {
        "Deadlines": len(found),
        "The tenant's share can meet": sum(each.can_be_met for each in found),
        "Met in the plain batch lane": sum(not each.undone for each in found),
        "Met": sum(each.is_met for each in found),
        "First forecast was right": sum(each.was_on_track == each.is_met for each in found),
        "Rows": sum(each.rows for each in found),
        "Rows that the plain lane left undone": sum(each.undone for each in found),
        "Fewest to move, with hindsight": round(fewest),
        "Rows moved": moved,
        "Moved / fewest": round(moved / max(1, fewest), 2),
    }


def report(found: list[Case]) -> dict[str, Any]:
    columns = {
        "All": _totals(found),
        "Begun on the first day": _totals([each for each in found if each.starts_at < DAY_S]),
        "Later": _totals([each for each in found if each.starts_at >= DAY_S]),
    }
    rows = [(name, *(each[name] for each in columns.values())) for name in columns["All"]]
    console.print(table("Deadlines in the simulator", ["", *columns], rows))
    others = []
    for name in found[0].outcomes:
        outcomes = [each.outcomes[name] for each in found]
        waits = [seconds for each in outcomes for seconds in each.first_token_s]
        times = map(duration, (median(waits), quantiles(waits, n=100)[-1]))
        shares = ("-" if each is None else f"{each:.2f}" for each in least_shares(outcomes))
        others.append((name, *times, *shares))
    titles = ["", "Chat's first token, median", "99th percentile", "Standard / due", "Batch / due"]
    console.print(table("Everyone else", titles, others))
    return {"totals": columns, "others": others, "cases": [each[:-1] for each in found]}


async def deadlines(_: Rig) -> dict[str, Any]:
    return report([case for seed in _SEEDS for case in cases(seed, _DAYS)])
