"""Holds an upstream's finished answer to the constraints that the caller was promised."""

import asyncio
from typing import Any

from ...text.constraints.answer_check import AnswerCheck
from ...text.model import Model
from ..interface import Request
from .exchanges import ChatExchange


class BadAnswer(Exception):
    """An answer breaks its constraint. The message is for the job's owner."""


class AnswerChecks:
    """Checks answers that ended by themselves, and raises `BadAnswer` for one that is wrong."""

    def __init__(self, model: Model) -> None:
        self._spelling = model.spelling
        self._check = AnswerCheck()
        self.close = self._check.close

    async def check_tokens(self, request: Request, token_ids: list[int]) -> None:
        """Checks an answer's tokens, which are those after any thought, without the end token."""
        if not (request.is_strict and request.constraint):
            return
        ordinary = (each for each in token_ids if each not in self._spelling.special)
        text = b"".join(map(self._spelling.bytes, ordinary)).decode(errors="replace")
        # The worker cuts it there, and what is cut short need not fit.
        if not any(stop in text for stop in request.sampling.stop):
            await self._require(request.constraint, text, "answer")

    async def check_chat(self, request: Request, exchange: ChatExchange) -> None:
        if request.is_strict and request.constraint and not exchange.calls:
            await self._require(request.constraint, exchange.answer, "answer")
        functions = (tool["function"] for tool in (request.chat or {}).get("tools") or ())
        schemas = {each["name"]: each.get("parameters") for each in functions if each.get("strict")}
        for name, arguments in exchange.calls:
            if schema := schemas.get(name):
                await self._require({"json": schema}, "".join(arguments), f"call of {name}")

    async def _require(self, constraint: dict[str, Any], text: str, what: str) -> None:
        if problem := await asyncio.to_thread(self._check.problem, constraint, text):
            raise BadAnswer(f"The upstream's {what} {problem}.")
