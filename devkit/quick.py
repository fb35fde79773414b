"""The `fairlane` command with the quick engine. QUICK_FENCING=off breaks it, for the checker."""

import os

from ..cli import main as cli
from ..core import fold
from ..engine.process import client
from ..schemas import wire
from .processes import DEVKIT


def _switch_fencing_off() -> None:
    is_valid = fold._is_valid

    def trusting(job: fold.JobState, event: wire.Event, at: float) -> bool:
        return isinstance(event, wire.Output | wire.Completed) or is_valid(job, event, at)

    fold._is_valid = trusting


def main() -> None:
    client.COMMAND = [*DEVKIT, "quick_engine"]
    if os.environ.get("QUICK_FENCING") == "off":
        _switch_fencing_off()
    cli.main()
