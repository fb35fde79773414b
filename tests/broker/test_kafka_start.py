"""A first start against a cluster that is slow, or not yet whole."""

import asyncio
import operator
import socket
import ssl
import subprocess
import threading
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
from kafka.errors import ClusterAuthorizationFailedError

from devkit.chaos.wires import Relay
from fairlane.broker import waiting
from fairlane.broker.backends.embedded import EmbeddedLog
from fairlane.broker.backends.kafka import KafkaLog
from fairlane.broker.backends.kafka_access import KafkaAccess
from fairlane.broker.backends.kafka_copies import Copies
from fairlane.broker.client import LogClient
from fairlane.broker.log import Denied
from fairlane.broker.membership import Membership
from fairlane.broker.topics import Topics
from fairlane.schemas.errors import BrokerUnavailable, FatalError


class GrowingCluster:
    """The admin client of a three-broker cluster with one topic, made while one broker was up."""

    _manager = SimpleNamespace(run=operator.call)

    def __init__(self, brokers=(1,), may_alter=True):
        self.brokers, self.may_alter, self.settings = list(brokers), may_alter, {}
        self.partition = {"partition_index": 0, "replica_nodes": [1], "isr_nodes": [1]}

    def _get_cluster_metadata(self, topics):
        return {"brokers": [{"node_id": each} for each in self.brokers]}

    def describe_configs(self, *_, **__):
        self.brokers = [1, 2, 3]
        return {"broker": {"1": {"offsets.topic.replication.factor": {"value": "3"}}}}

    def describe_topics(self, names):
        return [{"name": "t", "error_code": 0, "partitions": [dict(self.partition)]}]

    def alter_partition_reassignments(self, moves):
        if not self.may_alter:
            raise ClusterAuthorizationFailedError
        (self.partition["replica_nodes"],) = moves.values()
        return dict.fromkeys(moves)

    def alter_configs(self, changes, incremental):
        self.settings |= changes[0].configs
        return {"topic": {"t": "OK"}}


def watching(cluster, stated=None):
    (copies := Copies(cluster, stated)).note("t", [cluster.partition])
    return copies


def test_a_first_start_waits_for_brokers_that_the_cluster_expects(caplog):
    Copies(cluster := GrowingCluster(), None).wait_for_brokers()
    assert "only 1 of 3 brokers" in caplog.text and len(cluster.brokers) == 3


def test_a_topic_gets_its_copies_when_brokers_come_and_writes_wait_for_them_once_they_can():
    copies = watching(cluster := GrowingCluster())
    copies.add_missing()
    assert cluster.partition["replica_nodes"] == [1]
    cluster.brokers = [1, 2, 3, 4]
    for _ in range(2):
        copies.add_missing()
        held = cluster.partition["replica_nodes"]
        assert (held[0], len(set(held)), cluster.settings) == (1, 3, {})
    cluster.partition["isr_nodes"] = held
    copies.add_missing()
    assert cluster.settings == {"min.insync.replicas": "2"}


def test_a_stated_number_of_copies_stays_and_a_refusal_is_reported_once(caplog):
    watching(cluster := GrowingCluster((1, 2, 3)), stated=1).add_missing()
    assert cluster.partition["replica_nodes"] == [1]
    copies = watching(GrowingCluster((1, 2, 3), may_alter=False))
    copies.add_missing()
    copies.add_missing()
    assert caplog.text.count("kafka-reassign-partitions.sh") == 1


@pytest.mark.parametrize("step", ["ensure", "topic_ids", "record_limits", "append", "extents"])
@pytest.mark.parametrize("error", [BrokerUnavailable, Denied])
def test_start_up_outlasts_a_time_out_in_any_step_but_not_a_denial(
    tmp_path, monkeypatch, step, error
):
    def fail_once(*_):
        delattr(log, step)
        raise error("no")

    async def start():
        client = LogClient(log, Topics())
        member = Membership(client, "api", 10, lambda: False)
        subscribers = {client.topics.heartbeats: member}
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(client.run(["m"], subscribers, member.beat))
            await client.has_started.wait()
            running.cancel()
        return client.status.connected

    monkeypatch.setattr(waiting, "_RETRY_S", 0)
    with closing(EmbeddedLog(tmp_path)) as log:
        setattr(log, step, fail_once)
        if error is Denied:
            with pytest.raises(ExceptionGroup) as caught:
                asyncio.run(start())
            assert caught.group_contains(FatalError, match="cannot set up the topics: no")
        else:
            assert asyncio.run(start())


def test_a_first_connection_that_times_out_is_made_again(kafka, caplog):
    async def connect():
        relay = Relay()
        relay.is_deaf = True
        with closing(await relay.open(int(kafka.address.rpartition(":")[2]))):
            access = KafkaAccess([f"127.0.0.1:{relay.port}"], options={"bootstrap_timeout_ms": 500})
            connecting = asyncio.create_task(asyncio.to_thread(KafkaLog, access))
            while not connecting.done():
                relay.is_deaf = "waiting for Kafka" not in caplog.text
                await asyncio.wait([connecting], timeout=0.02)
            await asyncio.to_thread(connecting.result().close)

    asyncio.run(connect())
    assert "waiting for Kafka" in caplog.text


def test_a_ca_that_python_3_13_rejects_is_named_with_a_remedy_that_works(tmp_path, monkeypatch):
    def openssl(words):
        subprocess.run(["openssl", *words.split()], cwd=tmp_path, capture_output=True, check=True)

    def strict_context(usual=ssl.create_default_context, **options):
        (context := usual(**options)).verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    def shake_hands():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection, suppress(OSError):
                    server.wrap_socket(connection, server_side=True).close()

    key = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    openssl(f"{key} -subj /CN=ca -keyout ca.key -out ca.pem")
    leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    openssl(f"{key} -subj /CN=b -keyout b.key -out b.pem -CA ca.pem -CAkey ca.key {leaf}")
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(tmp_path / "b.pem", tmp_path / "b.key")
    monkeypatch.setattr(ssl, "create_default_context", strict_context)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=shake_hands, daemon=True).start()
        host, port = listener.getsockname()
        brief = {"bootstrap_timeout_ms": 500}
        with pytest.raises(FatalError, match=r"from 3\.13 on .*key usage") as caught:
            KafkaLog(KafkaAccess([f"{host}:{port}"], ca_file=tmp_path / "ca.pem", options=brief))
        remedy = str(caught.value).split("`")[1]
        openssl(f"req -x509 -subj /CN=ca -key ca.key -out new.pem {remedy}")
        client = strict_context(cafile=tmp_path / "new.pem")
        with client.wrap_socket(
            socket.create_connection((host, port)), server_hostname=host
        ) as tls:
            assert tls.getpeercert()["subjectAltName"] == (("IP Address", host),)
