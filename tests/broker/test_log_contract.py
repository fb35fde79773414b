"""One contract, on the embedded log and on a real Kafka broker."""

import shutil
import sqlite3
import threading
import time
from contextlib import closing

import pytest
from kafka import KafkaAdminClient

from fairlane.broker.backends.embedded import EmbeddedLog
from fairlane.broker.backends.kafka import KafkaLog
from fairlane.broker.backends.kafka_access import KafkaAccess
from fairlane.broker.log import Topic, partition_name
from fairlane.broker.topics import Topics, model_slug
from fairlane.schemas.errors import BrokerUnavailable, FatalError, StartOver
from fairlane.schemas.wire import MAX_RECORD_BYTES

from ..deployment import BOTH_LOGS


@pytest.fixture(params=BOTH_LOGS)
def connect(request, tmp_path):
    opened = []

    def connect():
        if request.param == "kafka":
            opened.append(KafkaLog(KafkaAccess([request.getfixturevalue("kafka").address])))
        else:
            opened.append(EmbeddedLog(tmp_path))
        return opened[-1]

    yield connect
    for log in opened:
        log.close()


@pytest.fixture
def log(connect, unique):
    log = connect()
    log.ensure([Topic(unique, 3600)])
    return log


def read(log, offsets, count):
    reader, records = log.reader(offsets), []
    for _ in range(100):
        records += reader.poll(0.2)
        if len(records) >= count:
            break
    reader.close()
    return records


def test_appends_land_in_call_order_with_the_stamps_that_readers_see(log, unique):
    before = time.time()
    futures = [log.append(unique, b"%d" % n) for n in range(300)]
    positions = [future.result() for future in futures]
    records = read(log, {unique: 0}, 300)
    assert [record.value for record in records] == [b"%d" % n for n in range(300)]
    assert [(record.offset, record.at) for record in records] == positions
    assert before - 0.01 <= records[0].at <= records[-1].at <= time.time()


def test_held_appends_land_once_released_and_later_ones_are_not_held(log, unique):
    # An API replica and a worker in one process hold the same log.
    releases = [log.hold_appends(), log.hold_appends()]
    futures = [log.append(unique, b"%d" % n) for n in range(3)]
    for release in releases:
        release()
    assert [future.result().offset for future in futures] == [0, 1, 2]
    assert log.append(unique, b"3").result(20).offset == 3


def test_another_connection_reads_from_the_middle(log, connect, unique):
    for value in (b"a", b"b", b"c"):
        log.append(unique, value).result()
    other = connect()
    other.ensure([Topic(unique, 3600)])
    assert [record.value for record in read(other, {unique: 1}, 2)] == [b"b", b"c"]
    assert other.extent(unique) == log.extent(unique)
    assert other.extent(unique)[1:] == (0, 3)


def test_a_waiting_reader_is_woken_by_another_connection(log, connect, unique):
    reader = connect().reader({unique: 0})
    assert reader.poll(0.05) == []
    threading.Timer(0.1, log.append, (unique, b"late", b"key")).start()
    # Unwoken, this would outlast the test's time limit.
    assert [(record.key, record.value) for record in reader.poll(1000)] == [(b"key", b"late")]
    reader.close()


def test_racing_writers_get_distinct_offsets(log, connect, unique):
    other = connect()
    other.ensure([Topic(unique, 3600)])
    futures = [writer.append(unique, b"x") for _ in range(100) for writer in (log, other)]
    assert sorted(future.result().offset for future in futures) == list(range(200))


def test_one_reader_follows_several_topics(log, unique):
    second = unique + "-2"
    log.ensure([Topic(second, None)])
    log.append(unique, b"one").result()
    log.append(second, b"two", b"k").result()
    records = read(log, {unique: 0, second: 0}, 2)
    assert {record.topic: record.value for record in records} == {unique: b"one", second: b"two"}
    assert log.extent(unique).topic_id != log.extent(second).topic_id


def test_an_empty_value_deletes_its_key_and_readers_are_told(log, unique):
    log.ensure([Topic(topic := unique + "-2", None)])
    log.append(topic, b"value", b"key").result()
    offset = log.append(topic, b"", b"key").result().offset
    assert [(each.key, each.value) for each in read(log, {topic: offset}, 1)] == [(b"key", b"")]


def test_partitions_are_added_to_a_topic_in_use_and_each_is_a_sequence_of_its_own(connect, unique):
    log, other, last = connect(), connect(), partition_name(unique, 2)
    for each in (log, other):
        each.ensure([Topic(unique, 3600, partitions=1)])
    log.append(unique, b"old").result()
    assert other.read_at(unique, 0)[0].value == b"old"
    for each in (log, other, log):
        each.ensure([Topic(unique, 3600, partitions=3)])
    assert other.append(last, b"new").result().offset == 0
    records = read(log, {unique: 0, last: 0}, 2)
    assert {record.topic: record.value for record in records} == {unique: b"old", last: b"new"}
    assert other.read_at(last, 0)[0].value == b"new"
    names = [partition_name(unique, number) for number in range(3)]
    assert list(log.ends(names).values()) == [1, 0, 1]
    assert len({log.extent(name).topic_id for name in names}) == 3


