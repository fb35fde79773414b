"""What request bodies are built from. Unknown fields are ignored, as OpenAI's clients expect."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag

from ..errors import invalid

_Item = TypeVar("_Item")


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


def field_of(value: object, name: str) -> Any:
    """A field of a model or of raw input, since a discriminator is given both."""
    if isinstance(value, BaseModel):
        return getattr(value, name, None)
    return value.get(name) if isinstance(value, dict) else None


def _text_or_list(value: object) -> str:
    return "<list>" if isinstance(value, list) else "<str>"


def _text_or_object(value: object) -> str:
    return "<object>" if isinstance(value, dict | BaseModel) else "<str>"


def _only_text(kind: object) -> object:
    if isinstance(kind, str) and any(each in kind for each in ("image", "audio", "video", "file")):
        raise ValueError("only text, and images in messages, are supported")
    return kind


def _text_or_image(part: object) -> str:
    return "<image>" if field_of(part, "type") in ("image_url", "input_image") else "<text>"


# These pick one branch of a union, so that an error describes the form that the caller meant.
TEXT_OR_LIST = Discriminator(_text_or_list)
TEXT_OR_OBJECT = Discriminator(_text_or_object)
TEXT_OR_IMAGE = Discriminator(_text_or_image)

ONLY_TEXT = BeforeValidator(_only_text)

TextOrParts = Annotated[
    Annotated[str, Tag("<str>")]
    | Annotated[list[_Item], Field(max_length=1000, fail_fast=True), Tag("<list>")],
    TEXT_OR_LIST,
]
TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]
LogprobCount = Annotated[int, Field(ge=-1, description="-1 is the whole vocabulary.")]
ToolMode = Literal["none", "auto", "required"]


def check_logprob_counts(data: Any, *fields: str) -> None:
    """Checks counts of log probabilities before pydantic does, so that the messages are vLLM's."""
    for field in fields if isinstance(data, dict) else ():
        value = data.get(field)
        if value is None:
            continue
        if type(value) is not int:
            problem = "must be an integer"
        elif value < -1:
            problem = "must be a positive value or -1"
        else:
            continue
        raise invalid(field, f"`{field}` {problem}. (parameter={field}, value={str(value)[:40]})")
