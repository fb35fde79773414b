import os
import signal
import uuid
from pathlib import Path

import pytest

import fairlane
from devkit.kafka_broker import KafkaBroker
from fairlane.text.model import load_model

from .builders import save_tiny_model
from .deployment import Deployment

# Triton reads this when it is first imported, which transformers may do.
os.environ["TRITON_INTERPRET"] = "1"
# Tests share the cores, where a thread that spins as it waits holds up the one that it waits for.
os.environ["OMP_WAIT_POLICY"] = "passive"
# A shell's background job ignores Ctrl-C, and would pass that on to the processes under test.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The parts of devkit that use `..` are imported as `fairlane.devkit`.
fairlane.__path__.append(str(Path(__file__).parent.parent))


@pytest.fixture(scope="session")
def kafka():
    with KafkaBroker(brief=True) as broker:
        yield broker


@pytest.fixture
def unique():
    return uuid.uuid4().hex[:12]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny model"))


@pytest.fixture(scope="session")
def tiny_model_files(tiny):
    return load_model(tiny, "tiny")


@pytest.fixture(scope="module", params=["embedded", "kafka"])
def log_flags(request):
    """Tests that use this run once on each kind of log."""
    return ["--kafka", request.getfixturevalue("kafka").address] if request.param == "kafka" else []


@pytest.fixture
def deployment(tmp_path, tiny, log_flags):
    with Deployment(tmp_path, tiny, log_flags) as fresh:
        yield fresh


@pytest.fixture
def on_kafka(tmp_path, tiny, kafka):
    with Deployment(tmp_path, tiny, ["--kafka", kafka.address]) as fresh:
        yield fresh
