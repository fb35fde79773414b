"""What a client is told when the file store fails."""

import asyncio
import logging
from collections.abc import Callable
from typing import TypeVar

from ..schemas.errors import Refusal
from ..store.files import FileStore, WrongStore

logger = logging.getLogger("fairlane.api")

_Result = TypeVar("_Result")


def store_refusal(error: OSError, what: str) -> Refusal:
    """Only the log gets a store's own words, which may name its paths."""
    if isinstance(error, WrongStore):
        message, reason = f"{what}: {error}.", "wrong_store"
    else:
        logger.error("the file store failed: %s", error)
        message, reason = f"{what}, since the file store failed.", None
    return Refusal(503, "file_store_unavailable", message, reason=reason, retry_after_s=5)


async def in_store(work: Callable[[], _Result]) -> _Result:
    try:
        return await asyncio.to_thread(work)
    except OSError as error:
        raise store_refusal(error, "Files cannot be read or written") from None


def require_store(files: FileStore) -> None:
    if files.is_wrong:
        raise store_refusal(WrongStore(), "Files cannot be read or written")
