"""A call in a child process ends within its limits, says which it met, and leaves no orphan."""

import contextlib
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from fairlane.text.sandbox import Crashed, OutOfMemory, OutOfTime, Sandbox

MEMORY_BYTES = 2**27


def test_a_child_serves_many_calls_and_threads_and_passes_errors_on():
    with Sandbox(10, MEMORY_BYTES) as sandbox, ThreadPoolExecutor(4) as threads:
        child = sandbox.call(os.getpid)
        assert list(threads.map(sandbox.call, [str] * 50, range(50))) == list(map(str, range(50)))
        with pytest.raises(ValueError, match="invalid literal"):
            sandbox.call(int, "x")
        assert sandbox.call(print, "noise") is None
        assert sandbox.call(os.getpid) == child != os.getpid()
        # One that went while it was idle is replaced.
        psutil.Process(child).kill()
        child = sandbox.call(os.getpid)
    assert not psutil.pid_exists(child)


@pytest.mark.parametrize(
    ("limits", "call", "error", "words"),
    [
        ({"cpu_s": 0.05}, (re.match, "(a+)+b", "a" * 99), OutOfTime, "0.05 s of CPU time"),
        ({"wall_s": 0.5}, (time.sleep, 99), OutOfTime, "more than 0.5 s"),
        ({}, (exec, "x = b'x' * 2**28; __import__('time').sleep(99)"), OutOfMemory, "128 MiB"),
        ({}, (os.abort,), Crashed, "Abort"),
    ],
)
def test_each_limit_has_its_error_and_the_next_call_works(limits, call, error, words):
    with Sandbox(**{"cpu_s": 10, "memory_bytes": MEMORY_BYTES} | limits) as sandbox:
        with pytest.raises(error, match=words):
            sandbox.call(*call)
        assert sandbox.call(abs, -1) == 1


def test_a_busy_child_goes_when_its_parent_is_killed_and_never_reruns_the_program(tmp_path):
    (program := tmp_path / "unguarded.py").write_text(
        "import os\n"
        "from fairlane.text.sandbox import Sandbox\n"
        "sandbox = Sandbox(999, 2**30)\n"
        "print(sandbox.call(os.getpid), flush=True)\n"
        "input()\n"
        "sandbox.call(exec, f'import os, time; os.kill({os.getpid()}, 9); time.sleep(999)')\n"
    )
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, program], stdin=pipe, stdout=pipe) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        assert parent.communicate(b"\n")[0] == b""
    with contextlib.suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
