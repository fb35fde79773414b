"""The messages between a worker and its engine's process, over a private socket pair."""

import copyreg
import pickle
from typing import Any, NamedTuple

from ...core.ledger import Ledger
from ...schemas.flows import Flow, Standing
from ..interface import SequenceId, Token

HEADER_BYTES = 4


class Add(NamedTuple):
    # `Request`s, or `PoolingRequest`s for an embedder or a cross-encoder.
    requests: list[Any]


class Abort(NamedTuple):
    ids: list[SequenceId]


class Move(NamedTuple):
    ids: list[SequenceId]
    standing: Standing


class SetShares(NamedTuple):
    ledger: Ledger
    queued: set[Flow]


class OnTrial(NamedTuple):
    """From the engine: the coming steps hold this job alone, or with None no longer do."""

    job: str | None


Command = Add | Abort | Move | SetShares


# A report has one of each for every token, and a named tuple's own constructor runs in Python.
for _kind in (SequenceId, Token):
    copyreg.pickle(_kind, lambda each: (tuple.__new__, (type(each), tuple(each))))


def frame(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(payload).to_bytes(HEADER_BYTES) + payload
