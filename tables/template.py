"""A prompt with `{column}` in it, and how its names find a table's columns."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from ..schemas.errors import FatalError

_PART = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_PART_OF_FILE = re.compile(r"\{\{|\{([^{}]*)\}|\{|\}")
# What stands between the braces of an example, and is never a column's name.
_EXAMPLE = re.compile(r"""\s*(["'“”].*|\.\.\.\s*|…\s*)?|.*\n.*""", re.DOTALL)


def normalized(name: str) -> str:
    """A column's name without the differences of case and spacing that people do not see."""
    visible = "".join(c for c in name if unicodedata.category(c) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", visible).replace("_", " ").casefold().split())


def listed(header: Sequence[str]) -> str:
    """A header, for an error message."""
    return ", ".join(repr(each.strip()[:40]) for each in header[:30])


def find_columns(names: Sequence[str], header: Sequence[str]) -> dict[str, int]:
    """The index in `header` of the column that each name stands for."""
    found, places = dict[str, int](), defaultdict[str, list[int]](list)
    for at, each in enumerate(header):
        places[normalized(each)].append(at)
    for name in names:
        if not (alike := places[normalized(name)]):
            raise FatalError(f"there is no column {name!r}; the columns are {listed(header)}")
        exact = [at for at in alike if header[at].strip() == name.strip()]
        if len(exact or alike) > 1:
            numbers = " and ".join(str(at + 1) for at in (exact or alike)[:10])
            raise FatalError(f"{{{name}}} could be columns {numbers}; rename one of them")
        found[name] = (exact or alike)[0]
    return found


def _split(text: str) -> list[str]:
    """Splits a prompt into text, at the even places, and columns' names, at the odd ones."""
    parts, at = [""], 0
    for part in _PART.finditer(text):
        parts[-1] += text[at : part.start()]
        if part[1] is None:
            parts[-1] += part[0][0]
        else:
            parts += (part[1], "")
        at = part.end()
    parts[-1] += text[at:]
    return parts


def _split_file(text: str) -> list[str]:
    """Splits a prompt whose JSON stays as it is, so `}}` is an escape only if it closes a `{{`."""
    parts, at, opened = [""], 0, list[str]()
    while part := _PART_OF_FILE.search(text, at):
        parts[-1] += text[at : part.start()]
        at = part.end()
        if part[1] is not None and not _EXAMPLE.fullmatch(part[1]):
            parts += (part[1], "")
            continue
        parts[-1] += "{" if part[0] == "{{" else part[0]
        if part[0] in ("{", "{{"):
            opened.append(part[0])
        elif part[0] == "}" and opened and opened.pop() == "{{":
            at += text.startswith("}", at)
    parts[-1] += text[at:]
    return parts


class PromptTemplate:
    """A prompt in which each `{name}` stands for a row's cell in that column."""

    def __init__(self, text: str, is_from_file: bool = False) -> None:
        self._flag = "--prompt-file" if is_from_file else "--prompt"
        self._parts = _split_file(text) if is_from_file else _split(text)
        self.names = list(dict.fromkeys(self._parts[1::2]))
        if not self.names:
            raise FatalError(f"{self._flag} names no column; write one as {{column}}")

    def missing(self, header: Sequence[str]) -> list[str]:
        present = set(map(normalized, header)) - {""}
        return [name for name in self.names if normalized(name) not in present]

    def columns(self, header: Sequence[str]) -> dict[str, int]:
        """The index in `header` of each column that the prompt names."""
        if missing := self.missing(header):
            raise FatalError(
                f"{self._flag} names the column {{{missing[0]}}}, but the columns are "
                f"{listed(header)}; for a brace that is only text, write {{{{ or }}}}"
            )
        return find_columns(self.names, header)

    def fill(self, values: dict[str, str]) -> str:
        return "".join(values[part] if at % 2 else part for at, part in enumerate(self._parts))
