"""Benchmark results as tables for people."""

from collections.abc import Callable, Sequence
from itertools import groupby
from statistics import median
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from ..schemas.policy import OPEN_TENANT


def table(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> Table:
    """Cells are shown as they are, never read as markup."""
    result = Table(title=Text(title), box=box.SIMPLE_HEAD, title_justify="left", pad_edge=False)
    for index, column in enumerate(columns):
        result.add_column(Text(column), justify="right" if index else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text(str(cell)) for cell in row))
    return result


def spread(values: Sequence[float], form: str = ".1f") -> str:
    """The median, with the range when there are several."""
    middle = format(median(values), form)
    return middle if len(values) == 1 else f"{middle} ({min(values):{form}}-{max(values):{form}})"


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def mixed_table(results: dict[str, dict[str, Any]]) -> Table:
    """`results` maps each system's name to its `Mixed.summary()`."""
    names = [
        "First token, idle, median",
        "First token, under backlog, median",
        "First token, under backlog, slowest",
        "Time per token, idle, median",
        "Time per token, under backlog, median",
        "Chats under backlog",
        "Chat load",
        "Offline alone, tokens/s",
        "Offline with chat, share of that",
    ]
    columns = [_mixed_column(result) for result in results.values()]
    return table("Mixed", ["", *results], list(zip(names, *columns, strict=True)))


def _mixed_column(result: dict[str, Any]) -> list[str]:
    idle, loaded = result["idle"], result["under_backlog"]

    def against_idle(measure: str, pick: Callable[[list[float]], float]) -> str:
        if not loaded[measure]:
            return "-"
        value = pick(loaded[measure])
        return f"{duration(value)} ({value / median(idle[measure]):.2f}x)"

    alone = result["offline_alone_tokens_per_s"]
    return [
        duration(median(idle["first_token_s"])),
        against_idle("first_token_s", median),
        against_idle("first_token_s", max),
        duration(median(idle["per_token_s"])),
        against_idle("per_token_s", median),
        str(len(loaded["first_token_s"])),
        format(median(result["chat_load"]), ".1%"),
        spread(alone, ".0f"),
        spread(ratios(result["offline_with_chat_tokens_per_s"], alone), ".0%"),
    ]


def simulation_table(report: dict[str, Any]) -> Table:
    most = "up to " if "scaling" in report else ""
    title = (
        f"Workers: {most}{report['workers']}, {report['busy']:.1%} busy, "
        f"{report['claims_lost']:.1%} of claims lost to races"
    )
    rows = [
        (
            flow["lane"] + ("" if flow["tenant"] == OPEN_TENANT else f" {flow['tenant']}"),
            *(flow[key] for key in ("accepted", "refused", "completed")),
            flow["expired"] + flow["failed"],
            format(flow["share"], ".1%"),
            *(duration(s) if (s := flow[f"first_token_p{p}_s"]) else "-" for p in (50, 99)),
        )
        for flow in report["flows"]
    ]
    columns = [
        "",
        "Taken",
        "Refused",
        "Done",
        "Expired\nor shed",
        "Share",
        "First token\np50",
        "p99",
    ]
    return table(title, columns, rows)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.{1 if seconds < 0.1 else 0}f} ms"


def scaling_table(samples: list[dict[str, int]]) -> Table:
    """A row for each stretch in which the fleet kept its size."""
    rows = []
    for workers, stretch in groupby(samples, key=lambda each: each["workers"]):
        at_s, needed, waiting = zip(
            *((s["at_s"], s["needed"], s["waiting"]) for s in stretch), strict=True
        )
        rows.append((f"{at_s[0]} s", workers, spread(needed, ".0f"), max(waiting)))
    return table("Scaling", ["From", "Workers", "Needed", "Most waiting"], rows)
