"""The `fairlane` command, as a user types it."""

import os
import subprocess
import tempfile
from pathlib import Path

from devkit.forks import Fork
from devkit.processes import FAIRLANE


def fairlane(folder, *words, input="", **variables):
    with tempfile.TemporaryDirectory() as scratch:
        streams = [Path(scratch, name) for name in ("input", "output", "errors")]
        streams[0].write_text(input)
        process = Fork(list(map(str, [FAIRLANE, *words])), folder, os.environ | variables, streams)
        try:
            status = process.wait()
        finally:
            process.kill()
        return subprocess.CompletedProcess(process.args, status, *map(Path.read_text, streams[1:]))
