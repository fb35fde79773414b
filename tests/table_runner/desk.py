"""Whole runs in this process, on the scripted service."""

import csv

import pytest

from fairlane.table_runner.run import Run
from fairlane.table_runner.schedule import Schedule
from fairlane.table_runner.spec import RunSpec

from .scripted import ScriptedService


class Stopped(Exception):
    """Stands for Ctrl-C."""


def stop(*_):
    raise Stopped


class Desk:
    """A folder and a service to run reports with."""

    def __init__(self, folder):
        self.folder, self.service = folder, ScriptedService()
        self.digest = "digest.csv"

    def run(self, texts, output="out.csv", fresh=False, show=lambda _: None, times=(), **spec):
        """Runs texts, or pairs of a team and a text, and returns the prompts that were computed."""
        rows = [("", each) if isinstance(each, str) else each for each in texts]
        with (source := self.folder / "in.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("team", "text"), *rows])
        spec = RunSpec(**{"prompt": "{text}", "output_format": ".csv"} | spec)
        self.service.ran.clear()
        with Run(spec, source, self.folder / f"{output}.fairlane", fresh=fresh) as self.last:
            self.last.answer(self.service, show, Schedule(*times))
            self.summary = self.last.write(self.folder / output)
            if spec.reduce:
                self.reduction = self.last.reduce(self.service, show, self.folder / self.digest)
            self.last.finish()
        return self.service.prompts

    def interrupt(self, texts, rows_done, **how):
        self.service.is_paused = True
        with pytest.raises(Stopped):
            self.run(texts, show=stop, **how)
        self.service.work(rows_done)
        self.service.is_paused = False

    def rows(self, name="out.csv"):
        with (self.folder / name).open(newline="") as file:
            return list(csv.DictReader(file))

    def answers(self, name="out.csv"):
        return [row["answer"] for row in self.rows(name)]
