"""From the states of an input's tokens to its one row: pooling, dense layers, and classifiers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, normalize

from ...schemas.errors import FatalError, first_line
from ...schemas.inference.pooling import Dense, Mode, Pooling
from .batch import PoolingBatch

Head = Callable[[Tensor, PoolingBatch], Tensor]


def pool(states: Tensor, batch: PoolingBatch, mode: Mode) -> Tensor:
    """Pools each input's states in fp32. A number that is not finite spoils only its own input."""
    spans = [
        range(start + min(unpooled, length - 1), start + length)
        for start, length, unpooled in zip(
            batch.starts, batch.lengths, batch.unpooled, strict=False
        )
    ]
    if mode in ("cls", "lasttoken"):
        return states[batch.tensor([span[0 if mode == "cls" else -1] for span in spans])].float()
    counts = batch.tensor(list(map(len, spans)))
    rows, offsets = batch.tensor([row for span in spans for row in span]), counts.cumsum(0) - counts
    if mode == "max":
        return embedding_bag(rows, states.float(), offsets, mode="max")
    if mode == "weightedmean":
        weights = batch.positions[:, None] + 1.0
        sums = embedding_bag(rows, states.float() * weights, offsets, mode="sum")
        return sums / embedding_bag(rows, weights, offsets, mode="sum")
    sums = embedding_bag(rows, states.float(), offsets, mode="sum")
    return sums / (counts if mode == "mean" else counts.sqrt())[:, None]


def embedder_head(pooling: Pooling, folder: Path, device: torch.device) -> Head:
    """An embedder's pooling and dense layers, short of the normalising after a request's cut."""
    modules = pooling.modules[:-1] if pooling.is_normalized else pooling.modules
    stages = [
        _dense(each, folder).to(device) if isinstance(each, Dense) else normalize
        for each in modules
    ]

    def head(states: Tensor, batch: PoolingBatch) -> Tensor:
        rows = torch.cat([pool(states, batch, mode) for mode in pooling.modes], dim=1)
        for stage in stages:
            rows = stage(rows)
        return rows

    return head


def _dense(dense: Dense, folder: Path) -> nn.Module:
    layer = nn.Sequential()
    layer.add_module("linear", nn.Linear(dense.in_features, dense.out_features, dense.bias))
    layer.add_module("activation", getattr(nn, dense.activation)())
    folder /= dense.folder
    try:
        if (folder / "model.safetensors").exists():
            weights = load_file(folder / "model.safetensors")
        else:
            weights = torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
        layer.load_state_dict(weights)
    except Exception as error:  # safetensors and pickle raise many kinds
        raise FatalError(f"cannot load the dense layer in {folder}: {first_line(error)}") from error
    return layer


def classifier_head(model: Any) -> Head | None:
    """A cross-encoder's own last layers, fed from packed states. None for an unknown family."""
    config, dtype, mode = model.config, model.dtype, "cls"
    # These pick the first token out of a sequence by themselves.
    as_sequence = nn.Unflatten(0, (-1, 1))
    match config.model_type:
        case "bert":
            layers = [as_sequence, model.bert.pooler, model.classifier]
        case "roberta" | "xlm-roberta" | "camembert" | "mpnet" | "electra":
            layers = [as_sequence, model.classifier]
        case "distilbert":
            layers = [model.pre_classifier, nn.ReLU(), model.classifier]
        case "modernbert":
            layers, mode = [model.head, model.classifier], config.classifier_pooling
        case _ if isinstance(getattr(model, "score", None), nn.Linear):
            return _last_token_head(model.score, config.pad_token_id)
        case _:
            return None
    chain = nn.Sequential(*layers)
    return lambda states, batch: chain(pool(states, batch, mode).to(dtype)).float()


def _last_token_head(score: nn.Module, pad_id: int | None) -> Head:
    """A decoder's head, which scores the last token that is not its padding token."""

    def last(ids: list[int]) -> int:
        return next((at for at in reversed(range(len(ids))) if ids[at] != pad_id), 0)

    def head(states: Tensor, batch: PoolingBatch) -> Tensor:
        return score(states[batch.first_rows + batch.tensor(list(map(last, batch.inputs)))]).float()

    return head
