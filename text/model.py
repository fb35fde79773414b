"""All that is known of a model without its weights."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ..schemas.errors import FatalError, first_line
from ..schemas.wire import Fingerprint
from .grammar_check import GrammarCheck
from .hub import weight_files
from .spelling import Spelling
from .template import ChatTemplate

_WEIGHT_SAMPLES = 64
_SAMPLE_BYTES = 16 * 1024


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    tokenizer: Tokenizer
    template: ChatTemplate | None
    fingerprint: Fingerprint
    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    # The model's generation_config.json.
    defaults: dict[str, Any]
    spelling: Spelling
    grammar_check: GrammarCheck


def load_model(folder: Path, name: str, max_model_len: int | None = None) -> Model:
    config = _read_json(folder / "config.json")
    text_config = config.get("text_config") or config
    defaults = _read_json(folder / "generation_config.json")
    settings = _read_json(folder / "special_tokens_map.json")
    settings |= _read_json(folder / "tokenizer_config.json")
    special = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    try:
        tokenizer_json = (folder / "tokenizer.json").read_text("utf-8-sig")
        tokenizer = Tokenizer.from_str(tokenizer_json)
        source = _template_source(folder, settings)
        template = ChatTemplate(source, special) if source else None
    except Exception as error:  # tokenizers raises plain Exception
        raise FatalError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()

    context = text_config.get("max_position_embeddings") or text_config.get("n_positions")
    if not (max_model_len := max_model_len or context):
        raise FatalError(f"the config of {name} states no context length; give --max-model-len")
    if context and max_model_len > context:
        raise FatalError(f"--max-model-len {max_model_len} is above the {context} of {name}")

    eos = {tokenizer.token_to_id(special["eos_token"]) if "eos_token" in special else None}
    for stated in (text_config.get("eos_token_id"), defaults.get("eos_token_id")):
        eos.update(stated if isinstance(stated, list) else [stated])
    vocab_size = text_config.get("vocab_size") or tokenizer.get_vocab_size()
    weights = weight_files(folder)
    return Model(
        name=name,
        tokenizer=tokenizer,
        template=template,
        fingerprint=Fingerprint(
            tokenizer=_digest([tokenizer_json.encode()]),
            template=_digest([(source or "").encode()]),
            config=_digest([json.dumps(config, sort_keys=True).encode()]),
            weights=_digest(_samples(weights)) if all(map(Path.is_file, weights)) else None,
        ),
        vocab_size=vocab_size,
        max_model_len=max_model_len,
        eos_token_ids=tuple(sorted(n for n in eos if n is not None and 0 <= n < vocab_size)),
        defaults=defaults,
        spelling=Spelling(tokenizer),
        grammar_check=GrammarCheck(folder / "tokenizer.json", vocab_size),
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise FatalError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise FatalError(f"{path} is not a JSON object")
    return content


def _template_source(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8-sig")
    source = settings.get("chat_template")
    if isinstance(source, list):
        return next((each["template"] for each in source if each["name"] == "default"), None)
    return source


def _samples(paths: list[Path]) -> Iterator[bytes]:
    """Pieces from all through the weights: enough to tell a fine-tune from its base, at once."""
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for index in range(_WEIGHT_SAMPLES):
                file.seek(size * index // _WEIGHT_SAMPLES)
                yield file.read(_SAMPLE_BYTES)


def _digest(pieces: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:10]
