"""All that is known of a model without its weights."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer
from tokenizers.models import BPE

from ..schemas.errors import FatalError, first_line
from ..schemas.inference.images import Vision
from ..schemas.inference.pooling import Pooling, Task
from ..schemas.wire import Fingerprint
from .checkpoints.generation_files import (
    end_token_ids,
    read_generation_config,
    sampling_defaults,
    stated_context,
    text_config_of,
)
from .checkpoints.hub import read_json, weight_files
from .checkpoints.pooling_files import read_pooling
from .checkpoints.template_files import given_source, given_template, shipped_source
from .checkpoints.tokenizer_files import TokenizerFiles, read_tokenizer
from .constraints.grammar_check import GrammarCheck
from .prompts.images import read_vision
from .prompts.template import ChatTemplate
from .spelling import Spelling

logger = logging.getLogger("fairlane")

_WEIGHT_SAMPLES = 64
_SAMPLE_BYTES = 16 * 1024

# In chat mode, where neither the model's files nor its server state one.
_ASSUMED_CONTEXT = 131_072


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    tokenizer: Tokenizer
    template: ChatTemplate | None
    fingerprint: Fingerprint
    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    # For a request's sampling fields, from the model's generation config.
    defaults: dict[str, Any]
    spelling: Spelling
    grammar_check: GrammarCheck
    # False only in chat mode. `tokenizer` is then empty.
    has_tokenizer: bool = True
    # The operator gave `max_model_len`, so a longer context of an upstream's is not used.
    is_context_given: bool = False
    # For a model that embeds or scores, and does not generate.
    pooling: Pooling | None = None
    # For one that the built-in engine can give images.
    vision: Vision | None = None
    # The model with each of its LoRA adapters, by the adapter's name. They share its `name`, and so
    # its topics and workers.
    variants: dict[str, "Model"] = field(default_factory=dict)
    # For such a variant, the adapter's name.
    lora: str | None = None
    # Its adapter's files. A model that is no variant has them if `--model` came with an adapter.
    lora_folder: Path | None = None
    # tokenizer_config.json, with each named special token as its text.
    tokenizer_config: dict[str, Any] = field(default_factory=dict)

    @property
    def served_name(self) -> str:
        """The name by which clients ask for this model."""
        return self.lora or self.name

    def variant(self, lora: str | None) -> "Model":
        """This model with a LoRA adapter, even one that this process lacks.

        The jobs of such an adapter can still be read.
        """
        return (self.variants.get(lora) or replace(self, lora=lora, variants={})) if lora else self

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"


def load_model(
    folder: Path,
    name: str,
    max_model_len: int | None = None,
    chat_template: str | None = None,
    has_upstream: bool = False,
    generation_overrides: dict[str, Any] | None = None,
) -> Model:
    """Reads a checkpoint's files, apart from its weights.

    `chat_template` is the text of a file to use in place of the model's own template.
    """
    config = read_json(folder / "config.json")
    files = read_tokenizer(folder)
    tokenizer, special = files.tokenizer, files.special_tokens
    source, template = read_chat_template(folder, files.settings, special, chat_template)

    context, is_context_given = stated_context(config), max_model_len is not None
    pooling = read_pooling(folder)
    if not (max_model_len := max_model_len or (pooling and pooling.max_length) or context):
        raise FatalError(f"the config of {name} states no context length; give --max-model-len")
    if context and max_model_len > context and not has_upstream:
        raise FatalError(f"--max-model-len {max_model_len} is above the {context} of {name}")

    vocab_size = text_config_of(config).get("vocab_size") or tokenizer.get_vocab_size()
    generation = read_generation_config(folder, generation_overrides or {})
    eos = end_token_ids(config, generation)
    if (named_eos := tokenizer.token_to_id(special.get("eos_token", ""))) is not None:
        eos.add(named_eos)
    if not pooling:
        _refuse_clean_up(name, files)
    weights = weight_files(folder)
    # The tokenizer's settings leave each id its meaning, so they count as config: a job that
    # waits while they change can still run.
    described = json.dumps(config, sort_keys=True) + (_computation(pooling) if pooling else "")
    described += "".join(files.changes)
    return Model(
        name=name,
        tokenizer=tokenizer,
        template=template,
        fingerprint=Fingerprint(
            tokenizer=digest([files.source.encode()]),
            template=digest([source.encode()]),
            config=digest([described.encode()]),
            weights=digest(_samples(weights)) if all(map(Path.is_file, weights)) else None,
        ),
        vocab_size=vocab_size,
        max_model_len=max_model_len,
        eos_token_ids=tuple(sorted(n for n in eos if 0 <= n < vocab_size)),
        defaults={} if pooling else sampling_defaults(name, generation, vocab_size, eos),
        spelling=Spelling(tokenizer),
        grammar_check=GrammarCheck(folder / "tokenizer.json", vocab_size),
        is_context_given=is_context_given,
        pooling=pooling,
        vision=read_vision(folder),
        tokenizer_config=files.settings | special,
    )


def load_for_chat_mode(
    folder: Path | None,
    name: str,
    max_model_len: int | None,
    generation_overrides: dict[str, Any] | None = None,
) -> Model:
    """Describes a model whose upstream applies the template, from whichever files there are.

    With a tokenizer, the routes that take or give token ids work too.
    """
    config = read_json(folder / "config.json") if folder else {}
    context = max_model_len or stated_context(config) or _ASSUMED_CONTEXT
    # The server's files decide the answers. An empty digest matches any other.
    fingerprint = Fingerprint(tokenizer="", template="upstream", config="")
    empty = Tokenizer(BPE())
    model = Model(
        name=name,
        tokenizer=empty,
        template=None,
        fingerprint=fingerprint,
        vocab_size=2**31,
        max_model_len=context,
        eos_token_ids=(),
        defaults={},
        spelling=Spelling(empty),
        grammar_check=GrammarCheck(Path(), 0),
        has_tokenizer=False,
    )
    if folder and (folder / "tokenizer.json").exists():
        try:
            model = load_model(
                folder, name, context, has_upstream=True, generation_overrides=generation_overrides
            )
        except FatalError as error:
            logger.warning("%s; going on without its tokenizer", error)
        else:
            fingerprint = Fingerprint(model.fingerprint.tokenizer, fingerprint.template, "")
    return replace(model, fingerprint=fingerprint, is_context_given=max_model_len is not None)


def _computation(pooling: Pooling) -> str:
    """The pooling settings that decide a vector, as text for the fingerprint."""
    modules = [astuple(each) for each in pooling.modules]
    return json.dumps([pooling.modes, modules, pooling.activation, pooling.include_prompt])


def _refuse_clean_up(name: str, files: TokenizerFiles) -> None:
    """Refuses `clean_up_tokenization_spaces`, which removes spaces that a stream has sent.

    transformers does not apply it to BPE tokenizers.
    """
    key = "clean_up_tokenization_spaces"
    if files.settings.get(key) and not isinstance(files.tokenizer.model, BPE):
        raise FatalError(
            f"the tokenizer_config.json of {name} has {key}, which Fairlane cannot apply; "
            "serve a copy in which it is false"
        )


def read_chat_template(
    folder: Path, settings: dict[str, Any], special: dict[str, str], given: str | None
) -> tuple[str, ChatTemplate | None]:
    if given is not None:
        source = given_source(given)
        return source, given_template(source, special)
    try:
        source = shipped_source(folder, settings) or ""
        return source, ChatTemplate(source, special) if source else None
    except (OSError, ValueError, LookupError, TypeError, TemplateError) as error:
        problem = first_line(error)
        raise FatalError(f"cannot load the chat template in {folder}: {problem}") from error


def _samples(paths: list[Path]) -> Iterator[bytes]:
    """Reads pieces from all through the weights, to tell a fine-tune from its base quickly."""
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for index in range(_WEIGHT_SAMPLES):
                file.seek(size * index // _WEIGHT_SAMPLES)
                yield file.read(_SAMPLE_BYTES)


def digest(pieces: Iterable[bytes]) -> str:
    whole = hashlib.sha256()
    for piece in pieces:
        whole.update(piece)
    return whole.hexdigest()[:10]
