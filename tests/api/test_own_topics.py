"""A tenant's own Kafka topics, used with nothing but a producer and a consumer."""

import json
import signal
import time
from contextlib import ExitStack, closing

import pytest
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition

from fairlane.broker.backends.kafka_access import KafkaAccess
from fairlane.broker.backends.kafka_own_topics import RequestReader
from fairlane.schemas.policy import InvalidPolicy, parse_policy

from ..deployment import Deployment, eventually, text_of


def request(prompt="Hello", max_tokens=3, **fields):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    return json.dumps({"url": "/v1/completions", "body": body, **fields}).encode()


class Team(ExitStack):
    def __init__(self, address, name):
        super().__init__()
        self.settings = {"bootstrap_servers": address}
        self.requests, self.results = f"{name}.requests", f"{name}.results"
        self.admin = self.enter_context(closing(KafkaAdminClient(**self.settings)))
        self.received, self.headers, self._consumer = [], {}, None

    def create(self, topic, partitions=3, **configs):
        wanted = {topic: {"num_partitions": partitions, "configs": configs}}
        self.admin.create_topics(wanted, wait_for_metadata=True)

    def policy(self, **settings):
        topics = {"requests": self.requests, "results": self.results}
        return {"acme": {"keys": ["key"], "admin": True, "topics": topics} | settings}

    def send(self, records, partition=None, headers=None, **settings):
        with closing(KafkaProducer(**self.settings, **settings)) as producer:
            sent = [producer.send(self.requests, v, k, headers, partition) for k, v in records]
            for each in sent:
                each.get(60)

    def answers(self, *keys):
        """The last result for each key, once those that are named have one."""
        if self._consumer is None:
            self._consumer = KafkaConsumer(**self.settings, auto_offset_reset="earliest")
            self.enter_context(closing(self._consumer))
            numbers = eventually(lambda: self._consumer.partitions_for_topic(self.results))
            self._consumer.assign([TopicPartition(self.results, n) for n in numbers])

        def has_all():
            for batch in self._consumer.poll(200).values():
                self.received += [(each.key, json.loads(each.value)) for each in batch]
                self.headers |= {each.key: each.headers for each in batch}
            return set(keys) <= dict(self.received).keys()

        eventually(has_all, 120)
        return dict(self.received)


@pytest.fixture
def team(kafka, unique):
    with Team(kafka.address, unique) as team:
        yield team


@pytest.fixture(scope="module")
def shared(tmp_path_factory, tiny, kafka):
    with Deployment(tmp_path_factory.mktemp("topics"), tiny, ["--kafka", kafka.address]) as fresh:
        yield fresh.enter_context(fresh.api(role="serve").with_key("key"))


def all_jobs(api):
    jobs = []
    while page := api.jobs(limit=100, **{"after": jobs[-1]["id"]} if jobs else {}):
        jobs += page
    return jobs


def test_a_result_is_the_ended_job_and_a_bad_record_blocks_nothing(shared, team):
    team.create(team.requests, 1)
    team.create(team.results, **{"max.message.bytes": "8000", "cleanup.policy": "compact"})
    bad = {
        b"text": (b"\xff not JSON", "invalid_json"),
        b"avro": (b"\0\0\0\0\7\x0aHello", "invalid_json"),
        b"tombstone": (None, "invalid_json"),
        b"field": (request(colour="red"), "invalid_request"),
        b"model": (
            b'{"body": {"model": "x", "messages": [{"role": "user", "content": "a"}]}}',
            "model_not_found",
        ),
        b"k" * 1025: (request(), "invalid_request"),
    }
    good = {b"\0\xff": request(lane="interactive", metadata={"a": "b"}), None: request()}
    good |= {b"framed": b"\0\0\0\1{" + request(), b"big": request("Hi", 1500)}
    headers = [("kafka_correlationId", b"\0\xff\x10"), ("tag", b"a"), ("tag", b""), ("é", b"b")]
    records = [*((k, v) for k, (v, _) in bad.items()), *good.items()]
    team.send(records, headers=[*headers, ("__TypeId__", b"com.example.Request")])
    team.send([(b"heavy", request())], headers=[("trace", b"x" * 20_000)])
    shared.set_policy(tenants=team.policy(max_lane="standard"))
    answers = team.answers(*bad, b"\0\xff", b"", b"framed", b"big")
    assert all(team.headers[key] == headers for key in (*bad, b"framed", b"big"))
    eventually(lambda: team.answers() and len(team.received) == len(records) + 1)
    # The last record's result is too large with its headers, so it has no key either.
    keyless, heavy = sorted((v for k, v in team.received if not k), key=lambda v: v["status"])
    assert (heavy["error"]["param"], heavy["record"]["offset"]) == ("headers", len(records))
    for offset, (key, (_, code)) in enumerate(bad.items()):
        assert answers[key]["record"] == {"topic": team.requests, "partition": 0, "offset": offset}
        assert (answers[key]["status"], answers[key]["error"]["code"]) == ("failed", code)
    job = answers[b"\0\xff"]
    assert (job == shared.job(job), job["lane"], job["tenant"]) == (True, "standard", "acme")
    assert text_of(keyless) == text_of(answers[b"framed"]) == text_of(job)
    big = answers[b"big"]
    assert (big["status"], big["result"]) == ("completed", None)
    assert (big["error"]["code"], bool(text_of(shared.job(big)))) == ("result_too_large", True)


