"""Reads what kind of model a checkpoint is from its sentence-transformers files."""

import json
from pathlib import Path
from typing import Any, cast, get_args

from ...schemas.errors import FatalError, first_line
from ...schemas.inference.pooling import Activation, Dense, Mode, Normalize, Pooling
from .hub import read_json

# Older checkpoints have a flag for each mode. Their results are joined in this order.
_MODE_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}

# These number their positions from the padding token's id, so their context is that much shorter.
_OFFSET_POSITIONS = {"roberta", "xlm-roberta", "camembert", "mpnet"}
_ENCODERS = {"bert", "distilbert", "modernbert", "electra", "albert", *_OFFSET_POSITIONS}

# With any other value, these would change a result in a way that the engine does not follow.
_USUAL: dict[str, tuple[str, ...]] = {
    "transformer_task": ("feature-extraction", "sequence-classification"),
    "method": ("forward",),
    "method_output_name": ("last_hidden_state", "logits"),
    **dict.fromkeys(("processing_kwargs", "query_expansion", "tokenizer_name_or_path"), ()),
    **dict.fromkeys(("config_args", "config_kwargs", "tokenizer_args", "processor_kwargs"), ()),
}

_OLD_ACTIVATION_KEY = "sbert_ce_default_activation_function"

# What transformers writes for a tokenizer without a limit is far above this.
_NO_LIMIT = 10**9


class _UnsupportedModel(Exception):
    pass


def read_pooling(folder: Path) -> Pooling | None:
    """Reads how a checkpoint embeds or scores, or returns None if it generates text.

    Raises `FatalError` for one that would be misread.
    """
    try:
        return _read(folder)
    except _UnsupportedModel as error:
        raise FatalError(f"the model in {folder} is not supported: {error}") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        problem = f"{type(error).__name__}: {first_line(error)}"
        raise FatalError(
            f"cannot read the sentence-transformers files in {folder} ({problem})"
        ) from error


def _read(folder: Path) -> Pooling | None:
    config = read_json(folder / "config.json")
    architecture = (config.get("architectures") or [""])[0]
    path = folder / "modules.json"
    listed = json.loads(path.read_bytes()) if path.exists() else []
    modules = [(each["type"], each["path"]) for each in listed]
    has_pooling = any(_class_name(kind) == "Pooling" for kind, _ in modules)
    if not has_pooling and architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return None
    is_classifier = architecture.endswith("ForSequenceClassification")
    if not (modules or is_classifier):
        if config.get("model_type") in _ENCODERS:
            raise _UnsupportedModel("it is an encoder, and has no modules.json to say how it pools")
        return None
    if modules and (_class_name(modules[0][0]), modules[0][1]) != ("Transformer", ""):
        raise _UnsupportedModel(
            f"its first module is {modules[0][0]}, not a Transformer in its root"
        )

    encoder = _transformer_config(folder)
    settings = read_json(folder / "config_sentence_transformers.json")
    prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
    if (default_prompt := settings.get("default_prompt_name")) and default_prompt not in prompts:
        raise _UnsupportedModel(f"its default prompt, {default_prompt}, is not among its prompts")
    tokenizer = read_json(folder / "tokenizer_config.json")
    of_text: dict[str, Any] = {
        "max_length": _max_length(config, encoder, tokenizer),
        "truncation_side": "left" if tokenizer.get("truncation_side") == "left" else "right",
        "prompts": prompts,
        "default_prompt": default_prompt,
        "lower_case": bool(encoder.get("do_lower_case")),
    }
    if is_classifier and len(modules) <= 1:
        of_text["is_activation_under_old_key"] = bool(config.get(_OLD_ACTIVATION_KEY))
        return Pooling("score", 1, activation=_score_activation(config, settings), **of_text)
    if settings.get("model_type", "SentenceTransformer") != "SentenceTransformer":
        raise _UnsupportedModel(f"it is a {settings['model_type']} with modules of its own")
    if len(modules) < 2 or _class_name(modules[1][0]) != "Pooling":
        raise _UnsupportedModel("its Transformer is not followed by a Pooling module")

    pooler = _module_config(folder, modules[1][1])
    modes = _modes(pooler)
    after = tuple(_module(folder, kind, path) for kind, path in modules[2:])
    width = len(modes) * (pooler.get("embedding_dimension") or pooler["word_embedding_dimension"])
    allowed = tuple(sorted(config.get("matryoshka_dimensions") or ()))
    return Pooling(
        "embed",
        next((each.out_features for each in reversed(after) if isinstance(each, Dense)), width),
        modes=modes,
        modules=after,
        include_prompt=pooler.get("include_prompt", True),
        is_matryoshka=bool(allowed or config.get("is_matryoshka") or settings.get("truncate_dim")),
        matryoshka_dimensions=allowed,
        default_dimensions=settings.get("truncate_dim"),
        **of_text,
    )


