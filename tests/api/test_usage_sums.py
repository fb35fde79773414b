"""Sums of usage, against the plain way of making them."""

import asyncio
import itertools
import random
from collections import defaultdict

import pytest

from fairlane.api.usage.book import UsageBook
from fairlane.api.usage.sheets import GROUPS, Sheets
from fairlane.broker.status import LogStatus
from fairlane.core.folds.usage import Account, Counts, date_of, day_at
from fairlane.schemas import wire
from fairlane.store.files import FileStore
from fairlane.store.usage_archive import Columns, Page, UsageArchive
from fairlane.store.views import Views

from ..builders import accepted, view_keeper


def test_every_grouping_gives_the_plain_sums_in_order():
    draw, sheets, made, rows = random.Random(1), Sheets(), [], []
    for day, model in itertools.product((20_001, 19_999, 20_000), "nm"):
        accounts = itertools.product("zéab", ("k", ""), ("standard", "batch"))
        counts = {
            Account(*each): Counts(*(draw.randrange(1, 10**12) for _ in range(4)))
            for each in draw.sample(list(accounts), 9)
        }
        made.append(sheets.make(day, Columns.of(model, counts)))
        rest = {"model": model, "day": str(date_of(day))}
        rows += [(account._asdict() | rest, each) for account, each in counts.items()]
    for size, tenant in itertools.product((0, 1, 2, 5), (None, "é", "nobody")):
        for group_by in itertools.permutations(GROUPS, size):
            groups = defaultdict(list)
            for names, counts in rows:
                if tenant in (None, names["tenant"]):
                    groups[tuple(names[each] for each in group_by)].append(counts)
            assert list(itertools.chain(*sheets.sum(made, group_by, tenant))) == [
                (*(name or None for name in names), *map(sum, zip(*groups[names], strict=True)))
                for names in sorted(groups)
            ]


def test_the_archive_keeps_each_day_s_fullest_file_until_it_is_too_old(tmp_path):
    archive = UsageArchive(FileStore(str(tmp_path)))
    for day, jobs in ((5, 1), (6, 9), (6, 10), (6, 2)):
        archive.write(Page(day, "s"), Columns.of("m", {Account("t", "", "batch"): Counts(jobs)}))
    assert archive.tidy(first_day=6) == {Page(6, "s"): 10}
    (kept,) = (tmp_path / "usage").iterdir()
    assert (kept.name, kept.read_text()) == (
        "6.s.10.v1.json",
        '{"model":"m","tenant":["t"],"key":[""],"lane":["batch"],"jobs":[10],'
        '"input_tokens":[0],"cached_tokens":[0],"output_tokens":[0]}',
    )


@pytest.mark.parametrize("first_kept", [0, 2, 5], ids=["none", "some", "all"])
@pytest.mark.parametrize("is_from_0_1", [False, True])
def test_usage_counts_on_when_events_were_deleted_before_a_new_view_read_them(
    tmp_path, first_kept, is_from_0_1
):
    files, status = FileStore(str(tmp_path)), LogStatus()
    noon = (day_at(status.now()) + 0.5) * 86400
    status.now = lambda: noon

    def replica(name, start):
        keeper = view_keeper(tmp_path, name, views := Views())
        keeper.open(0, False).resume("topic", start, 99)
        keeper.attach(0)
        return views[0], UsageBook({"m": views}, files, status)

    def fold(view, offsets):
        for n in offsets:
            id = f"job{n}"
            view.apply(
                n, noon, [accepted(id, at=noon), wire.Started(id, 1, "w"), wire.Cancelled(id, "")]
            )

    view, book = replica("old", 0)
    fold(view, range(5))
    asyncio.run(book.sync())
    if is_from_0_1:
        (path,) = tmp_path.glob("usage/*")
        path.write_text(path.read_text().replace(',"next_offset":5', ""))
    # The old replica dies before it has archived a sixth job. That release's files cannot show it.
    end = 5 if is_from_0_1 else 6
    view, book = replica("new", first_kept)
    fold(view, range(first_kept, end))
    for jobs in (end, end + 1, end + 2):
        asyncio.run(book.sync())
        assert book.tokens_this_month(["a"])["a"] == 10 * jobs
        fold(view, [jobs])
        assert book.tokens_this_month(["a"])["a"] == 10 * (jobs + 1)
    view.close()
    assert replica("new", first_kept)[1].tokens_this_month(["a"]) == {"a": 10 * (end + 3)}
