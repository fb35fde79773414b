"""What several kinds of record share: versions, routes, and the identity of a model."""

from enum import StrEnum
from typing import NamedTuple

import msgspec

VERSION = 1
NEWEST_VERSION = 3

# Brokers refuse batches above about 1 MiB. Anything larger than this goes to the file store.
MAX_RECORD_BYTES = 512 * 1024

FINGERPRINT_PARTS = ("tokenizer", "template", "config", "weights")


class Route(StrEnum):
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"
    GENERATE = "/inference/v1/generate"
    EMBEDDINGS = "/v1/embeddings"
    RERANK = "/v1/rerank"
    RERANK_V2 = "/v2/rerank"
    SCORE = "/v1/score"


def namespace_of(tenant: str, generation: int) -> str:
    """What a tenant's data is filed under. An earlier tenant of the same name had another."""
    return f"{tenant}\0{generation}" if generation else tenant


class Wire(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A record in the log, or a part of one."""


class BaseEvent(Wire, frozen=True, tag_field="type"):
    """An event of the job or batch with this id."""

    id: str


class Lora(NamedTuple):
    """A LoRA adapter that clients ask for by name."""

    name: str
    # Of its files. Empty for a process that has no copy of them.
    digest: str


class Fingerprint(Wire, frozen=True):
    """Short digests of a model's files. An API that has no copy of the weights leaves them out."""

    tokenizer: str
    template: str
    config: str
    weights: str | None = None
    # A process lists all that it serves. A job lists only its own, if it has one.
    loras: tuple[Lora, ...] = ()

    def of(self, lora: str | None) -> "Fingerprint":
        """The fingerprint with only this adapter, or with none."""
        loras = tuple(each for each in self.loras if each.name == lora)
        return self if loras == self.loras else msgspec.structs.replace(self, loras=loras)

    def lacks(self, lora: str | None) -> bool:
        return lora is not None and all(each.name != lora for each in self.loras)

    def mismatch(self, other: "Fingerprint") -> str | None:
        """The name of the first part that both know and that differs."""
        for part in FINGERPRINT_PARTS:
            ours, theirs = getattr(self, part), getattr(other, part)
            if ours and theirs and ours != theirs:
                return part
        for name, theirs in other.loras:
            ours = dict(self.loras).get(name)
            if ours and theirs and ours != theirs:
                return f"adapter {name}"
        return None