def test_a_scheduled_record_lets_later_ones_pass_and_runs_at_its_time(shared, team):
    team.create(team.requests, 1)
    team.create(team.results, 1)
    soon = time.time() + 1
    times = {b"tomorrow": soon + 86400, b"never": soon + 864000, b"soon": soon}
    team.send([(key, request(start_at=at)) for key, at in times.items()])
    shared.set_policy(tenants=team.policy())
    answers = team.answers(b"never", b"soon")
    assert answers[b"never"]["error"]["param"] == "start_at"
    assert answers[b"soon"]["started_at"] >= soon
    (waiting,) = shared.jobs(status="queued")
    assert shared.cancel(waiting) == team.answers(b"tomorrow")[b"tomorrow"]


def test_records_wait_for_a_budget_and_those_that_kafka_removes_are_reported(shared, team):
    team.create(team.requests, 1)
    team.create(team.results, 1)
    shared.set_policy(tenants=team.policy())
    team.send([(b"first", request())])
    team.answers(b"first")
    shared.set_policy(tenants=team.policy(tokens_per_month=1))
    keys = [b"%d" % offset for offset in range(1, 41)]
    team.send([(key, request()) for key in keys], linger_ms=200)
    team.admin.delete_records({TopicPartition(team.requests, 0): 38})
    lost = team.answers(None)[None]
    assert (lost["error"]["code"], lost["record"]["last_offset"]) == ("records_lost", 37)
    assert set(team.answers()) == {b"first", None}

    shared.set_policy(tenants=team.policy())
    kept = keys[: lost["record"]["offset"] - 1] + keys[37:]
    answers = team.answers(*kept)
    assert set(answers) == {b"first", None, *kept}
    assert {answers[key]["status"] for key in kept} == {"completed"}


def test_a_new_tenant_of_the_same_name_gets_none_of_the_old_ones_results(on_kafka, team):
    team.create(team.requests, 1)
    team.create(team.results, 1)
    api, staff = on_kafka.api().with_key("staff"), {"staff": {"keys": ["staff"], "admin": True}}
    team.send([(b"old", request())])
    api.set_policy(tenants=staff | team.policy())
    group = f"{on_kafka.log_flags[-1]}.requests.acme"
    eventually(lambda: any(m.offset for m in team.admin.list_group_offsets(group)[group].values()))
    api.set_policy(tenants=staff)
    seen = {"If-Match": api.get("/admin/policy").headers["ETag"]}
    again = {"tenants": staff | team.policy(keys=["new"])}
    api.put("/admin/policy", json=again, headers=seen).raise_for_status()
    on_kafka.worker()
    team.send([(b"new", request(max_tokens=50))])
    assert set(team.answers(b"new")) == {b"new"}


