"""The reply that lists what a job was given."""

from typing import Literal

from pydantic import BaseModel, Field


class Input(BaseModel):
    index: int
    text: str = Field(description="As the model reads it, after any chat template.")
    tokens: int = Field(description="An estimate, if an upstream applies the template.")


class InputList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Input]
    last_id: str | None = Field(description="For the next page, pass it as `after`.")
    has_more: bool
    total: int
    n: int = Field(description="The choices for each input. It is 0 if the job does not generate.")
    dimensions: int | None = Field(description="Of each vector, if the job embeds.")
