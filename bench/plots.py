"""Benchmark results as pictures."""

from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from .tables import duration

_IDLE, _LOADED = "#8d99a6", "#1464b4"


def plot_mixed(results: dict[str, dict[str, Any]], path: Path) -> None:
    """`results` maps each system's name to its `Mixed.summary()`."""
    figure = Figure(figsize=(12, 1.7 + 0.75 * len(results)), layout="constrained")
    first, per_token, offline = figure.subplots(1, 3, sharey=True)
    _dots(first, results, "first_token_s", "Chat: time to first token")
    _dots(per_token, results, "per_token_s", "Chat: time per token")
    for row, result in enumerate(results.values()):
        for key, shift, colour in (("alone", -0.18, _IDLE), ("with_chat", 0.18, _LOADED)):
            rate = median(result[f"offline_{key}_tokens_per_s"])
            bar = offline.barh(row + shift, rate, height=0.32, color=colour)
            offline.bar_label(bar, fmt="%.0f", padding=3)
    offline.set_title("Offline: output tokens a second", loc="left")
    offline.margins(x=0.12)
    first.set_yticks(range(len(results)), [name.replace("$", r"\$") for name in results])
    first.set_ylim(len(results) - 0.45, -0.65)
    handles = first.collections[:2]
    labels = ["each kind of work alone", "chat and offline together"]
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    _save(figure, path)


def plot_rates(title: str, rates: list[float], path: Path) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(
        axes.bar([str(n + 1) for n in range(len(rates))], rates, color=_LOADED), fmt="%.0f"
    )
    axes.set(xlabel="round", ylabel="output tokens a second")
    axes.set_title(title, loc="left")
    _save(figure, path)


def _dots(axes: Axes, results: dict[str, dict[str, Any]], measure: str, title: str) -> None:
    for row, result in enumerate(results.values()):
        for key, shift, colour in (("idle", -0.18, _IDLE), ("under_backlog", 0.18, _LOADED)):
            values = result[key][measure]
            axes.scatter(values, [row + shift] * len(values), s=22, color=colour, alpha=0.6, lw=0)
            if values:
                place = (max(values), row + shift)
                label = f"median {duration(median(values))}"
                axes.annotate(label, place, (7, 0), textcoords="offset points", va="center", size=8)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.set_xlim(min(low, high / 10), high * max(2.0, (high / low) ** 0.35))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda s, _: duration(s).replace(".0", "")))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_title(title, loc="left")


def _save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
