"""Compiles the kernels for this very CPU and loads them.

They are built at start-up, in a few seconds, rather than shipped: the wheel stays pure Python, and
the code uses whatever vector width the machine has.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_void_p
from pathlib import Path

import torch

from ....schemas.errors import first_line
from ...models.runner import Unavailable

FOLDER = Path(__file__).parent
FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-pthread"]

# The values of threads.h's `Outcome`.
_DONE, _INTERRUPTED, _OUT_OF_MEMORY = range(3)


class Kernels:
    """The compiled library."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.fairlane_run.argtypes = (c_void_p, c_void_p, ctypes.c_int)
        # How many floats a vector holds.
        self.lanes: int = self._library.fairlane_lanes()

    def run(self, task: str, arguments: ctypes.Structure) -> bool:
        """Calls `fairlane_<task>` on as many threads as torch has. False if it was interrupted."""
        function = getattr(self._library, f"fairlane_{task}")
        threads = torch.get_num_threads()
        outcome = self._library.fairlane_run(function, ctypes.byref(arguments), threads)
        if outcome == _OUT_OF_MEMORY:
            raise MemoryError("no memory is left for the step's activations")
        return outcome == _DONE

    @contextmanager
    def exactly(self) -> Iterator[None]:
        """A context in which the inputs of 4-bit weights keep about the precision of fp32."""
        flag = ctypes.c_int.in_dll(self._library, "fairlane_is_exact")
        flag.value = 1
        try:
            yield
        finally:
            flag.value = 0


def compiler(target: str = "native") -> list[str]:
    """The command that compiles for a CPU, which `target` names as the compiler does."""
    # On Arm, only -mcpu turns on all that the CPU has.
    option = "-mcpu" if platform.machine() in ("arm64", "aarch64") else "-march"
    return [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS, f"{option}={target}"]


def load_kernels(target: str = "native") -> Kernels:
    command = compiler(target)
    try:
        # The predefined macros name the compiler and every instruction set that it will use.
        digest = hashlib.sha256(_run([*command, "-dM", "-E", "-x", "c", os.devnull]))
        for source in sorted(FOLDER.glob("*.[ch]")):
            digest.update(source.read_bytes())
        library = _cache_folder() / f"kernels-{digest.hexdigest()[:16]}.so"
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
                built, source = Path(scratch) / library.name, FOLDER / "kernels.c"
                _run([*command, "-shared", "-fPIC", str(source), "-o", str(built), "-lm"])
                built.replace(library)
        return Kernels(library)
    except OSError as error:
        raise Unavailable(f"they need a C compiler ({first_line(error)})") from error


def _cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fairlane"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        raise OSError(next((line for line in lines if "error" in line), "the compiler failed"))
    return done.stdout
