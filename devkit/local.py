"""Helpers for running things on this machine."""

import os
import random
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from .forks import Fork

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fairlane"


def _own_ports() -> range:
    """Parallel tests get ranges of their own, since a port is chosen well before it is bound."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    return range(10_000 + worker, 30_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))


_PORTS = iter(random.sample(_own_ports(), len(_own_ports())))


def free_port() -> int:
    """Below the ports that outgoing connections take, so that it stays free through a restart."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free")


def require(program: str, package: str) -> None:
    """As root on Debian, installs it if it is missing."""
    if shutil.which(program):
        return
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        raise RuntimeError(f"`{program}` is missing; on Debian it is in the package {package}")
    subprocess.run(["apt-get", "update", "-qq"], check=True)
    subprocess.run(["apt-get", "install", "-qqy", package], check=True)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def stop(process: subprocess.Popen[bytes] | Fork, patience_s: float = 20) -> None:
    process.terminate()
    try:
        process.wait(patience_s)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