def test_read_at_seeks_anywhere_and_returns_the_largest_record_whole(log, unique):
    values = [b"first", bytes(MAX_RECORD_BYTES), b"last"]
    for value in values:
        log.append(unique, value).result()
    for offset in (2, 0, 1, 1):
        assert log.read_at(unique, offset)[0].value == values[offset]
    assert log.read_at(unique, 3) == []
    assert log.read_at(unique, 99) == []
    assert log.read_at(unique, 2)[0].value == b"last"


def test_commits_are_visible_to_others(log, connect, unique):
    log.append(unique, b"x").result()
    log.commit(f"group-{unique}", {unique: 1})
    assert connect().committed(f"group-{unique}") == {unique: 1}


def test_processes_may_create_the_same_topics_at_once(connect, unique):
    logs, topics, failures = [connect() for _ in range(3)], Topics(unique).needed_for(["a/b"]), []

    def ensure(log):
        try:
            log.ensure(topics)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=ensure, args=(log,)) for log in logs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []
    assert len({log.extent(topics[0].name) for log in logs}) == 1


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"num_partitions": 3}, "3 partitions"),
        ({"configs": {"message.timestamp.type": "CreateTime"}}, "message.timestamp.type"),
        ({"configs": {"cleanup.policy": "compact"}}, "cleanup.policy"),
        ({"configs": {"retention.ms": "1000"}}, "retention.ms=1000"),
    ],
)
def test_an_unfit_kafka_topic_is_refused_by_setting(kafka, unique, settings, complaint):
    admin = KafkaAdminClient(bootstrap_servers=kafka.address)
    configs = {"message.timestamp.type": "LogAppendTime"} | settings.get("configs", {})
    admin.create_topics({unique: settings | {"configs": configs}}, wait_for_metadata=True)
    admin.close()
    log = KafkaLog(KafkaAccess([kafka.address]))
    with pytest.raises(FatalError, match=complaint):
        log.ensure([Topic(unique, 3600, min_retention_s=60)])
    log.close()


def test_the_embedded_log_trims_and_compacts(tmp_path):
    log = EmbeddedLog(tmp_path)
    log.ensure([Topic("timed", 60), Topic("compacted", None)])
    for value in (b"old", b"new"):
        log.append("timed", value).result()
        log.append("compacted", value, b"key").result()
    log.trim(time.time() + 30)
    assert log.extent("timed")[1:] == (0, 2)
    log.trim(time.time() + 61)
    assert log.extent("timed")[1:] == (2, 2)
    assert log.append("timed", b"next").result().offset == 2
    assert [record.value for record in read(log, {"compacted": 0}, 1)] == [b"new"]
    log.close()


def test_the_embedded_log_drops_old_tombstones_but_never_its_last_record(tmp_path):
    with closing(EmbeddedLog(tmp_path)) as log:
        log.ensure([Topic("t", None)])
        for key, value in ((b"a", b"1"), (b"b", b""), (b"c", b"")):
            log.append("t", value, key).result()
        for later_s, keys in ((3600, [b"a", b"b", b"c"]), (2 * 86400, [b"a", b"c"])):
            log.trim(time.time() + later_s)
            assert [record.key for record in read(log, {"t": 0}, 1)] == keys


def test_the_embedded_log_follows_a_clock_that_is_put_right_and_still_trims(tmp_path, monkeypatch):
    with closing(EmbeddedLog(tmp_path)) as log:
        log.ensure([Topic("t", 60)])
        for now in (2e9, 1e9):
            monkeypatch.setattr(time, "time", lambda now=now: now)
            assert log.append("t", b"x").result().at == now
        log.trim(1e9 + 30)
        assert log.extent("t")[1:] == (0, 2)
        log.trim(1e9 + 61)
        assert log.extent("t")[1:] == (2, 2)


@pytest.mark.parametrize("pattern", ["../log", "log.sqlite", "*-wal", "log.readers"])
def test_an_embedded_log_that_is_deleted_in_use_loses_nothing_it_acknowledged(tmp_path, pattern):
    logs = [EmbeddedLog(folder := tmp_path / "log") for _ in range(2)]
    for log in logs:
        log.ensure([Topic("t", 60)])
        log.append("t", b"kept").result()
    before = logs[0].extent("t")
    for path in list(folder.glob(pattern)):
        shutil.rmtree(path.resolve()) if path.is_dir() else path.unlink()
    for log in logs:
        with pytest.raises(BrokerUnavailable, match="deleted"):
            log.append("t", b"refused").result()
        with pytest.raises(StartOver):
            log.topic_ids(["t"])
        log.close()
    with closing(EmbeddedLog(folder)) as log:
        assert log.extent("t").topic_id == before.topic_id
        assert [record.value for record in read(log, {"t": 0}, 2)][:2] == [b"kept", b"kept"]


def test_an_embedded_log_from_a_newer_release_is_left_alone(tmp_path):
    sqlite3.connect(tmp_path / "log.sqlite").execute("PRAGMA user_version = 99")
    with pytest.raises(FatalError, match="newer release"):
        EmbeddedLog(tmp_path)


def test_topic_names_are_legal_and_distinct():
    assert model_slug("Org/Model_1.5").startswith("org-model-1-5-")
    assert model_slug("a/b") != model_slug("a-b")
    assert Topics("cell").control == Topics("cell.").control == "cell.control"
    assert Topics("").control == "control"
