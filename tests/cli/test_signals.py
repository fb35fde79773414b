"""A signal ends a process, whatever else it is doing."""

import asyncio
import signal
from types import SimpleNamespace

import pytest

from fairlane.cli.process.roles import Process
from fairlane.schemas.errors import StartOver


async def start_over(signal_number):
    """Runs a process that must restart, and that gets the signal, if any, as it shuts down."""

    async def shut_down():
        if signal_number:
            signal.raise_signal(signal_number)
            # One turn of the loop reads the signal, and the next runs its handler.
            for _ in range(3):
                await asyncio.sleep(0)

    class Restarting(Process):
        async def _start(self, *_):
            self._stack.push_async_callback(shut_down)
            raise StartOver("a topic was deleted")

    common = SimpleNamespace(otlp_traces_endpoint=None, files_url="elsewhere")
    parts = SimpleNamespace(common=common, probes=None, log=SimpleNamespace(close=lambda: None))
    try:
        await Restarting(parts).run(None, None, None)
    except StartOver:
        return "restarts"
    return "exits"


@pytest.mark.parametrize(
    ("number", "outcome"), [(None, "restarts"), (signal.SIGTERM, "exits"), (signal.SIGINT, "exits")]
)
def test_a_signal_is_not_lost_to_a_restart(number, outcome):
    assert asyncio.run(start_over(number)) == outcome
