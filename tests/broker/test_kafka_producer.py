"""The producer is replaced whatever goes wrong with the old one or the new."""

from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from kafka.errors import KafkaTimeoutError

from fairlane.broker.backends import kafka_producer
from fairlane.schemas.errors import BrokerUnavailable

from ..deployment import eventually


def test_errors_that_are_not_kafkas_do_not_end_the_replacing(monkeypatch):
    broken, sound = Mock(), Mock()
    broken.send.side_effect = KafkaTimeoutError()
    broken.close.side_effect = RuntimeError("its thread has gone")
    ack = SimpleNamespace(offset=7, timestamp=1000)
    sound.send.return_value.add_callback = lambda landed: landed(ack)
    connect = Mock(side_effect=[broken, RuntimeError("can't start new thread"), sound])
    monkeypatch.setattr(kafka_producer, "KafkaProducer", connect)
    producer = kafka_producer.Producer({})

    producer.send("topic", b"a", None, first := Future())
    with pytest.raises(BrokerUnavailable):
        first.result(60)
    eventually(lambda: connect.call_count == 3)
    producer.send("topic", b"b", None, second := Future())
    assert second.result(60) == (7, 1.0)
