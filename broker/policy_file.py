"""Publishes the edits that are made to a policy file."""

import asyncio
import hashlib
import logging
from pathlib import Path

from ..schemas import wire
from ..schemas.errors import BrokerUnavailable, FatalError
from ..schemas.policy import InvalidPolicy, Policy, parse_policy_file
from .member import Member

logger = logging.getLogger("fairlane.policy")

_CHECK_EVERY_S = 0.4


def read_policy(path: Path) -> tuple[bytes, Policy]:
    try:
        content = path.read_bytes()
        return content, parse_policy_file(content)
    except OSError as error:
        raise FatalError(f"cannot read --config {path}: {error.strerror}") from error
    except InvalidPolicy as error:
        raise FatalError(f"--config {path}: {error}") from error


class PolicyFile:
    """The policy in the log is authoritative, so only an edit is published.

    Otherwise a restart with an old copy of the file would bring back a revoked key.
    """

    def __init__(self, path: Path, data_dir: Path, may_remove_tenants: bool) -> None:
        self._path = path
        self._may_remove_tenants = may_remove_tenants
        # Holds the digest of the file as last seen here, so that edits made while stopped count.
        self._memo = data_dir / f"policy-{_digest(bytes(path.absolute()))}.seen"
        self._content, self._policy = read_policy(path)

    async def publish_if_edited(self, member: Member) -> None:
        """For start-up, once the member has caught up."""
        digest, record = _policy_digest(self._policy), member.policy_record
        if record is None:
            edited = True
        elif self._memo.exists():
            edited = self._memo.read_text() != digest
        else:
            edited = digest not in record.files
        try:
            if edited:
                await self._publish(member, self._policy)
            elif member.policy != self._policy:
                logger.warning("%s is unedited, so the newer policy in the log stays", self._path)
        except (InvalidPolicy, BrokerUnavailable) as error:
            raise FatalError(f"--config {self._path}: {error}") from error
        self._memo.write_text(digest)

    async def watch(self, member: Member) -> None:
        previous = self._content
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            try:
                content = self._path.read_bytes()
            except OSError:
                content = b""
            # A file that is missing, empty or still changing is in the middle of being saved.
            settled, previous = content == previous, content
            if not settled or not content.strip() or content == self._content:
                continue
            try:
                policy = parse_policy_file(content)
                if policy != self._policy:
                    await self._publish(member, policy)
                    self._memo.write_text(_policy_digest(policy))
                    self._policy = policy
            except InvalidPolicy as error:
                logger.error("%s was not applied. %s", self._path, error)
            except BrokerUnavailable:
                continue
            self._content = content

    async def _publish(self, member: Member, policy: Policy) -> None:
        if member.policy.tenants and not policy.tenants and not self._may_remove_tenants:
            message = "It removes all `tenants`, and so all keys; that needs --allow-removing-keys."
            raise InvalidPolicy("tenants", message)
        await member.set_policy(policy, _policy_digest(policy))
        logger.info("applied the policy in %s", self._path)


def _policy_digest(policy: Policy) -> str:
    """Of the settings, so that a comment or another line ending is not an edit."""
    return _digest(wire.encode(policy.as_json(only_stated=True)))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
