"""How much offline work stays open on an upstream while chats stream."""

from dataclasses import replace
from itertools import groupby

import pytest

from fairlane.core.ledger import Ledger
from fairlane.engine.interface import Limits
from fairlane.engine.upstream.pace import ChatPace
from fairlane.engine.upstream.slots import Call, assign_slots

from ..builders import request

LIMITS = Limits(32, 10**6, 4096, 10**6, is_upstream=True)


@pytest.mark.parametrize("cost", [0.5, 0.1, 0.01])
@pytest.mark.parametrize("chats", [1, 8])
def test_it_finds_the_load_at_which_a_chat_takes_twice_as_long(cost, chats):
    def token_s(offline):
        return 1 + cost * (chats + offline)

    pace, tried = ChatPace(), []
    for _ in range(400):
        tried.append(offline := pace.most_offline(chats))
        pace.observe(token_s(offline), chats, offline)
    assert tried[0] == 0
    assert 1.7 < token_s(tried[-1]) / token_s(0) <= 2


def test_where_batching_gains_nothing_chats_run_alone_until_that_is_measured_again():
    pace, tried = ChatPace(), []
    for _ in range(1500):
        tried.append(offline := pace.most_offline(1))
        pace.observe(1 + 0.9 * offline, 1, offline)
    assert [offline for offline, _ in groupby(tried)] == [0, 4, 0, 4, 0]


def test_calls_that_the_server_has_cached_all_return_at_once():
    calls = [Call(request(n, 200, 99, priority=10), [], is_cached=n < 8) for n in range(10)]
    assert assign_slots(calls, Ledger(), replace(LIMITS, max_num_batched_tokens=256), ()) == (
        [],
        calls[:9],
    )


@pytest.mark.parametrize(("grammar", "filled"), [(None, 32), ("start: /a/", 30)])
def test_the_reserve_is_lent_only_to_calls_that_can_make_way(grammar, filled):
    calls = [Call(request(n, 10, 99, priority=10, grammar=grammar), []) for n in range(40)]
    for call in assign_slots(calls, Ledger(), LIMITS, (), lends_reserve=True)[1]:
        call.is_open, call.generated = True, [9]
    assert sum(each.is_open for each in calls) == filled
    chat = Call(request("chat", 5, 99, priority=0), [])
    assert assign_slots([*calls, chat], Ledger(), LIMITS, (), lends_reserve=True) == (
        calls[: filled // 32],
        [chat],
    )


def test_offline_calls_make_way_and_return_but_a_lane_that_is_owed_gets_its_turn():
    offline = [Call(request(n, 10 + n, 99, priority=10), []) for n in range(8)]
    chat, ledger = Call(request("chat", 5, 99, priority=0, watched=True), []), Ledger()

    def dealt(calls, most):
        closing, opening = assign_slots(calls, ledger, LIMITS, (), most)
        for call in (*closing, *opening):
            call.is_open = call in opening
        return [call for call in calls if call.is_open]

    assert dealt(offline, None) == offline
    assert dealt([*offline, chat], 2) == [*offline[-2:], chat]
    ledger.charge(chat.flow, 0, 10_000)
    assert len(dealt([*offline, chat], 2)) > 3
    assert dealt(offline, None) == offline
