"""Asks each kind of server for vectors or scores, and makes them what the checkpoint defines."""

import base64

import numpy as np

from ...schemas.inference.pooling import Activation, Pooling
from ..interface import PoolingRequest
from .dialects import Unsupported
from .handshake import UpstreamInfo
from .server import Json, Server, UpstreamError


class PoolingRequests:
    """Fetches the rows of a job's inputs. Raises `UpstreamError` or `Unsupported`."""

    def __init__(self, server: Server, info: UpstreamInfo, pooling: Pooling) -> None:
        self._server = server
        self._kind = info.kind
        self._model = info.model
        self._pooling = pooling

    def may_share(self, request: PoolingRequest, first: int, other: int) -> bool:
        """Whether two inputs can go in one request. A rerank has only one query."""
        pairs = request.pairs
        return not pairs or self._kind == "vllm" or pairs[first][0] == pairs[other][0]

    async def rows(self, request: PoolingRequest, part: range) -> bytes:
        try:
            rows = await (self._scores if request.pairs else self._vectors)(request, part)
        except (LookupError, TypeError, ValueError):
            raise UpstreamError("its answer is not in the form that was asked for", 500) from None
        if not np.isfinite(rows).all():
            raise UpstreamError("it gave a number that is not finite", 500)
        return rows.astype("<f4").tobytes()

    async def _vectors(self, request: PoolingRequest, part: range) -> np.ndarray:
        wanted, width = request.use_activation, self._pooling.dimensions
        is_unit = self._pooling.is_normalized if wanted is None else wanted
        if request.unpooled:
            raise Unsupported("a prompt that is left out of the pooling")
        if self._kind == "sglang" and wanted is False:
            raise Unsupported("use_activation")
        scaling = {
            "vllm": {"use_activation": is_unit, "add_special_tokens": False},
            "llamacpp": {"embd_normalize": 2 if is_unit else -1},
        }
        body = {"input": [request.inputs[at] for at in part], "encoding_format": "base64"}
        answer = await self._ask("/v1/embeddings", body | scaling.get(self._kind, {}), request)
        rows = np.stack([_vector(each["embedding"]) for each in _in_order(answer["data"], part)])
        if rows.shape[1] != width:
            raise Unsupported(f"the model's pooling: it gave {rows.shape[1]} numbers, not {width}")
        rows = rows[:, : request.dimensions]
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        return rows / np.maximum(lengths, 1e-12) if is_unit else rows

    async def _scores(self, request: PoolingRequest, part: range) -> np.ndarray:
        assert request.pairs is not None
        queries, documents = zip(*(request.pairs[at] for at in part), strict=True)
        is_raw = request.use_activation is False
        if self._kind == "vllm":
            # A text that was cut can have a token more once it is tokenized again.
            body = {"text_1": queries, "text_2": documents, "truncate_prompt_tokens": -1}
            answer = await self._ask("/v1/score", body | {"use_activation": not is_raw}, request)
            return np.array([each["score"] for each in _in_order(answer["data"], part)], float)
        activation = "Identity" if is_raw else self._pooling.activation
        if self._kind == "sglang" and self._pooling.is_activation_under_old_key:
            # That is the one place where SGLang looks for it.
            if activation != self._pooling.activation:
                raise Unsupported("use_activation")
            activation = "Identity"
        body = {"query": queries[0], "documents": documents}
        results = _in_order((await self._ask("/v1/rerank", body, request))["results"], part)
        field = "score" if self._kind == "sglang" else "relevance_score"
        return _activated(np.array([each[field] for each in results], float), activation)

    async def _ask(self, path: str, body: Json, request: PoolingRequest) -> Json:
        body = {"model": self._model} | body
        return await self._server.complete(
            path, body, request.standing.priority, request.traceparent
        )


def _in_order(items: list[Json], part: range) -> list[Json]:
    by_index = {each["index"]: each for each in items}
    return [by_index[index] for index in range(len(part))]


def _vector(given: str | list[float]) -> np.ndarray:
    if isinstance(given, str):
        return np.frombuffer(base64.b64decode(given), "<f4")
    return np.array(given, "<f4").reshape(len(given))


def _activated(logits: np.ndarray, activation: Activation) -> np.ndarray:
    if activation not in ("Identity", "Sigmoid"):
        raise Unsupported(f"the model's activation, {activation}")
    return np.exp(-np.logaddexp(0, -logits)) if activation == "Sigmoid" else logits
