"""Cuts a list of answers into chunks that fit, at places that stay put when the list changes.

Filling each chunk to the brim would move every later boundary when one answer is added, and the
next run could reuse nothing. So each answer has a rank, which is a hash of its row's request. A
stretch that does not fit is cut before its lowest-ranked answer, and so on within each side. A new
row then usually changes only the chunk that it falls in.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple


class Item(NamedTuple):
    """A row's answer, or what an earlier round made of several."""

    rank: str
    text: str


def chunks(
    items: Sequence[Item], fits: Callable[[Sequence[Item]], bool], least: int, margin_chars: int
) -> Iterator[Sequence[Item]]:
    """Consecutive chunks. One of `least` items or fewer is not cut, even if it does not fit.

    Cuts keep `margin_chars` from the ends of a stretch where they can, so that no chunk is tiny.
    """
    starts = [0, *accumulate(len(each.text) for each in items)]
    stretches = [(0, len(items))]
    while stretches:
        first, end = stretches.pop()
        if end - first <= least or fits(items[first:end]):
            yield items[first:end]
            continue
        margin = min(margin_chars, (starts[end] - starts[first]) // 3)
        low = bisect_left(starts, starts[first] + margin, first + 1, end - 1)
        high = bisect_right(starts, starts[end] - margin, low + 1, end)
        # Rows with one prompt have one rank.
        _, _, cut = min((items[at].rank, abs(2 * at - first - end), at) for at in range(low, high))
        stretches += (cut, end), (first, cut)
