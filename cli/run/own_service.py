"""A `fairlane serve` that lives as long as one `fairlane run`."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...schemas.errors import FatalError

# Of the FAIRLANE_* variables, these would tie it to some other deployment.
_NOT_INHERITED = re.compile(
    r"FAIRLANE_(KAFKA.*|CONFIG|FILES_URL|HOST|LOG_FORMAT|SERVED_MODEL_NAME)"
)

_DATA, _LOG = "service", "service.log"

_PROGRAM = """
from fairlane.cli import main, siblings
siblings.stop_with_parent()
main.main()
"""


@contextmanager
def own_service(folder: Path, model_flags: list[str], role: str = "serve") -> Iterator[str]:
    """Starts a service and yields its URL. Its state stays in `folder`, for the next start."""
    log = folder / _LOG
    flags = [*model_flags, "--port", "0", "--data-dir", str(folder / _DATA)]
    env = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    with log.open("wb") as sink:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, role, *flags],
            env=env,
            stdin=subprocess.PIPE,
            stdout=sink,
            stderr=sink,
            start_new_session=True,
        )
    try:
        while not (ready := re.search(r"is ready on (\S+)", log.read_text(errors="replace"))):
            if process.poll() is not None:
                last = (log.read_text(errors="replace") or "it exited").splitlines()[-1]
                raise FatalError(last.removeprefix("error: "))
            time.sleep(0.1)
        yield ready[1]
    finally:
        process.terminate()
        process.communicate()


def delete_state(folder: Path) -> None:
    """Deletes what a stopped service has kept, which holds every prompt that it ran."""
    shutil.rmtree(folder / _DATA, ignore_errors=True)
    (folder / _LOG).unlink(missing_ok=True)
