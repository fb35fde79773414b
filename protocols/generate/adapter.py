"""Takes token ids as they are, and writes the reply as token ids."""

from typing import Literal

from msgspec import structs
from pydantic import ConfigDict, Field

from ...schemas.bodies.body import Body, TokenIds
from ...schemas.bodies.replies import Json
from ...schemas.bodies.requests import CompletionSampling, GenerationRequest
from ...schemas.errors import invalid, unsupported
from ...schemas.reply_options import Reading, ReplyOptions
from ...schemas.wire import Route
from ...text.constraints.enforcement import SchemaEnforcer
from ...text.prompts.images import check_image_limits, decode_base64, inspect_image, locate_images
from ...text.replies.families import THOUGHT_FORMATS
from ..adapter import Adapter, JobOptions
from ..choices import ChoiceFormat
from ..output import Piece, Source
from ..rendering import Rendered, Renderer
from ..settings import RouteSettings, Setting
from ..unsupported import refuse_unsupported


class _ByModality(Body):
    model_config = ConfigDict(extra="forbid")

    image: list[str] = Field(description="Each image's file, in base64.")


class Features(Body):
    """A prompt's images, in vLLM's shape. Their hashes and places are worked out again."""

    kwargs_data: _ByModality


class Thoughts(Body):
    """The format of the model's thoughts, in which `stop` does not apply."""

    format: str
    in_thought: bool = False

    def reading(self) -> Reading:
        if self.format not in THOUGHT_FORMATS:
            names = ", ".join(THOUGHT_FORMATS)
            raise invalid("thoughts.format", f"`thoughts.format` must be one of {names}.")
        return Reading(self.format, self.in_thought)


class GenerateRequest(GenerationRequest):
    """A rendered request, as the render routes return it."""

    token_ids: TokenIds
    sampling_params: CompletionSampling
    features: Features | None = None
    thoughts: Thoughts | None = None
    output_mode: Literal["tokens", "text"] | None = None


class GenerateFormat(ChoiceFormat):
    @property
    def has_token_ids(self) -> bool:
        return True

    def identity(self, origin: Json, tier: Json) -> Json:
        mode = "text" if self.source.options.with_text else "tokens"
        return {"request_id": f"generate-tokens-{self.request_id}", **origin, "output_mode": mode}

    def content(self, piece: Piece) -> Json:
        return {"text": self.text(piece)} if self.source.options.with_text else {}

    def logprobs(self, piece: Piece) -> Json:
        write = self.scores.as_chat if self.source.options.with_text else self.scores.as_token_ids
        return {"content": write(piece.scores)}


class Generate(Adapter[GenerateRequest]):
    url = Route.GENERATE
    request_type = GenerateRequest
    format = GenerateFormat
    operation = "generate"
    description = "Run what a render route returned. The job is cancelled if the client leaves."
    tag = "Tokens"

    def options(self, request: GenerateRequest) -> JobOptions:
        return JobOptions.of(request.sampling_params)

    def render(
        self, renderer: Renderer, request: GenerateRequest, previous: Source | None
    ) -> Rendered:
        refuse_unsupported(request)
        refuse_unsupported(params := request.sampling_params)
        prompts = [renderer.checked("token_ids", request.token_ids)]
        settings = RouteSettings(
            max_tokens=Setting("max_tokens", params.max_tokens),
            default_max_tokens=None,
            logprobs=Setting("logprobs", params.logprobs),
            prompt_logprobs=Setting("prompt_logprobs", params.prompt_logprobs),
            # Rendering has applied the model's, and leaves out what equals the engine's.
            defaults={},
            constraint=SchemaEnforcer(renderer.model).constraint(params),
            reading=request.thoughts.reading() if request.thoughts else None,
        )
        options = ReplyOptions(with_text=request.output_mode == "text")
        rendered = renderer.finish(request, params, settings, prompts, options)
        if not (files := request.features and request.features.kwargs_data.image):
            return rendered
        if renderer.model.vision is None or renderer.relays_images:
            raise unsupported(
                "features",
                "`features` needs the built-in engine, and a model for which it takes images.",
            )
        check_image_limits(field := "features.kwargs_data.image", len(files))
        image_files = [inspect_image(field, decode_base64(field, each)) for each in files]
        images = locate_images(renderer.model.vision, "token_ids", prompts[0], image_files)
        return structs.replace(rendered, images=images)
