"""How to reach a Kafka cluster: addresses, TLS and SASL."""

import logging
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kafka.errors import (
    KafkaError,
    SaslAuthenticationFailedError,
)

from ...schemas.errors import FatalError, first_line


@dataclass(frozen=True, slots=True)
class KafkaAccess:
    servers: Sequence[str]
    # Also implied by any of the files.
    tls: bool = False
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    sasl_mechanism: str = "SCRAM-SHA-512"
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    # For the topics that are created. None suits the cluster's size.
    replication_factor: int | None = None

    def client_settings(self) -> dict[str, Any]:
        tls = self.tls or any((self.ca_file, self.cert_file, self.key_file))
        protocol = ("SASL_" if self.username else "") + ("SSL" if tls else "PLAINTEXT")
        settings = {"bootstrap_servers": list(self.servers), "security_protocol": protocol}
        if tls:
            settings["ssl_context"] = self._tls_context()
        if bool(self.username) != bool(self.password):
            raise FatalError("--kafka-username and --kafka-password go together")
        if self.username:
            settings["sasl_mechanism"] = self.sasl_mechanism
            settings["sasl_plain_username"] = self.username
            settings["sasl_plain_password"] = self.password
        return settings

    @contextmanager
    def explained(self) -> Iterator[None]:
        """For the first connection. kafka-python only logs why it failed, and raises a timeout."""
        causes, logger = _Causes(), logging.getLogger("kafka.net.manager")
        level, propagate = logger.level, logger.propagate
        logger.setLevel(logging.WARNING)
        logger.propagate = False
        logger.addHandler(causes)
        try:
            yield
        except (KafkaError, OSError) as error:
            reason = _advice([*causes.errors, error])
            raise FatalError(f"cannot reach Kafka at {','.join(self.servers)}: {reason}") from None
        finally:
            logger.removeHandler(causes)
            logger.setLevel(level)
            logger.propagate = propagate

    def _tls_context(self) -> ssl.SSLContext:
        if self.key_file and not self.cert_file:
            raise FatalError("--kafka-key-file needs --kafka-cert-file")
        flag = "--kafka-ca-file"
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            flag = "--kafka-cert-file and --kafka-key-file"
            if self.cert_file:
                context.load_cert_chain(self.cert_file, self.key_file, password="")
        except OSError as error:
            raise FatalError(f"cannot load {flag} as unencrypted PEM: {error}") from error
        return context


class _Causes(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.errors: list[BaseException] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.errors += [each for each in record.args or () if isinstance(each, BaseException)]


def _advice(errors: list[BaseException]) -> str:
    for error in errors:
        if isinstance(error, SaslAuthenticationFailedError):
            return "it refused --kafka-username and --kafka-password"
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return f"its certificate is not trusted ({first_line(error)}); see --kafka-ca-file"
    # kafka-python drops a refusal that it reads together with the end of the connection, so a wrong
    # password can also lead here.
    flags = "--kafka-tls, --kafka-sasl-mechanism, --kafka-username and --kafka-password"
    return f"is it up, and do {flags} suit it?"
