"""Calls functions in a child process, for work on users' input that may hang, swell or crash.

The child is a fresh interpreter, so it is safe to start from any thread, and it never imports the
caller's main program. It guards against accidents, and is no security boundary.

The child's own timers enforce the time limits, since an unhandled signal ends even native code.
The caller watches its memory, since macOS does not enforce the kernel's limits on that.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self, TypeVar, TypeVarTuple

import psutil

from ..schemas.errors import first_line

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_IDLE_S = 600
_WATCH_S = 0.02


class Stopped(Exception):
    """A call ended without a result. The message completes a sentence such as "Reading it ..."."""


class OutOfTime(Stopped):
    pass


class OutOfMemory(Stopped):
    pass


class Crashed(Stopped):
    pass


class Sandbox:
    """A child process that runs one call at a time, each within the same limits.

    It starts at the first call, and again after a call that ended it. It exits when it is closed,
    when its parent dies, and when it has long been idle.
    """

    def __init__(
        self,
        cpu_s: float,
        memory_bytes: int,
        wall_s: float = 600,
        setup: Callable[[], object] | None = None,
    ) -> None:
        """`wall_s` is for a call that waits. Each child first calls `setup`, within only that."""
        self._cpu_s, self._memory_bytes, self._wall_s = cpu_s, memory_bytes, wall_s
        self._setup = setup
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._lock = threading.RLock()

    def call(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Returns what the function returns, or raises what it raises, or `Stopped`. Blocks.

        The function must be importable, and its arguments and result must pickle.
        """
        with self._lock:
            if self._child:
                # It may have gone while it was idle, which is not this call's doing.
                with suppress(Stopped):
                    self._exchange(self._wall_s, int, ())
            if not self._child:
                self._start()
            return self._exchange(self._cpu_s, function, arguments)

    def close(self) -> None:
        """Ends the child. A call that another thread is making raises `Crashed`."""
        if child := self._child:
            child[0].kill()
        with self._lock:
            if child := self._child:
                (process, connection), self._child = child, None
                process.kill()
                process.communicate()
                connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        ours, theirs = Pipe()
        with theirs:
            program = f"from {__name__} import _serve; _serve({theirs.fileno()})"
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                # Ctrl-C is for the parent to handle.
                start_new_session=True,
            )
        self._child = (process, ours)
        if self._setup:
            try:
                self._exchange(self._wall_s, _discarding, (self._setup,))
            except BaseException:
                self.close()
                raise

    def _exchange(self, cpu_s: float, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        assert self._child
        process, connection = self._child
        request = pickle.dumps((cpu_s, self._wall_s, pickle.dumps((function, arguments))))
        too_large = OutOfMemory(f"needs more than {self._memory_bytes / 2**20:,.0f} MiB of memory")
        try:
            connection.send_bytes(request)
            while not connection.poll(_WATCH_S):
                if psutil.Process(process.pid).memory_info().rss > self._memory_bytes:
                    raise too_large
            result, error = connection.recv()
        except (EOFError, OSError, psutil.Error):
            self.close()
            raise self._why_it_ended(process.returncode) from None
        except BaseException:
            self.close()
            raise
        if error:
            raise too_large if isinstance(error, MemoryError) else error
        return result

    def _why_it_ended(self, code: int) -> Stopped:
        if code == -signal.SIGPROF:
            return OutOfTime(f"takes more than {self._cpu_s:g} s of CPU time")
        if code == -signal.SIGALRM:
            return OutOfTime(f"takes more than {self._wall_s:g} s")
        return Crashed(f"crashed ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})")


def _discarding(function: Callable[[], object]) -> None:
    function()


def _serve(descriptor: int) -> None:
    """The child's loop."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    while connection.poll(_IDLE_S):
        cpu_s, wall_s, call = connection.recv()
        signal.setitimer(signal.ITIMER_REAL, wall_s)
        try:
            # This imports the function's module, which is not charged to the call.
            function, arguments = pickle.loads(call)
            signal.setitimer(signal.ITIMER_PROF, cpu_s)
            response = pickle.dumps((function(*arguments), None))
        except Exception as error:
            response = _pickled(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send_bytes(response)


def _pickled(error: Exception) -> bytes:
    try:
        pickle.loads(response := pickle.dumps((None, error)))
    except Exception:  # a class whose constructor has arguments of its own does not come back
        return pickle.dumps((None, Crashed(f"failed ({first_line(error)})")))
    return response


def _exit_with_parent() -> None:
    """Waits for the end of standard input, which only the parent holds open."""
    os.read(0, 1)
    os._exit(1)
