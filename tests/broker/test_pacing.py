"""When a process fetches and writes. The intervals are an hour, so only an event ends a wait."""

import asyncio
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from fairlane.broker import pacing
from fairlane.schemas.errors import BrokerUnavailable


@pytest.fixture(autouse=True)
def long_intervals(monkeypatch):
    monkeypatch.setattr(pacing, "_LINGER_S", 3600)
    monkeypatch.setattr(pacing._TokenBucket, "take", lambda self, interval_s: interval_s and 3600)


async def waits(task):
    for _ in range(5):
        await asyncio.sleep(0)
    return not task.done()


def test_a_fetch_is_delayed_only_while_nothing_urgent_is_awaited():
    async def play():
        pacer, has_come = pacing.FetchPacer(), asyncio.Event()
        fetch = asyncio.create_task(pacer.wait())
        assert await waits(fetch)
        pacer.fetch_quickly_until(lambda: True)
        assert await waits(fetch)
        pacer.fetch_quickly_until(has_come.is_set)
        assert not await waits(fetch)
        assert not await waits(asyncio.create_task(pacer.wait()))
        has_come.set()
        assert await waits(asyncio.create_task(pacer.wait()))

    asyncio.run(play())


def test_what_never_comes_stops_being_urgent(monkeypatch):
    async def play():
        (pacer := pacing.FetchPacer()).fetch_quickly_until(lambda: False)
        assert await waits(asyncio.create_task(pacer.wait()))

    monkeypatch.setattr(pacing, "WRITE_TIMEOUT_S", 0)
    asyncio.run(play())


def slow_writes():
    """Writes, and the futures by which a test acknowledges them."""
    sent = []
    log = SimpleNamespace(append=lambda *_: sent.append(Future()) or sent[-1])
    log.hold_appends = lambda: lambda: None
    return pacing.Writes(log), sent


def test_writes_wait_together_for_the_one_in_flight_but_not_for_long(monkeypatch):
    async def play():
        writes, sent = slow_writes()
        assert not await waits(asyncio.create_task(writes.next_group()))
        assert await waits(asyncio.create_task(writes.send("t", b"", None)))
        later = [asyncio.create_task(writes.next_group()) for _ in range(3)]
        assert all([await waits(each) for each in later])
        sent[0].set_result(None)
        await asyncio.gather(*later)
        monkeypatch.setattr(pacing, "_LINGER_S", 0.001)
        assert await waits(asyncio.create_task(writes.send("t", b"", None)))
        await writes.next_group()

    asyncio.run(play())


def test_unacknowledged_writes_are_bounded_even_when_their_callers_give_up():
    async def play():
        writes, sent = slow_writes()
        large = bytes(pacing.MAX_UNACKNOWLEDGED_BYTES)
        first = asyncio.create_task(writes.send("t", large, None))
        assert await waits(first)
        first.cancel()
        assert not await waits(first)
        with pytest.raises(BrokerUnavailable, match="too many"):
            await writes.send("t", b"x", None)
        sent[0].set_result(None)
        await writes.next_group()
        assert await waits(asyncio.create_task(writes.send("t", b"x", None)))

    asyncio.run(play())


def test_the_writes_of_one_turn_are_handed_to_the_log_together():
    async def play():
        calls = []
        log = SimpleNamespace(
            append=lambda *_: calls.append("append") or Future(),
            hold_appends=lambda: calls.append("hold") or (lambda: calls.append("release")),
        )
        writes = pacing.Writes(log)
        for count in (3, 1):
            sends = [asyncio.create_task(writes.send("t", b"", None)) for _ in range(count)]
            assert await waits(sends[0])
            assert calls == ["hold", *["append"] * count, "release"]
            calls.clear()

    asyncio.run(play())