def _transformer_config(folder: Path) -> dict[str, Any]:
    # Early releases named this file after the model's family.
    paths = [folder / "sentence_bert_config.json", *sorted(folder.glob("sentence_*_config.json"))]
    config = next(filter(None, map(read_json, paths)), {})
    modalities = config.get("modality_config") or {}
    if "message" in modalities:
        raise _UnsupportedModel("it puts its inputs through a chat template")
    stated = (modalities.get("text") or {}) | config
    for key, usual in _USUAL.items():
        if stated.get(key) and stated[key] not in usual:
            raise _UnsupportedModel(f"its Transformer module has {key} = {stated[key]}")
    return config


def _class_name(kind: str) -> str | None:
    """The name of a sentence-transformers module, or None for the checkpoint's own class."""
    return kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else None


def _module_config(folder: Path, path: str) -> dict[str, Any]:
    if Path(path).is_absolute() or ".." in Path(path).parts:
        raise _UnsupportedModel(f"its module {path} is outside its folder")
    if not (config := read_json(folder / path / "config.json")):
        raise FatalError(f"the model in {folder} has no {path}/config.json")
    return config


def _modes(pooler: dict[str, Any]) -> tuple[Mode, ...]:
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if pooler.get(flag)]
    stated = pooler.get("pooling_mode") or flagged or "mean"
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    if unknown := set(modes) - set(get_args(Mode)):
        raise _UnsupportedModel(f"it pools by {min(unknown)}")
    return cast(tuple[Mode, ...], modes)


def _module(folder: Path, kind: str, path: str) -> Dense | Normalize:
    if _class_name(kind) == "Normalize":
        return Normalize()
    if _class_name(kind) != "Dense":
        raise _UnsupportedModel(f"it has a module of type {kind}")
    config = _module_config(folder, path)
    ends = {config.get("module_input_name"), config.get("module_output_name")}
    if config.get("use_residual") or ends - {None, "sentence_embedding"}:
        raise _UnsupportedModel(f"its module {path} is not a plain layer on the pooled vector")
    return Dense(
        folder=path,
        in_features=config["in_features"],
        out_features=config["out_features"],
        bias=config.get("bias", True),
        activation=_activation(config.get("activation_function") or "torch.nn.Tanh"),
    )


def _activation(path: str) -> Activation:
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in get_args(Activation):
        raise _UnsupportedModel(f"it has the activation {path}")
    return cast(Activation, name)


def _score_activation(config: dict[str, Any], settings: dict[str, Any]) -> Activation:
    labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
    if labels != 1:
        raise _UnsupportedModel(f"it is a classifier with {labels} labels, and a reranker has one")
    return _activation(
        settings.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get(_OLD_ACTIVATION_KEY)
        or "torch.nn.Sigmoid"
    )


def _max_length(
    config: dict[str, Any], encoder: dict[str, Any], tokenizer: dict[str, Any]
) -> int | None:
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    if positions and config.get("model_type") in _OFFSET_POSITIONS:
        positions -= config.get("pad_token_id", 1) + 1
    stated = encoder.get("max_seq_length") or tokenizer.get("model_max_length")
    return min((int(n) for n in (stated, positions) if n and 0 < n < _NO_LIMIT), default=None)
