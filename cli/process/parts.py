"""Opens the sockets, stores and models of a process, before its event loop starts."""

from dataclasses import dataclass
from pathlib import Path

from ...broker.backends.embedded import EmbeddedLog
from ...broker.backends.kafka import KafkaLog
from ...broker.backends.kafka_access import KafkaAccess, parse_options
from ...broker.backends.kafka_oauth import OAuth
from ...broker.log import Log
from ...broker.policy_file import PolicyFile
from ...schemas.errors import FatalError
from ...store.files import FileStore
from ...text.model import Model
from ...text.replies.check import check_parser_names
from ..settings import Common, Http
from .http_server import Listener, allow_all_descriptors
from .models import load_models


@dataclass(frozen=True, slots=True)
class Parts:
    """Everything that can be set up, and go wrong, before the event loop starts."""

    common: Common
    listener: Listener | None
    probes: Listener | None
    peers: Listener | None
    policy_file: PolicyFile | None
    files: FileStore
    log: Log
    kafka: KafkaAccess | None
    models: list[tuple[Model, Path]]


def prepare(common: Common, http: Http | None, probes: str | None, with_weights: bool) -> Parts:
    """Opens the sockets, stores and models. The quick checks come first, and downloads last."""
    allow_all_descriptors()
    if http:
        check_parser_names(http.reasoning_parser, http.tool_call_parser)
    listener = Listener(http.host, http.port) if http else None
    probed = _listener(probes, "--probes")
    peers = _listener(http and http.peer_address, "--peer-address")
    if peers and peers.is_any:
        raise FatalError("--peer-address must be an address at which other replicas reach this one")
    data_dir = common.data_dir
    try:
        # It holds prompts and answers.
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise FatalError(f"cannot create --data-dir {data_dir}: {error.strerror}") from error
    policy_file = common.config and PolicyFile(common.config, data_dir, common.allow_removing_keys)
    files = FileStore(common.files_url or str(data_dir / "files"))
    kafka = _kafka_access(common, common.kafka) if common.kafka else None
    log = KafkaLog(kafka) if kafka else EmbeddedLog(data_dir)
    try:
        models = load_models(common, with_weights)
    except BaseException:
        log.close()
        raise
    return Parts(common, listener, probed, peers, policy_file, files, log, kafka, models)


def _listener(address: str | None, flag: str) -> Listener | None:
    host, _, port = (address or "").rpartition(":")
    return Listener(host.strip("[]"), int(port), flag) if address else None


def _kafka_access(common: Common, servers: str) -> KafkaAccess:
    return KafkaAccess(
        servers=[server.strip() for server in servers.split(",")],
        tls=common.kafka_tls,
        ca_file=common.kafka_ca_file,
        cert_file=common.kafka_cert_file,
        key_file=common.kafka_key_file,
        sasl_mechanism=common.kafka_sasl_mechanism,
        username=common.kafka_username,
        password=common.kafka_password,
        oauth=OAuth(
            token_url=common.kafka_oauth_token_url,
            token_file=common.kafka_oauth_token_file,
            scope=common.kafka_oauth_scope,
            extensions=dict(each.split("=", 1) for each in common.kafka_oauth_extension),
        ),
        options=parse_options(common.kafka_option),
        replication_factor=common.replication_factor,
    )
