"""Reads a folder as a table, with a row for each file and the columns `path` and `text`."""

import os
import stat
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from ...schemas.errors import FatalError, first_line
from ...text.sandbox import Crashed, Sandbox, Stopped
from .. import PROGRESS_SUFFIX
from ..table import EMPTY, Cell, NumberedRow, Table
from .documents import Document, UnreadableDocument, read_document

# For each file.
CPU_S = 60
MEMORY_BYTES = 2 * 1024**3

# What Windows and macOS leave in folders, and their file managers hide.
_SYSTEM_NAMES = ("thumbs.db", "desktop.ini", "__macosx", "$recycle.bin", "icon\r")
# Lists what runs over a folder have written inside it, with a path on each line.
_OUTPUTS = ".fairlane-outputs"


def read_folder(
    folder: Path,
    left_out: Collection[Path] = (),
    show: Callable[[int, int], None] = lambda done, total: None,
) -> Table:
    """Reads the files in the order of their paths, each as its row is asked for.

    Hidden files, runs' outputs and their progress get no row, and nor does what is `left_out`.
    `show` is told how many files have been read, and of how many.
    """
    root, named = folder.resolve(), {each.resolve() for each in left_out}
    earlier = sorted(each for each in _outputs_in(root) - named if each.exists())
    try:
        paths = list(_walk(root, {*named, *earlier}))
    except OSError as error:
        raise FatalError(f"{folder} cannot be listed ({error.strerror})") from None
    problems, first_notes = {}, list[str]()
    if earlier:
        remark = f"left out as an earlier output, which {_OUTPUTS} lists"
        first_notes.append(_note(_shown(earlier[0].name), len(earlier) - 1, remark))
    notes = first_notes.copy()

    def rows() -> Iterator[NumberedRow]:
        counts, first = Counter[str](), dict[str, str]()
        with Sandbox(CPU_S, MEMORY_BYTES) as sandbox:
            for number, path in enumerate(paths, 1):
                show(number - 1, len(paths))
                name = _shown(path.relative_to(root).as_posix())
                try:
                    text, remark = _read(sandbox, path)
                except UnreadableDocument as error:
                    problems[number] = error.problem
                    yield number, [Cell(name), EMPTY]
                    continue
                if remark:
                    counts[remark] += 1
                    first.setdefault(remark, name)
                    notes[len(first_notes) :] = (
                        _note(first[e], n - 1, e) for e, n in counts.items()
                    )
                yield number, [Cell(name), Cell(text)]

    return Table(["path", "text"], rows(), notes=notes, problems=problems, is_folder=True)


def list_as_output(folder: Path, path: Path) -> None:
    """If `path` is inside the folder, keeps later runs from reading it as a document."""
    root, path = folder.resolve(), path.resolve()
    if path.is_relative_to(root) and path not in _outputs_in(root):
        # Only a subfolder may be writable.
        with suppress(OSError), (root / _OUTPUTS).open("ab") as file:
            file.write(os.fsencode(path.relative_to(root)) + b"\n")


def _outputs_in(root: Path) -> set[Path]:
    try:
        lines = (root / _OUTPUTS).read_bytes().splitlines()
    except OSError:
        return set()
    return {root / os.fsdecode(line) for line in lines if line}


def _note(first: str, others: int, remark: str) -> str:
    return f"{first} and {others:,} more: {remark}" if others else f"{first}: {remark}"


def _walk(folder: Path, left_out: set[Path]) -> Iterator[Path]:
    """All that is below a folder. A subfolder that cannot be listed stands for its contents."""
    names = set(os.listdir(folder))
    for name in sorted(names, key=lambda name: (_shown(name), name)):
        path = folder / name
        is_a_runs = name.endswith(PROGRESS_SUFFIX) or name + PROGRESS_SUFFIX in names
        # Word keeps a lock file, named with `~$`, beside each open document.
        is_hidden = name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES
        if is_a_runs or is_hidden or path in left_out:
            continue
        try:
            yield from _walk(path, left_out) if stat.S_ISDIR(path.lstat().st_mode) else (path,)
        except (OSError, RecursionError):
            yield path


def _shown(name: str) -> str:
    """A file's name as text, the same on every system. A byte that is not UTF-8 is spelt out."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _read(sandbox: Sandbox, path: Path) -> Document:
    code = "unreadable_file"
    try:
        if stat.S_ISREG(mode := path.stat().st_mode):
            return sandbox.call(read_document, path)
        if not stat.S_ISDIR(mode):
            why = "It is a pipe, a socket or a device, not a file."
        elif path.is_symlink():
            why = "It is a link to a folder, which is not followed."
        else:
            why = "It is a folder that cannot be listed."
    except OSError as error:
        why = f"The file cannot be opened: {error.strerror}."
    except Stopped as error:
        code = code if isinstance(error, Crashed) else "file_too_large"
        why = f"Reading the file {error}."
    except UnreadableDocument:
        raise
    except Exception as error:  # a parser fails in many ways, and must not stop the other files
        why = f"Reading the file failed ({first_line(error)})."
    raise UnreadableDocument(code, why)
