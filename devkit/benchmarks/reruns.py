"""What `fairlane run` costs when most of its rows already have answers."""

import csv
import random
import shutil
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil

from ...bench.tables import table
from ...client import Client
from ...schemas.batches import MAX_ROWS
from ...table_runner.inputs import input_of, read_requests
from ...table_runner.models import served_models
from ...table_runner.progress import Progress
from ...table_runner.rounds import Round
from ...table_runner.spec import RunSpec
from ..processes import Server
from .engine.baseline import BASELINE
from .rig import Rig, chosen, console

_SPEC = RunSpec(prompt="Sum up this support ticket: {text}", max_tokens=16, output_format=".csv")
_WORDS = "my order parcel invoice app was is not late twice charged crashes since please".split()  # noqa: SIM905
# About 250 characters.
_TICKET_WORDS = 45


async def rerun(rig: Rig) -> dict[str, Any]:
    """A run in which one row in a hundred has changed, on the quick engine. Then one with none.

    The first night is not computed: every row gets a copy of one real result line. `BASELINE`, if
    set, computes the smaller table in full, for its peak memory.
    """
    result = {}
    with rig.fairlane(step_s=0.0) as (api, _), Client(api.url) as client:
        for name, rows in chosen({"100k": 100_000, "1m": 1_000_000}).items():
            folder = rig.folder / f"rerun-{name}"
            folder.mkdir()
            _write_tickets(folder, rows, edited_every=rows + 1)
            _measure(rig.command, folder, client, api.url, "--limit", 1)
            _seed(folder, client, api.url)
            _write_tickets(folder, rows, edited_every=100)
            for case in ("1% changed", "unchanged"):
                result[f"{name}, {case}"] = _measure(rig.command, folder, client, api.url)
            if BASELINE and name == "100k":
                shutil.rmtree(folder / "out.csv.fairlane")
                result[f"{name}, baseline"] = _measure(Path(BASELINE), folder, client, api.url)
            shutil.rmtree(folder)
    columns = ["Case", "Rows sent", "Seconds", "Of those, in batches", "CPU seconds", "Peak MB"]
    lines = [[name, *each.values()] for name, each in result.items()]
    console.print(table("A repeated `fairlane run`", columns, lines))
    return result


def _write_tickets(folder: Path, rows: int, edited_every: int) -> None:
    draw = random.Random(1)
    with (folder / "in.csv").open("w", newline="") as file:
        (writer := csv.writer(file)).writerow(["id", "text"])
        for n in range(1, rows + 1):
            text = " ".join(draw.choices(_WORDS, k=_TICKET_WORDS))
            writer.writerow([n, text if n % edited_every else f"{text} (edited)"])


def _seed(folder: Path, client: Client, url: str) -> None:
    """Stores answers as a run would: a batch at a time, and in no order within a batch."""
    source = folder / "in.csv"
    with closing(Progress(folder / "out.csv.fairlane")) as progress:
        real = msgspec.json.decode(progress.one("SELECT line FROM answers"))
        rows = Round(progress, 0, read_requests(input_of(_SPEC, source), source, None))
        rows.assign(served_models(client, url))
        for batch in rows.missing(MAX_ROWS):
            random.Random(1).shuffle(batch)
            rows.keep(
                [(m.key, m.model, msgspec.json.encode(real | {"custom_id": m.key})) for m in batch]
            )


def _measure(
    command: Path, folder: Path, client: Client, url: str, *flags: object
) -> dict[str, float]:
    def batches() -> dict[str, Any]:
        return {each["id"]: each for each in client.request("GET", "/v1/batches")["data"]}

    words = ["in.csv", "-o", "out.csv", "--prompt", _SPEC.prompt, "--max-tokens", _SPEC.max_tokens]
    before, began, cpu_s, peak = batches(), time.monotonic(), 0.0, 0
    with Server([command, "run", *words, "--url", url, *flags], folder) as run:
        process = psutil.Process(run.process.pid)
        while run.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                cpu_s, peak = sum(process.cpu_times()[:2]), max(peak, process.memory_info().rss)
            time.sleep(0.02)
        seconds = time.monotonic() - began
        assert run.process.poll() == 0, run.output
    made = [each for id, each in batches().items() if id not in before]
    # The service gives whole seconds.
    times = [each[name] for each in made for name in ("created_at", "completed_at")] or [0]
    return {
        "rows_sent": sum(each["request_counts"]["total"] for each in made),
        "seconds": round(seconds, 1),
        "in_batches_s": max(times) - min(times),
        "cpu_s": round(cpu_s, 1),
        "peak_mb": round(peak / 1e6),
    }
