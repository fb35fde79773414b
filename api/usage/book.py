"""All usage, from the job views and from the archive that it keeps of them."""

import asyncio
import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache

from ...broker.status import LogStatus
from ...core.folds.usage import DAYS_KEPT, day_at, days_of_month
from ...store.files import FileStore
from ...store.usage_archive import Columns, Page, UsageArchive
from ...store.view import JobView
from ...store.views import Views
from ..store_errors import store_refusal
from .sheets import Row, Sheet, Sheets

logger = logging.getLogger("fairlane.api")

_SYNC_EVERY_S = 30.0


@cache
def _source(model: str, partition_id: str) -> str:
    return hashlib.sha256(f"{model} {partition_id}".encode()).hexdigest()[:16]


class UsageBook:
    def __init__(self, views: Mapping[str, Views], files: FileStore, status: LogStatus) -> None:
        self._views = views
        self._status = status
        self._archive = UsageArchive(files)
        self._sheets = Sheets()
        self._archived: dict[Page, Sheet] = {}
        self._has_read_archive = False
        self._syncing = asyncio.Lock()
        # Each tenant's tokens on this month's pages of the archive.
        self._archived_tokens: dict[Page, Counter[str]] = {}

    async def run(self) -> None:
        is_failing = False
        while True:
            try:
                await self.sync()
                is_failing = False
            except OSError as error:
                if not is_failing:
                    logger.warning("cannot keep usage in the file store: %s", error)
                is_failing = True
            await asyncio.sleep(_SYNC_EVERY_S)

    async def sync(self) -> None:
        """Reads the archive's news, and writes the days of which this replica knows more."""
        async with self._syncing:
            now = self._status.now()
            self._archived, self._archived_tokens = await asyncio.to_thread(self._read, now)
            self._has_read_archive = True
            for model, view in list(self._followed()):
                await self._fill_gaps(view, _source(model, view.file.topic_id), day_at(now))
            for page, (model, view) in self._ahead().items():
                columns = Columns.of(model, view.state.usage.days[page.day].rows, view.next_offset)
                await asyncio.to_thread(self._archive.write, page, columns)

    async def report(
        self,
        days: range,
        group_by: Sequence[str],
        tenant: str | None,
        key_names: Mapping[str, str],
    ) -> Iterator[list[Row]]:
        """Each group's totals on these days. Reading them takes time, so do it on a thread."""
        if not self._has_read_archive:
            try:
                await self.sync()
            except OSError as error:
                raise store_refusal(error, "Usage cannot be read") from None
        ahead = {
            page: (model, dict(view.state.usage.days[page.day].rows))
            for page, (model, view) in self._ahead().items()
            if page.day in days
        }
        archived = {page: sheet for page, sheet in self._archived.items() if page.day in days}

        def rows() -> Iterator[list[Row]]:
            make = self._sheets.make
            fresh = {page: make(page.day, Columns.of(*each)) for page, each in ahead.items()}
            sheets = list((archived | fresh).values())
            yield from self._sheets.sum(sheets, group_by, tenant, key_names)

        return rows()

    def tokens_this_month(self, tenants: Iterable[str]) -> dict[str, int]:
        """Each tenant's input and output tokens in the jobs that have ended this month."""
        month, ahead = days_of_month(self._status.now()), self._ahead(or_level=True)
        days = {page: each for page, each in self._archived_tokens.items() if page.day in month}
        for page, (_, view) in ahead.items():
            if page.day in month:
                days[page] = view.state.usage.days[page.day].tokens_by_tenant
        return {tenant: sum(each[tenant] for each in days.values()) for tenant in tenants}

    async def _fill_gaps(self, view: JobView, source: str, today: int) -> None:
        """Has a view count on from the archive, if events were deleted before it read them.

        Otherwise its totals would stay below the archive's, and its new jobs would not show.
        """
        offsets: dict[int, int] = {}
        for day in {*view.state.usage.days, today}:
            sheet = self._archived.get(page := Page(day, source))
            if (
                sheet is None
                or (offset := sheet.next_offset or view.next_offset) > view.next_offset
            ):
                continue
            if view.state.usage.has_missed(day, sheet.jobs, offset):
                try:
                    columns = await asyncio.to_thread(self._archive.read, page, sheet.jobs)
                except FileNotFoundError:
                    continue
                view.rebase_usage(day, columns.rows(), offset)
            offsets[day] = offset
        view.state.usage.forget_archived(offsets)

    def _followed(self) -> Iterator[tuple[str, JobView]]:
        return ((m, view) for m, each in self._views.items() for view in each.followed.values())

    def _ahead(self, or_level: bool = False) -> dict[Page, tuple[str, JobView]]:
        """The days on which a view has counted more jobs than the archive, with its model."""
        found: dict[Page, tuple[str, JobView]] = {}
        for model, view in self._followed():
            source = _source(model, view.file.topic_id)
            for day, usage in view.state.usage.days.items():
                known = self._archived.get(page := Page(day, source))
                if known is None or usage.jobs + or_level > known.jobs:
                    found[page] = (model, view)
        return found

    def _read(self, now: float) -> tuple[dict[Page, Sheet], dict[Page, Counter[str]]]:
        sheets: dict[Page, Sheet] = {}
        for page, jobs in self._archive.tidy(day_at(now) - DAYS_KEPT).items():
            if known := self._archived.get(page):
                sheets[page] = known
            if not known or known.jobs < jobs:
                # Another replica may just have put a fuller one in its place.
                with suppress(FileNotFoundError):
                    sheets[page] = self._sheets.make(page.day, self._archive.read(page, jobs))
        month = days_of_month(now)
        tokens = {p: self._sheets.tokens_by_tenant(s) for p, s in sheets.items() if p.day in month}
        return sheets, tokens
