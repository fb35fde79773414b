"""What a model's config says that a short probe would not reveal."""

from typing import Any, NamedTuple

from ...text.checkpoints.generation_files import with_yarn

_KNOWN_LAYERS = {
    *("full_attention", "sliding_attention", "chunked_attention"),
    *("linear_attention", "conv", "hybrid", "hybrid_sliding", "moe", "mlp"),
    # Older names of the same.
    *("attention", "mamba"),
}


class ContextLimit(NamedTuple):
    tokens: int
    # Why it is below the config's own.
    reason: str | None = None


def check_layers(config: Any) -> None:
    if odd := set(getattr(config, "layer_types", None) or ()) - _KNOWN_LAYERS:
        raise NotImplementedError(f"it has {min(odd)} layers")
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional or not getattr(config, "is_causal", True):
        raise NotImplementedError("its attention looks ahead")


def context_limit(config: Any) -> ContextLimit | None:
    """The longest context in which what a token sees does not depend on its step's other jobs."""
    stated = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    original = getattr(config, "original_max_position_embeddings", None)
    limits = [ContextLimit(with_yarn(stated, rope, original))] if stated else []
    for each in (rope, *(inner for inner in rope.values() if isinstance(inner, dict))):
        if each.get("rope_type") == "longrope":
            short = each.get("original_max_position_embeddings")
            short = short or config.original_max_position_embeddings
            limits.append(ContextLimit(short, "its RoPE changes for longer sequences"))
    if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        limits.append(ContextLimit(config.attention_chunk_size, "it attends in chunks after that"))
    return min(limits, key=lambda each: each.tokens, default=None)


def slides(config: Any) -> bool:
    if kinds := getattr(config, "layer_types", None):
        return bool({"sliding_attention", "hybrid_sliding"} & set(kinds))
    return bool(getattr(config, "sliding_window", None))
