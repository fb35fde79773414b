"""Where tables are read and written: in temporary folders, by a few child processes."""

import asyncio
import errno
import logging
import re
import resource
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

from ...schemas.errors import FatalError, Refusal, first_line
from ...store.text_files import UnreadableText
from ...text.sandbox import OutOfMemory, OutOfTime, Sandbox

logger = logging.getLogger("fairlane.reports")

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")

_CHILDREN, _CHILDREN_PER_TENANT = 3, 2
_FOLDERS_PER_TENANT = 8
_MAX_WRITTEN_BYTES = 2 * 2**30
# A child that has worked for longer may hold much memory, and is not kept for the next call.
_BRIEF_S = 3.0

# The library's messages name the flags of `fairlane run`.
_FLAG = re.compile(r"--(prompt)(?:-file)?\b|--(sheet|header-line|max-tokens|schema)\b")


class TooLarge(FatalError):
    """A table is past one of the limits on a report."""


class Limits(NamedTuple):
    cpu_s: float
    memory_bytes: int


READING = Limits(cpu_s=60, memory_bytes=384 * 2**20)
# Well above those for reading, so that a report that could be started can be downloaded.
WRITING = Limits(cpu_s=300, memory_bytes=512 * 2**20)


class Children:
    """An API replica's child processes. A tenant never has all of them."""

    def __init__(self) -> None:
        self._places = asyncio.Semaphore(_CHILDREN)
        self._own_places = WeakValueDictionary[str, asyncio.Semaphore]()
        self._idle: dict[Limits, Sandbox] = {}

    @asynccontextmanager
    async def lend(self, tenant: str, limits: Limits) -> AsyncIterator[Sandbox]:
        own = self._own_places.setdefault(tenant, asyncio.Semaphore(_CHILDREN_PER_TENANT))
        async with own, self._places:
            child = self._idle.pop(limits, None) or Sandbox(*limits, setup=_bound_files)
            began, is_done = time.monotonic(), False
            try:
                yield child
                is_done = True
            except FatalError:
                is_done = True
                raise
            finally:
                if is_done and time.monotonic() - began < _BRIEF_S and limits not in self._idle:
                    self._idle[limits] = child
                else:
                    await asyncio.to_thread(child.close)


@dataclass(frozen=True)
class Workspace:
    """One request's temporary folder."""

    folder: Path
    tenant: str
    children: Children

    async def call(
        self, limits: Limits, task: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """Runs a function in a child process, which ends if this is cancelled. Raises `Refusal`."""
        try:
            async with self.children.lend(self.tenant, limits) as child:
                return await asyncio.to_thread(
                    child.call, _run, self.folder, partial(task, *arguments)
                )
        except Exception as error:
            raise refusal_of(error) from None


class Workspaces:
    def __init__(self) -> None:
        self._children = Children()
        self._open = Counter[str]()

    @asynccontextmanager
    async def open(self, tenant: str) -> AsyncIterator[Workspace]:
        if self._open[tenant] >= _FOLDERS_PER_TENANT:
            message = f"This tenant may work on {_FOLDERS_PER_TENANT} tables at once on one server."
            raise Refusal(429, "throttled", message, reason="tables", retry_after_s=2)
        try:
            folder = tempfile.TemporaryDirectory(prefix="fairlane-", ignore_cleanup_errors=True)
        except OSError as error:
            raise refusal_of(error) from None
        self._open[tenant] += 1
        try:
            yield Workspace(Path(folder.name), tenant, self._children)
        finally:
            self._open -= Counter([tenant])
            await asyncio.to_thread(folder.cleanup)


def refusal_of(error: Exception) -> Refusal:
    """What a client is told when the work on its table fails."""
    match error:
        case TooLarge():
            return _too_large(str(error))
        case OutOfTime() | OutOfMemory():
            return _too_large(f"Working on the table {error}.")
        case OSError(errno=errno.EFBIG):
            return _too_large(f"Unpacked, the table is above {_MAX_WRITTEN_BYTES // 2**30} GiB.")
        case OSError():
            message = f"This server cannot use its temporary folder: {error.strerror}."
            return Refusal(503, "disk_full", message, retry_after_s=5)
        case FatalError():
            return _bad_input(str(error))
        case _:
            # Its words may quote a cell.
            logger.error("the work on a table failed with %s", type(error).__name__)
            return _bad_input(f"the table could not be read: {first_line(error)}")


def _bad_input(problem: str) -> Refusal:
    """Words a library's message as the routes do, with fields in the place of flags."""

    def field(flag: re.Match[str]) -> str:
        return (flag[1] or flag[2]).replace("-", "_")

    text = _FLAG.sub(lambda flag: "the prompt" if flag[1] else f"`{field(flag)}`", problem)
    text = re.sub(r"^it\b", "the file", text).rstrip(".")
    param = field(flag) if (flag := _FLAG.search(problem)) else "file_id"
    code = "invalid_table" if param == "file_id" else "invalid_request"
    return Refusal(400, code, f"{text[:1].upper()}{text[1:]}.", param=param)


def _too_large(problem: str) -> Refusal:
    message = f"{problem} Split it, or use `fairlane run`."
    return Refusal(413, "table_too_large", message, param="file_id")


def _run(folder: Path, work: Callable[[], _Result]) -> _Result:
    """Runs in the child, whose temporary files go with the folder even if it is killed."""
    tempfile.tempdir = str(folder)
    try:
        return work()
    except (FatalError, UnreadableText) as error:
        # An error of a reader's own class would make the API import that reader.
        raise (TooLarge if isinstance(error, TooLarge) else FatalError)(str(error)) from None


def _bound_files() -> None:
    resource.setrlimit(resource.RLIMIT_FSIZE, (_MAX_WRITTEN_BYTES, _MAX_WRITTEN_BYTES))