def test_a_new_reader_repeats_only_what_waits_and_reports_what_is_gone(kafka, team):
    def read(waiting_offsets):
        """The offsets and gaps that a new reader finds."""
        records, removed = [], []
        with closing(RequestReader(access, team.requests, team.requests)) as reader:
            while not records:
                records, gaps = reader.poll(32, [])
                removed += [each.offsets for each in gaps]
            reader.poll(32, [each for each in records if each.offset in waiting_offsets])
        return [each.offset for each in records], removed

    access = KafkaAccess([kafka.address])
    team.create(team.requests, 1)
    team.send([(None, b"{}")] * 6)
    assert read({1, 3, 4}) == ([0, 1, 2, 3, 4, 5], [])
    assert read({1, 4}) == ([1, 3, 4], [])
    team.admin.delete_records({TopicPartition(team.requests, 0): 2})
    assert read({4}) == ([4], [range(1, 2)])


def test_any_codec_transactions_new_partitions_and_a_topic_that_is_made_again(shared, team):
    shared.set_policy(tenants=team.policy())
    eventually(lambda: {team.requests} <= set(team.admin.list_topics()))
    keys = [b"gzip", b"snappy", b"lz4", b"zstd"]
    for key in keys:
        team.send([(key, request("Hello " * 99))], compression_type=key.decode())
    with closing(KafkaProducer(**team.settings, transactional_id=team.requests)) as producer:
        producer.init_transactions()
        for key, end in {b"aborted": "abort", b"committed": "commit"}.items():
            producer.begin_transaction()
            producer.send(team.requests, request(), key).get(60)
            getattr(producer, f"{end}_transaction")()
    team.admin.create_partitions({team.requests: 2})
    eventually(lambda: len(team.admin.describe_topics([team.requests])[0]["partitions"]) == 2)
    team.send([(b"added", request())], partition=1)
    team.answers(*keys, b"committed", b"added")

    team.admin.delete_topics([team.requests])
    eventually(lambda: team.requests not in team.admin.list_topics())
    team.create(team.requests, 1)
    later = [b"%d" % n for n in range(12)]
    team.send((key, request()) for key in later)
    answers = team.answers(*later)
    assert set(answers) == {*keys, b"committed", b"added", *later}
    assert len({job["id"] for _, job in team.received if job["status"] == "completed"}) == 18


def test_each_record_is_one_job_through_a_full_queue_a_crash_and_a_rewind(on_kafka, team):
    keys = [b"%d" % n for n in range(120)]
    team.create(team.requests)
    team.create(team.results)
    team.send((key, request()) for key in keys)
    first = on_kafka.api("--lease-s", 4).with_key("key")
    first.set_policy(tenants=team.policy(max_queued=20))
    eventually(lambda: len(all_jobs(first)) == 20)
    first.server.process.send_signal(signal.SIGKILL)

    second = on_kafka.api("--lease-s", 4).with_key("key")
    on_kafka.worker()
    team.answers(*keys)
    second.server.stop()
    group = f"{on_kafka.log_flags[-1]}.requests.acme"
    assert sum(m.offset for m in team.admin.list_group_offsets(group)[group].values()) > 80
    team.admin.delete_groups([group])

    third = on_kafka.api().with_key("key")
    team.send([(b"last", request())])
    eventually(
        lambda: sum(m.offset for m in team.admin.list_group_offsets(group)[group].values()) == 121
    )
    team.answers(b"last")
    pairs = {(key, job["id"], job["status"]) for key, job in team.received}
    assert sorted((key, status) for key, _, status in pairs) == sorted(
        (key, "completed") for key in [*keys, b"last"]
    )
    assert len(all_jobs(third)) == 121


def test_topics_that_cannot_work_are_refused(shared, embedded, team):
    def tenants(*pairs):
        return {
            f"t{n}": {"topics": {"requests": a, "results": b}} for n, (a, b) in enumerate(pairs)
        }

    for pairs in ([("a", "a")], [("a", "b"), ("a", "c")], [("a", "b"), ("b", "c")], [("a b", "c")]):
        with pytest.raises(InvalidPolicy, match=r"no other use|topic's name"):
            parse_policy({"tenants": tenants(*pairs)})
    reply = embedded.api().put("/admin/policy", json={"tenants": team.policy()})
    assert "need --kafka" in reply.json()["error"]["message"]
    words = shared.server.process.args
    team.results = f"{words[words.index('--topic-prefix') + 1]}.control"
    reply = shared.put("/admin/policy", json={"tenants": team.policy()})
    assert "the service's own topics" in reply.json()["error"]["message"]
