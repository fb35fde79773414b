import gc
import os
import signal
import uuid
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

import fairlane
from devkit.processes import FAIRLANE
from fairlane.cli.settings import DEFAULT_MODEL
from fairlane.text.checkpoints.hub import locate
from fairlane.text.model import load_model

from .brokers import WarmBroker
from .builders import save_tiny_model, save_tiny_pooler
from .deployment import BOTH_LOGS, Deployment

# Triton reads this when it is first imported, which transformers may do.
os.environ["TRITON_INTERPRET"] = "1"
# Tests share the cores, where a thread that spins as it waits holds up the one that it waits for.
os.environ["OMP_WAIT_POLICY"] = "passive"
# A shell's background job ignores Ctrl-C, and would pass that on to the processes under test.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The parts of devkit that use `..` are imported as `fairlane.devkit`.
fairlane.__path__.append(str(Path(__file__).parent.parent))

# A test that uses one of these fixtures, even through another, is left out of `make check`.
MARK_BY_FIXTURE = {"new_broker": "kafka", "real_engine": "real_model", "real_weights": "real_model"}
SHARED_BROKER = "TESTS_SHARED_BROKER"


def pytest_addoption(parser):
    parser.addoption("--one-broker", action="store_true", help="xdist's workers share one Kafka")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    """A JVM is slow to start and slow until it is warm, so one is cheaper than one a worker."""
    if config.getoption("--one-broker"):
        config.add_cleanup((stack := ExitStack()).close)
        os.environ[SHARED_BROKER] = stack.enter_context(WarmBroker()).address


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch makes many objects that stay. Looking through them again costs seconds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def pytest_unconfigure():
    """Triton reports whatever is still frozen at exit as a leak."""
    gc.unfreeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for fixture in MARK_BY_FIXTURE.keys() & item.fixturenames:
            item.add_marker(MARK_BY_FIXTURE[fixture])

    # Files go to the workers in this order. With the long ones first, all finish at about one time.
    # Those that use the browser stay together, so that a worker starts it only once.
    def group(item):
        return item.path.parent if item.path.parent.name == "dashboard" else item.path

    weights = Counter()
    for item in items:
        if limit := item.get_closest_marker("timeout"):
            weights[group(item)] += limit.args[0]
        weights[group(item)] += any(map(item.get_closest_marker, ("kafka", "real_model", "slow")))
    items.sort(key=lambda item: -weights[group(item)])


@pytest.fixture(scope="session")
def new_broker():
    """For a test that harms its broker, or needs other settings. The rest share `kafka`."""
    return WarmBroker


@pytest.fixture(scope="session")
def kafka(new_broker):
    """Tests use only its `address`, since another process may own it."""
    with ExitStack() as stack:
        address = os.environ.get(SHARED_BROKER) or stack.enter_context(new_broker()).address
        yield SimpleNamespace(address=address)


@pytest.fixture(scope="session")
def real_engine():
    """The command whose workers load torch and their model, which takes several seconds."""
    return [FAIRLANE]


@pytest.fixture(scope="session")
def real_weights():
    """The default model's folder."""
    return locate(DEFAULT_MODEL, weights=True)


@pytest.fixture
def unique():
    return uuid.uuid4().hex[:12]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny model"))


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory):
    return save_tiny_pooler(tmp_path_factory.mktemp("embedder"), is_matryoshka=True)


@pytest.fixture(scope="session")
def three_models(tmp_path_factory, tiny, tiny_embedder):
    """The flags that serve `tiny`, `embedder` and `scorer`."""
    scorer = save_tiny_pooler(tmp_path_factory.mktemp("scorer"), is_scorer=True)
    folders = {"tiny": tiny, "embedder": tiny_embedder, "scorer": scorer}
    return [w for n, path in folders.items() for w in ("--model", path, "--served-model-name", n)]


@pytest.fixture(scope="session")
def tiny_model_files(tiny):
    return load_model(tiny, "tiny")


@pytest.fixture(scope="module", params=BOTH_LOGS)
def log_flags(request):
    """Tests that use this run once on each kind of log."""
    return ["--kafka", request.getfixturevalue("kafka").address] if request.param == "kafka" else []


@pytest.fixture
def deployment(tmp_path, tiny, log_flags):
    with Deployment(tmp_path, tiny, log_flags) as fresh:
        yield fresh


@pytest.fixture
def embedded(tmp_path, tiny):
    with Deployment(tmp_path, tiny) as fresh:
        yield fresh


@pytest.fixture
def on_kafka(tmp_path, tiny, kafka):
    with Deployment(tmp_path, tiny, ["--kafka", kafka.address]) as fresh:
        yield fresh
