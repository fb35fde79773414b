import uuid

import pytest

from devkit.kafka_broker import KafkaBroker


@pytest.fixture(scope="session")
def kafka():
    with KafkaBroker() as broker:
        yield broker


@pytest.fixture
def unique():
    return uuid.uuid4().hex[:12]
