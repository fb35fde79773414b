"""What the adapters for embeddings, rerank and score have in common."""

from typing import Literal, TypeVar

import numpy as np
from pydantic import Field

from ...schemas import wire
from ...schemas.bodies.replies import Json
from ...schemas.bodies.requests import GenerationRequest
from ...schemas.errors import invalid, unsupported
from ...schemas.inference.pooling import Pooling
from ...schemas.inference.sampling import Sampling
from ...schemas.jobs import Delta, JobState
from ...schemas.reply_options import ReplyOptions
from ...text.pooling_inputs import PoolingInputs, Truncation
from ..adapter import Adapter, JobOptions
from ..choices import ChoiceFormat
from ..output import Source
from ..rendering import Rendered, Renderer

MAX_INPUTS = 2048

# vLLM's fields that would change a result, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "instruction": ("",),
    "mm_processor_kwargs": ({},),
    "padding": ("do_not_pad",),
}


class PoolingBody(GenerationRequest):
    truncate_prompt_tokens: int | None = Field(
        default=None, ge=-1, description="Cut each input to this length. -1 is the model's limit."
    )
    truncation_side: Literal["left", "right"] | None = Field(
        default=None, description="The end that is cut off. By default, the checkpoint says."
    )
    add_special_tokens: bool | None = None
    use_activation: bool | None = Field(
        default=None, description="Whether to normalise a vector, or apply a score's activation."
    )

    def inputs(self, renderer: Renderer) -> PoolingInputs:
        """An empty set of inputs, which truncates and adds special tokens as this request asks."""
        keep, context = self.truncate_prompt_tokens, renderer.context
        if keep is not None and not (keep == -1 or 0 < keep <= context):
            message = f"`truncate_prompt_tokens` must be -1, or from 1 to the limit of {context}."
            raise invalid("truncate_prompt_tokens", message)
        limit = keep if keep and keep > 0 else context
        side = self.truncation_side or pooling_of(renderer).truncation_side
        truncation = Truncation(limit, keep is not None, keeps_end=side == "left")
        return PoolingInputs(renderer.model, truncation, self.add_special_tokens)


_Request = TypeVar("_Request", bound=PoolingBody)


class PoolingAdapter(Adapter[_Request]):
    def options(self, request: _Request) -> JobOptions:
        if request.stream:
            raise unsupported("stream", f"{self.url} does not stream.")
        for name, value in (request.model_extra or {}).items():
            if value is not None and value not in _UNSUPPORTED.get(name, (value,)):
                raise unsupported(name)
            if name == "normalize":
                raise unsupported(name, "`normalize` is retired; use `use_activation`.")
        return JobOptions(states_max_tokens=False, may_block=False)

    def delta_format(self, source: Source) -> ChoiceFormat | None:
        return None


def pooling_of(renderer: Renderer) -> Pooling:
    assert renderer.model.pooling is not None
    return renderer.model.pooling


def rendered(
    inputs: list[list[int]], pool: wire.PoolingSettings, options: ReplyOptions
) -> Rendered:
    return Rendered(wire.VERSION, "", inputs, Sampling(max_tokens=0), options=options, pool=pool)


def rows_of(source: Source) -> np.ndarray:
    """A completed job's vectors or scores, with a row for each input."""
    job = source.job
    data = b"".join(source.data(each.scores) for each in job.journal if isinstance(each, Delta))
    return np.frombuffer(data, "<f4").reshape(job.positions[0], -1)


def usage(job: JobState) -> Json:
    return {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens}


def envelope(source: Source, prefix: str) -> Json:
    return {
        "id": f"{prefix}-{source.options.request_id or source.job.id}",
        "object": "list",
        "created": int(source.job.created_at),
        "model": source.model.name,
    }
