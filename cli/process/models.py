"""The models that a process serves, and the settings of each one's engine."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from ...engine.interface import EngineSettings, LoraFiles
from ...schemas.errors import FatalError
from ...text.checkpoints.hub import ADAPTER_CONFIG, locate
from ...text.checkpoints.lora_files import (
    locate_base,
    locate_lora,
    stated_base,
    with_lora,
    with_own_lora,
)
from ...text.checkpoints.pooling_files import read_pooling
from ...text.model import Model, load_for_chat_mode, load_model
from ..settings import Common, read_template

logger = logging.getLogger("fairlane")


def load_models(common: Common, with_weights: bool) -> list[tuple[Model, Path]]:
    """Loads each model's small files, and gives it with the folder of its weights."""
    templates = [read_template(path) if path else None for path in common.chat_template]
    models, overrides = [], common.override_generation_config
    for source, name, revision, template in zip_longest(
        common.model, common.served_model_name, common.revision, templates
    ):
        if common.upstream_mode == "chat":
            found = _files_if_any(source, revision or None)
            model = load_for_chat_mode(found, name or source, common.max_model_len, overrides)
            models.append((model, Path()))
            continue
        given = folder = weights = locate(source, weights=with_weights, revision=revision or None)
        if has_lora := (given / ADAPTER_CONFIG).is_file():
            folder, weights = locate_base(source, given, with_weights)
        context = common.max_model_len
        # A context that is meant for a chat model is far too long for the embedder beside it.
        if context and len(common.model) > 1 and (pooling := read_pooling(folder)):
            context = min(context, pooling.max_length or context)
        model = load_model(
            folder, name or source, context, template, bool(common.upstream), overrides
        )
        if has_lora:
            model = with_own_lora(model, folder, given, keeps_template=template is not None)
        models.append((model, weights))
    for stated in common.lora_modules:
        _add_lora(common, models, stated, needs_files=with_weights)
    return models


def _add_lora(
    common: Common, models: list[tuple[Model, Path]], stated: str, needs_files: bool
) -> None:
    name, _, source = (each.strip() for each in stated.partition("="))
    if not re.fullmatch(r"[^\s{]{1,200}", name) or (needs_files and not source):
        raise FatalError(f"--lora-modules {stated} is not NAME=PATH, with a name without spaces")
    if any(name == model.name or name in model.variants for model, _ in models):
        raise FatalError(f"--lora-modules {stated}: another model or adapter has that name")
    # In chat mode, the server's files decide everything.
    folder = locate_lora(name, source) if source and common.upstream_mode != "chat" else None
    able = [at for at, (model, _) in enumerate(models) if not model.pooling] or [0]
    if len(able) > 1:
        base = folder and stated_base(folder)
        able = [at for at in able if base in (common.model[at], models[at][0].name)]
    if len(able) != 1:
        raise FatalError(
            f"--lora-modules {stated}: with several models, the base_model_name_or_path in its "
            f"{ADAPTER_CONFIG} must be one of them"
        )
    (model, weights), templates = models[at := able[0]], common.chat_template
    keeps_template = bool(templates and templates[at])
    models[at] = with_lora(model, weights, name, folder, keeps_template), weights


def _files_if_any(source: str, revision: str | None) -> Path | None:
    try:
        return locate(source, weights=False, revision=revision, is_partial=True)
    except FatalError as error:
        logger.warning("%s; going on without its tokenizer", error)
        return None


def engines_for(
    models: list[tuple[Model, Path]], settings: EngineSettings
) -> Iterator[tuple[Model, EngineSettings]]:
    """Each model with its engine's settings, in the order in which to start them.

    A KV cache fills a GPU up to a fraction. So models without one go first, and the others each
    take that fraction a step further.
    """
    generating, started = sum(not model.pooling for model, _ in models), 0
    for model, folder in sorted(models, key=lambda each: not each[0].pooling):
        own = replace(
            settings, model_folder=str(folder), pooling=model.pooling, vision=model.vision
        )
        if model.pooling:
            yield model, replace(own, max_model_len=model.max_model_len)
        else:
            started += 1
            fraction = settings.gpu_memory_utilization * (started / generating)
            adapted = (each for each in (model, *model.variants.values()) if each.lora_folder)
            loras = tuple(LoraFiles(each.lora or "", str(each.lora_folder)) for each in adapted)
            yield model, replace(own, gpu_memory_utilization=fraction, loras=loras)
