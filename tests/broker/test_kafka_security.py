"""TLS, client certificates and SCRAM, against a broker that demands them."""

import subprocess
from contextlib import closing

import pytest
from kafka import KafkaAdminClient

from devkit.local import free_port
from fairlane.broker.backends.kafka import KafkaLog
from fairlane.broker.backends.kafka_access import KafkaAccess
from fairlane.broker.log import Topic
from fairlane.schemas.errors import FatalError

from ..deployment import Deployment

PASSWORD = "hunter2-secret"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A self-signed certificate and its key, in one file."""
    path = tmp_path_factory.mktemp("tls") / "self.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -keyout - -addext"
    command = [*request.split(), "subjectAltName=IP:127.0.0.1"]
    path.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    return path


@pytest.fixture(scope="module")
def broker(new_broker, pem):
    broker = new_broker()
    broker.listeners |= {name: f"127.0.0.1:{free_port()}" for name in ("SASL_SSL", "SSL")}
    protocols = [f"{name}:{name}" for name in broker.listeners]
    login = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
    broker.settings |= {
        "listener.security.protocol.map": ",".join(["CONTROLLER:PLAINTEXT", *protocols]),
        "sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": login,
        "listener.name.ssl.ssl.client.auth": "required",
    }
    for store in ("keystore", "truststore"):
        broker.settings |= {f"ssl.{store}.type": "PEM", f"ssl.{store}.location": pem}
    broker.format_flags += ["--add-scram", f"SCRAM-SHA-512=[name=fairlane,password={PASSWORD}]"]
    with broker:
        yield broker


def test_a_job_runs_over_tls_with_scram(broker, pem, tmp_path, tiny):
    flags = ["--kafka", broker.listeners["SASL_SSL"], "--kafka-ca-file", pem]
    flags += ["--kafka-username", "fairlane", "--kafka-password", PASSWORD]
    with Deployment(tmp_path, tiny, flags) as deployment:
        api = deployment.api(role="serve")
        assert api.outcome(api.submit())["status"] == "completed"
        # A ticket of many TLS records.
        assert api.outcome(api.submit({"prompt": [40_000] * 30_000}))["status"] == "completed"
        assert PASSWORD not in api.server.output


def test_a_client_certificate_is_presented(broker, pem, unique):
    with closing(
        KafkaLog(KafkaAccess([broker.listeners["SSL"]], ca_file=pem, cert_file=pem))
    ) as log:
        log.ensure([Topic(unique, 60)])
        assert log.append(unique, b"x").result().offset == 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"password": "wrong-secret"}, "--kafka-username and --kafka-password"),
        ({"password": None}, "go together"),
        ({"ca_file": None, "tls": True}, "not trusted"),
        ({"ca_file": __file__}, "cannot load --kafka-ca-file"),
        ({"sasl_mechanism": "PLAIN"}, "--kafka-sasl-mechanism"),
    ],
)
def test_a_refused_connection_names_its_cause(broker, pem, changes, cause):
    settings = {"ca_file": pem, "username": "fairlane", "password": PASSWORD} | changes
    with pytest.raises(FatalError, match=cause) as refusal:
        KafkaLog(KafkaAccess([broker.listeners["SASL_SSL"]], **settings))
    assert "secret" not in str(refusal.value)


def test_replication_suits_the_cluster_unless_it_is_stated(broker, unique):
    with (
        closing(KafkaLog(KafkaAccess([broker.address], replication_factor=3))) as log,
        pytest.raises(FatalError, match="replication factor of 3"),
    ):
        log.ensure([Topic(unique, 60)])
    with closing(KafkaLog(KafkaAccess([broker.address]))) as log:
        log.ensure([Topic(unique, 60)])
    with closing(KafkaAdminClient(bootstrap_servers=broker.address)) as admin:
        assert admin.describe_topics([unique])[0]["partitions"][0]["replica_nodes"] == [1]
