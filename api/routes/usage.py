"""Reports of usage, as JSON or CSV, and a tenant's own budget."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date
from typing import Annotated, Literal

import msgspec
from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.responses import StreamingResponse

from ...broker.control import Control
from ...broker.events import Events
from ...core.folds.usage import Counts, date_of, day_at, day_of
from ...schemas.bodies.accounts import Budget
from ...schemas.errors import BrokerUnavailable, invalid
from ...schemas.policy import Caller
from ..http.auth import Auth
from ..usage.book import UsageBook
from ..usage.budgets import Budgets
from ..usage.sheets import GROUPS, KEY_NAME, Row

_DEFAULT_DAYS = 30
_GROUPS = (*GROUPS, KEY_NAME)
_Day = Annotated[str | None, Query(description="YYYY-MM-DD in UTC, or Unix seconds. Included.")]
_Groups = Annotated[
    list[str] | None,
    Query(description=f"Any of {', '.join(_GROUPS)}, with commas. The default is tenant."),
]


class _Wanted:
    def __init__(
        self,
        start: _Day = None,
        end: _Day = None,
        group_by: _Groups = None,
        format: Literal["json", "csv"] | None = None,
    ) -> None:
        self.start, self.end, self.format = start, end, format
        names = ",".join(["tenant"] if group_by is None else group_by).split(",")
        self.group_by = list(dict.fromkeys(filter(None, map(str.strip, names))))


def add_usage_routes(
    app: FastAPI, auth: Auth, book: UsageBook, budgets: Budgets, events: Events, control: Control
) -> None:
    def key_names(caller: Caller) -> dict[str, str]:
        """The names that the caller may read. An earlier tenant of its name was another team."""
        own, is_admin = (caller.tenant, caller.generation), caller.settings.admin
        keys = control.keys.by_id.values()
        return {key.id: key.name for key in keys if is_admin or (key.tenant, key.generation) == own}

    async def answer(request: Request, wanted: _Wanted, tenant: str | None) -> Response:
        if not set(wanted.group_by) <= set(_GROUPS):
            raise invalid("group_by", f"`group_by` takes any of {', '.join(_GROUPS)}.")
        last = _day("end", wanted.end, day_at(events.status.now()))
        first = _day("start", wanted.start, max(0, last - _DEFAULT_DAYS + 1))
        if first > last:
            raise invalid("start", "`start` is after `end`.")
        if events.status.connected:
            # A job may just have ended on another replica.
            with suppress(BrokerUnavailable):
                await events.catch_up_all()
        names = key_names(auth.caller(request)) if KEY_NAME in wanted.group_by else {}
        rows = await book.report(range(first, last + 1), wanted.group_by, tenant, names)
        fields = [*wanted.group_by, *Counts._fields]
        accepts_csv = request.headers.get("accept", "").startswith("text/csv")
        if wanted.format == "csv" or (accepts_csv and not wanted.format):
            name = f"usage-{date_of(first)}-{date_of(last)}.csv"
            headers = {"Content-Disposition": f'attachment; filename="{name}"'}
            return StreamingResponse(_csv(fields, rows), headers=headers, media_type="text/csv")
        return StreamingResponse(_json(fields, rows, first, last), media_type="application/json")

    @app.get("/admin/usage", tags=["Operating"])
    async def all_usage(
        request: Request, wanted: Annotated[_Wanted, Depends()], tenant: str | None = None
    ) -> Response:
        """The jobs that ended on these days, and their tokens. By default, the last 30 days."""
        auth.require_admin(request)
        return await answer(request, wanted, tenant)

    @app.get("/v1/usage", tags=["Operating"])
    async def own_usage(request: Request, wanted: Annotated[_Wanted, Depends()]) -> Response:
        """The caller's tenant's jobs that ended on these days, and their tokens."""
        return await answer(request, wanted, auth.caller(request).tenant)

    @app.get("/v1/usage/budget", tags=["Operating"])
    async def own_budget(request: Request) -> Budget:
        """The caller's tenant's budget for this month, and how much of it is used."""
        tenant = auth.caller(request).tenant
        return budgets.report([tenant], events.status.now())[tenant]


def _day(name: str, text: str | None, default: int) -> int:
    if not text:
        return default
    # Eight digits are a date without its dashes.
    if re.fullmatch(r"0|[0-9]{9,11}(\.[0-9]+)?", text):
        return day_at(float(text))
    try:
        return day_of(date.fromisoformat(text))
    except ValueError:
        raise invalid(
            name, f"`{name}` must be a day such as 2026-03-31, or Unix seconds."
        ) from None


def _json(fields: Sequence[str], rows: Iterator[list[Row]], *days: int) -> Iterator[bytes]:
    start, end = map(date_of, days)
    yield f'{{"object":"list","start":"{start}","end":"{end}","data":['.encode()
    entry = msgspec.defstruct("Entry", fields, gc=False)
    for number, some in enumerate(rows):
        yield b"," * bool(number) + msgspec.json.encode([entry(*row) for row in some])[1:-1]
    yield b"]}"


def _csv(fields: Sequence[str], rows: Iterator[list[Row]]) -> Iterator[str]:
    yield ",".join(fields) + "\r\n"
    for some in rows:
        text = io.StringIO()
        csv.writer(text).writerows(map(_as_text, row) for row in some)
        yield text.getvalue()


def _as_text(cell: object) -> object:
    """A spreadsheet would take a name that begins with one of these for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell[0] in "=+-@\t\r" else cell
