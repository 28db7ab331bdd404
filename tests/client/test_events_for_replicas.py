"""Events reach every replica of a client, also one that is away when they are given."""

import asyncio
import contextlib
import json
import signal

import pytest

from kvconductor import AsyncClient, Client, InvalidInputError, UnavailableError, UnknownInstanceError
from kvconductor.client import backlog
from tests.client.scripted import BROKEN, NO_MATCH, SILENCE, reply
from tests.server.wire import store
from tests.support import A, B, X, matched, serve, wait_until

STORE = store("w1", A + B)["events"]
STORE_X = store("w1", X, block_hashes=[9])["events"]
REMOVE_B = [{"event_type": "removed", "block_hashes": [2]}]
APPLIED = reply(200, {"status": "ok", "events_applied": 1})


@pytest.fixture(scope="module")
def servers():
    with serve() as first, serve("--max-body-bytes", 2000) as second:
        yield first, second


@pytest.fixture
def each(servers):
    """A client of each server alone. Both know w1."""
    with Client(servers[0].url) as first, Client(servers[1].url) as second:
        for client in (first, second):
            client.register("w1", model="m", block_size=4)
        yield first, second
        for client in (first, second):
            client.unregister("w1")


@pytest.fixture
def both(connect, servers, each):
    return connect([server.url for server in servers], query_timeout=1)


@contextlib.contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def posted(server):
    return [json.loads(body)["events"] for line, _, body in server.requests if "/events" in line]


def test_every_replica_has_them_when_the_call_returns(both, each):
    assert both.apply_events("w1", STORE) == 1
    assert [matched(client, A + B) for client in each] == [8, 8]
    with pytest.raises(InvalidInputError):
        both.apply_events("w1", [*REMOVE_B, {}])
    with pytest.raises(UnknownInstanceError):
        both.apply_events("nobody", STORE)
    assert [matched(client, A + B) for client in each] == [8, 8]


def test_a_replica_that_was_away_catches_up_by_itself(both, each, servers):
    with frozen(servers[1]):
        for events in (STORE, REMOVE_B, STORE_X):
            both.apply_events("w1", events)
    wait_until(lambda: matched(each[1], X) == 4)
    assert matched(each[1], A + B) == 4


def test_a_replica_that_learns_of_the_worker_late_gets_its_events(both, each):
    each[1].unregister("w1")
    both.apply_events("w1", STORE)
    each[1].register("w1", model="m", block_size=4)
    wait_until(lambda: matched(each[1], A + B) == 8)


def test_what_a_replica_refuses_is_replaced_by_a_clear(both, each):
    both.apply_events("w1", STORE)
    both.apply_events("w1", REMOVE_B * 100)
    wait_until(lambda: matched(each[1], A + B) == 0)
    assert matched(each[0], A + B) == 4


def test_a_backlog_that_grows_too_long_is_replaced_by_a_clear(both, each, servers, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BYTES", 300)
    both.apply_events("w1", STORE)
    with frozen(servers[1]):
        for events in ([], REMOVE_B, *[STORE_X] * 5):
            both.apply_events("w1", events)
    wait_until(lambda: matched(each[1], X) == 4)
    assert matched(each[1], A + B) == 0


def test_a_replica_that_is_behind_gets_no_query(connect, scripted):
    behind, other = scripted(BROKEN), scripted(APPLIED, BROKEN)
    client = connect([behind.url, other.url])
    client.apply_events("w1", REMOVE_B)
    with pytest.raises(UnavailableError, match="events that it missed"):
        client.query("m", A)
    assert all("/events" in line for line, _, _ in behind.requests)
    behind.script[:] = [APPLIED, NO_MATCH]

    def answers():
        with contextlib.suppress(UnavailableError):
            return not client.query("m", A)

    wait_until(answers)


def test_late_events_do_not_bring_back_an_unregistered_worker(connect, scripted):
    behind, other = scripted(BROKEN), scripted(APPLIED)
    client = connect([other.url, behind.url])
    other_rank = {"data": {"dp_rank": 1, **REMOVE_B[0]}}
    client.apply_events("w1", [*STORE, other_rank], model="m")
    client.unregister("w1")
    wait_until(lambda: posted(behind)[-1] == [other_rank])
    behind.script[:] = [APPLIED]


def test_events_that_no_replica_took_are_not_kept(scripted):
    first, second = scripted(BROKEN, APPLIED), scripted(BROKEN, APPLIED)
    with Client([first.url, second.url]) as client:
        with pytest.raises(UnavailableError):
            client.apply_events("w1", STORE)
        client.apply_events("w1", REMOVE_B)
    assert posted(first) == posted(second) == [STORE, REMOVE_B]


def test_a_cancelled_call_still_reaches_the_rest_and_closing_waits_for_it(scripted):
    first, second = scripted(APPLIED), scripted(SILENCE, APPLIED)

    async def cancel_halfway():
        async with AsyncClient([first.url, second.url], query_timeout=60) as client:
            call = asyncio.create_task(client.apply_events("w1", REMOVE_B))
            await asyncio.to_thread(wait_until, lambda: second.requests)
            call.cancel()
            await asyncio.wait([call])

    asyncio.run(cancel_halfway())
    assert posted(second) == [REMOVE_B, REMOVE_B]
