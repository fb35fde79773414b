"""A prompt with `{column}` in it, and how its names find a table's columns."""

import re
import unicodedata
from collections.abc import Sequence

from ..schemas.errors import FatalError

_PART = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


def plain(name: str) -> str:
    """Without the differences of case and spacing that people do not see."""
    visible = "".join(c for c in name if unicodedata.category(c) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", visible).replace("_", " ").casefold().split())


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self.names = list(dict.fromkeys(m[1] for m in _PART.finditer(text) if m[1] is not None))
        if not self.names:
            raise FatalError("--prompt names no column; write one as {column}")

    def missing(self, header: Sequence[str]) -> list[str]:
        present = set(map(plain, header)) - {""}
        return [name for name in self.names if plain(name) not in present]

    def columns(self, header: Sequence[str]) -> dict[str, int]:
        """Where each name's column is."""
        if missing := self.missing(header):
            there = ", ".join(repr(each.strip()[:40]) for each in header[:30])
            raise FatalError(
                f"--prompt names the column {{{missing[0]}}}, but the columns are {there}; "
                "for a brace that is only text, write {{ or }}"
            )
        found: dict[str, int] = {}
        for name in self.names:
            alike = [at for at, each in enumerate(header) if plain(each) == plain(name)]
            exact = [at for at in alike if header[at].strip() == name.strip()]
            if len(exact or alike) > 1:
                numbers = " and ".join(str(at + 1) for at in exact or alike)
                raise FatalError(f"{{{name}}} could be columns {numbers}; rename one of them")
            found[name] = (exact or alike)[0]
        return found

    def fill(self, values: dict[str, str]) -> str:
        return _PART.sub(lambda m: m[0][0] if m[1] is None else values[m[1]], self._text)
