"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import json
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download

from ..schemas.errors import FatalError, first_line

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_INDEX = "model.safetensors.index.json"
_WEIGHT_FILES = ["model*.safetensors", _INDEX]


def locate(model: str, *, weights: bool) -> Path:
    """The model's folder. A cached copy is preferred, so that a restart never changes the model."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
            raise FatalError(f"--model {model}: there is no such folder")
        folder = _from_hub(model, weights)
    if missing := _missing(folder, weights):
        raise FatalError(f"--model {model} has no {missing}")
    return folder


def weight_files(folder: Path) -> list[Path]:
    """The files that hold the weights, whether or not they are present."""
    if not (folder / _INDEX).is_file():
        return [folder / "model.safetensors"]
    try:
        names = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
    except (ValueError, KeyError) as error:
        raise FatalError(f"cannot read {folder / _INDEX}: {first_line(error)}") from error
    return [folder / name for name in sorted(names)]


def _from_hub(model: str, weights: bool) -> Path:
    patterns = _SMALL_FILES + (_WEIGHT_FILES if weights else [])
    with suppress(OSError, ValueError):
        cached = Path(snapshot_download(model, allow_patterns=patterns, local_files_only=True))
        if not _missing(cached, weights):
            return cached
    try:
        return Path(snapshot_download(model, allow_patterns=patterns))
    except Exception as error:  # the hub's errors share no base class with its HTTP client's
        raise FatalError(
            f"--model {model} is not a folder, and the Hugging Face Hub did not provide it "
            f"({type(error).__name__})"
        ) from error


def _missing(folder: Path, weights: bool) -> str | None:
    needed = [folder / "config.json", folder / "tokenizer.json"]
    if weights:
        needed += weight_files(folder)
    return next((path.name for path in needed if not path.is_file()), None)
