"""What a client is told when the file store fails."""

import logging

from ..schemas.errors import Refusal
from ..store.files import WrongStore

logger = logging.getLogger("fairlane.api")


def store_refusal(error: OSError, what: str) -> Refusal:
    """Only the log gets a store's own words, which may name its paths."""
    if isinstance(error, WrongStore):
        message, reason = f"{what}: {error}.", "wrong_store"
    else:
        logger.error("the file store failed: %s", error)
        message, reason = f"{what}, since the file store failed.", None
    return Refusal(503, "file_store_unavailable", message, reason=reason, retry_after_s=5)
