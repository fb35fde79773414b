"""The checker that judges `make chaos`."""

import json
import os
import signal
import subprocess
from contextlib import suppress
from subprocess import PIPE

import pytest

from devkit.chaos.checker import Story, violations
from devkit.processes import DEVKIT


def chaos(folder, flags):
    command = [*DEVKIT, "chaos.run", "--folder", folder, "--lease-s", "5", *flags.split()]
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True, process_group=0) as run:
        try:
            output, errors = run.communicate()
        finally:
            # After a time-out, its brokers and servers would slow every test that follows.
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
    assert output, errors
    return run.returncode, json.loads(output)


@pytest.mark.slow
def test_a_short_run_breaks_no_promise(tmp_path):
    flags = "--jobs 60 --faults 1 --brokers 0 --workers 2 --only kill_worker"
    status, verdict = chaos(tmp_path, flags)
    assert (status, verdict["violations"]) == (0, {})


DONE = {
    "status": "completed",
    "result": {"choices": [{"text": "ab"}]},
    "usage": {"completion_tokens": 2},
    "error": None,
    "attempts": 1,
    "started_at": 1,
    "finished_at": 2,
}


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({}, None),
        ({"endings": []}, "was lost"),
        ({"ids": ["one", "two"]}, "two jobs"),
        ({"endings": [DONE, DONE | {"status": "cancelled"}]}, "two outcomes"),
        ({"endings": [DONE | {"status": "failed"}]}, "ended as failed"),
        ({"expected": "abc"}, "result differs"),
        ({"streamed": "a"}, "stream differs"),
        ({"streamed": "aa", "stream_was_whole": False}, "repeated or skipped"),
        ({"kind": "scheduled", "start_at": 1}, None),
        ({"kind": "scheduled", "start_at": 1.5}, "before its start_at"),
        ({"last_attempt_run": 2}, "started after"),
        ({"kind": "short_ttl", "endings": [DONE | {"status": "expired"}]}, "started after"),
    ],
)
def test_the_checker_sees_each_broken_promise(changes, complaint):
    story = {"kind": "stream", "body": {"max_tokens": 2}, "expected": "ab", "ids": ["one"]}
    story |= {"streamed": "ab", "stream_was_whole": True, "endings": [DONE, DONE]}
    found = list(violations(Story(**story | changes)))
    assert [complaint in each for each in found] == ([True] if complaint else [])
