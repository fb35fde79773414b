"""Servers as real processes on loopback, for the tests and the benchmarks."""

import os
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from .forks import Fork
from .local import free_port, stop

FAIRLANE = Path(sys.executable).with_name("fairlane")
DEVKIT = [sys.executable, "-P", str(Path(__file__).with_name("__main__.py"))]
QUICK = [*DEVKIT, "quick"]
CLOCKED = [*DEVKIT, "clocked"]


def environment(additions: dict[str, str] | None = None) -> dict[str, str]:
    """Without the settings of whoever runs the tests."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("FAIRLANE_")}
    return inherited | (additions or {})


class Server:
    process: subprocess.Popen[bytes] | Fork

    def __init__(
        self,
        command: Sequence[object],
        folder: Path,
        env: dict[str, str] | None = None,
        forked: bool = False,
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._output = folder / f"output-{time.monotonic_ns()}.log"
        args, env = list(map(str, command)), environment(env)
        with self._output.open("wb") as sink:
            if forked:
                streams = [Path(os.devnull), self._output, self._output]
                self.process = Fork(args, folder, env, streams)
            else:
                self.process = subprocess.Popen(
                    args, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def output(self) -> str:
        return self._output.read_text(errors="replace")

    def stop(self) -> None:
        stop(self.process)

    def wait_until(self, ready: Callable[[], bool], patience_s: float = 180) -> Self:
        deadline = time.monotonic() + patience_s
        while not ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"{self.process.args} did not come up:\n{self.output[-3000:]}")
            time.sleep(0.05)
        return self


class Fairlane(Server):
    """`fairlane serve`, `api` or `worker`, with `folder` as its working directory."""

    def __init__(
        self,
        role: str,
        *flags: object,
        folder: Path,
        program: Sequence[object] = (FAIRLANE,),
        env: dict[str, str] | None = None,
        forked: bool = False,
    ) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._sign = "is ready: " if role == "worker" else "is ready on"
        where = [] if role == "worker" else ["--port", port]
        super().__init__([*program, role, *where, *flags], folder, env, forked)

    @property
    def is_ready(self) -> bool:
        return self._sign in self.output

    def ready(self) -> Self:
        return self.wait_until(lambda: self.is_ready)


def answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False
