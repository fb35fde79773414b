"""What an Idempotency-Key stands for."""

import hashlib
from typing import NamedTuple, Self

import msgspec

from ...schemas import wire
from ...schemas.errors import Refusal


class Idempotency(NamedTuple):
    key: str
    # Of the request, to tell a repeat from another use of the key.
    digest: str

    @classmethod
    def of(cls, key: str, request: object) -> Self:
        encoded = msgspec.json.encode(request, order="sorted")
        return cls(key, hashlib.sha256(encoded).hexdigest()[:32])

    def require_same(self, digest: str | None) -> None:
        if digest != self.digest:
            message = "This Idempotency-Key was already used with a different request."
            raise Refusal(422, "idempotency_key_reused", message, param="Idempotency-Key")

    @staticmethod
    def id_for(prefix: str, namespace: str, key: str) -> str:
        """The id that a key leads to on every replica, so that the fold lets only one use count."""
        return f"{prefix}_{hashlib.sha256(wire.encode([namespace, key])).hexdigest()[:32]}"
