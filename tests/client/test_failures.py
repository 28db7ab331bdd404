"""Retries, time-outs, the breaker and fail-over."""

import asyncio
import contextlib
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvconductor import (
    AsyncClient,
    Client,
    InvalidInputError,
    UnavailableError,
    UnknownInstanceError,
    UnknownModelError,
)
from tests.client.scripted import BROKEN, HANG_UP, NO_MATCH, NO_MODEL, OK, SILENCE, reply
from tests.support import A, serve, wait_until

FAULTS = {
    "500": BROKEN,
    "401": reply(401, {"error": "token"}),
    "proxy": reply(502, b"<h1>Bad Gateway</h1>", "text/html"),
    "foreign-404": reply(404, b"<h1>Not Found</h1>", "text/html"),
    "undecodable": reply(200, b"\xc1", "application/msgpack"),
    "not-http": b"SSH-2.0\r\n",
    "hang-up": HANG_UP,
    "cut-short": (NO_MATCH[:-3], HANG_UP),
    "silence": SILENCE,
}


@pytest.fixture
def dead_url():
    with socket.socket() as bound_but_deaf:
        bound_but_deaf.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_but_deaf.getsockname()[1]}"


def outcomes(client, count):
    results = []
    for _ in range(count):
        try:
            results.append(dict(client.query("m", A)))
        except (UnavailableError, UnknownModelError, InvalidInputError) as error:
            results.append(type(error))
    return results


def test_queries_are_packed_and_share_a_connection(connect, scripted):
    server = scripted(NO_MATCH)
    client = connect(f"{server.url}/behind/proxy/", token="sesame")
    assert outcomes(client, 3) == [{}] * 3
    line, headers, body = server.requests[-1]
    assert line == "POST /behind/proxy/query?model=m&tenant_id=default HTTP/1.1"
    assert (headers["authorization"], headers["accept"]) == ("Bearer sesame", "application/msgpack")
    assert (body, server.connections) == (struct.pack("<4I", *A), 1)


def test_the_token_defaults_to_the_environment(connect, scripted, monkeypatch):
    monkeypatch.setenv("KVCONDUCTOR_TOKEN", "sesame\n")
    server = scripted(NO_MATCH)
    connect(server.url).query("m", A)
    assert server.requests[0][1]["authorization"] == "Bearer sesame"


@pytest.mark.parametrize(
    "script", [[(NO_MATCH, HANG_UP)], [NO_MATCH, HANG_UP] * 5 + [NO_MATCH]], ids=["idle", "racing"]
)
def test_a_connection_that_the_server_closed_is_replaced(connect, scripted, script):
    assert outcomes(connect(scripted(*script).url, breaker_failures=1), 5) == [{}] * 5


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_three_failures_in_a_row_open_the_breaker(connect, scripted, fault):
    server = scripted(fault)
    client = connect(server.url, query_timeout=0.5 if fault is SILENCE else 20)
    assert outcomes(client, 5) == [UnavailableError] * 5
    wait_until(lambda: len(server.requests) >= 3)
    assert len(server.requests) == 3


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_query_fails_over_and_stays_there(connect, scripted, dead_url, fault):
    failing, working = scripted(fault), scripted(NO_MATCH)
    client = connect([dead_url, failing.url, working.url], query_timeout=2 if fault is SILENCE else 20)
    assert outcomes(client, 3) == [{}] * 3
    assert (len(failing.requests), len(working.requests)) == (1, 3)


def test_a_success_resets_the_count(connect, scripted):
    client = connect(scripted(*[BROKEN, BROKEN, NO_MATCH] * 2).url)
    assert outcomes(client, 6) == [UnavailableError, UnavailableError, {}] * 2


def test_a_callers_mistakes_are_no_failures(connect, scripted):
    client = connect(scripted(*[NO_MODEL] * 4, *[reply(400, {"error": "no"})] * 4, NO_MATCH).url)
    assert outcomes(client, 9) == [UnknownModelError] * 4 + [InvalidInputError] * 4 + [{}]


def test_the_breaker_tries_again_after_its_pause(connect, scripted):
    server = scripted(BROKEN, BROKEN, NO_MATCH)
    client = connect(server.url, breaker_failures=1, breaker_pause_secs=0.05)
    wait_until(lambda: outcomes(client, 1) == [{}])
    assert outcomes(client, 2) == [{}] * 2
    assert len(server.requests) == 5


def test_a_probe_ends_the_pause_and_both_ends_are_logged(connect, scripted, caplog):
    server = scripted(BROKEN, BROKEN, BROKEN, NO_MATCH)
    client = connect(server.url, breaker_pause_secs=3600)
    assert outcomes(client, 4) == [UnavailableError] * 4
    server.probe_reply = OK
    wait_until(lambda: outcomes(client, 1) == [{}])
    assert len(server.requests) == 4
    assert caplog.messages == [
        f"{server.url}: status 500: broken; it gets no queries until it answers again",
        f"{server.url} answers queries again",
    ]


def test_a_restarted_server_is_asked_again_without_a_query_to_find_out(connect):
    with serve() as server:
        client = connect(server.url, breaker_pause_secs=3600)
        assert outcomes(client, 1) == [UnknownModelError]
    assert outcomes(client, 4) == [UnavailableError] * 4
    with serve(port=server.port):
        wait_until(lambda: outcomes(client, 1) == [UnknownModelError])


def test_closing_a_client_ends_its_probes(dead_url):
    before = set(threading.enumerate())
    with Client(dead_url, breaker_failures=1, breaker_pause_secs=3600) as client:
        outcomes(client, 1)
        (prober,) = set(threading.enumerate()) - before
    wait_until(lambda: not prober.is_alive())


@pytest.mark.parametrize(
    ("fault", "may_apply"),
    [
        (reply(503, {"error": "etcd did not answer; the change may have been made"}), True),
        (HANG_UP, True),
        (SILENCE, True),
        (FAULTS["proxy"], True),
        (reply(503, {"error": "etcd is away"}), False),
        (FAULTS["401"], False),
    ],
    ids=["late-etcd", "hang-up", "silence", "proxy", "no-etcd", "401"],
)
def test_a_change_that_may_yet_apply_says_so(connect, scripted, dead_url, fault, may_apply):
    first, unknown = scripted(fault), scripted(reply(404, {"error": "instance w1 not found"}))
    timeout = 0.5 if fault is SILENCE else 20
    with pytest.raises(UnavailableError) as raised:
        connect([first.url, dead_url], timeout=timeout).unregister("w1")
    assert ("may yet apply" in str(raised.value)) == may_apply
    # The next replica may not know the worker because the first has removed it.
    with pytest.raises(UnavailableError if may_apply else UnknownInstanceError):
        connect([first.url, unknown.url], timeout=timeout).unregister("w1")


def test_a_burst_shares_a_few_connections(scripted):
    threads, tasks = scripted(NO_MATCH), scripted(NO_MATCH)
    with Client(threads.url, max_connections=3, query_timeout=60) as client, ThreadPoolExecutor(20) as pool:
        assert list(pool.map(lambda _: outcomes(client, 10), range(20))) == [[{}] * 10] * 20

    async def burst():
        async with AsyncClient(tasks.url, max_connections=3, query_timeout=60) as client:
            return await asyncio.gather(*(client.query("m", A) for _ in range(1200)))

    assert not any(asyncio.run(burst()))
    assert (threads.connections <= 3, tasks.connections) == (True, 3)


def test_slow_changes_leave_connections_for_queries(scripted):
    server = scripted(SILENCE, NO_MATCH)

    async def ask_meanwhile():
        async with AsyncClient(server.url, max_connections=1) as client:
            change = asyncio.create_task(client.unregister("w1"))
            await asyncio.to_thread(wait_until, lambda: server.requests)
            assert not await client.query("m", A)
            assert change.cancel()

    asyncio.run(ask_meanwhile())


def test_the_breaker_is_about_queries_alone(connect, scripted):
    no_etcd = reply(503, {"error": "etcd is away"})
    client = connect(scripted(no_etcd, NO_MATCH, BROKEN, OK).url, breaker_failures=1)
    with pytest.raises(UnavailableError, match="etcd is away"):
        client.unregister("w1")
    assert outcomes(client, 3) == [{}, UnavailableError, UnavailableError]
    client.unregister("w1")


def test_a_replica_that_does_not_know_the_model_yet_is_passed_over(connect, scripted, dead_url):
    starting = scripted(NO_MODEL)
    assert outcomes(connect([starting.url, scripted(NO_MATCH).url]), 1) == [{}]
    assert outcomes(connect([starting.url, dead_url]), 1) == [UnknownModelError]


def test_the_error_names_every_url_and_ready_is_false(connect, scripted, dead_url):
    server = scripted(BROKEN)
    client = connect([dead_url, server.url])
    with pytest.raises(UnavailableError, match=f"{dead_url}: .*; {server.url}: .*broken"):
        client.workers()
    assert client.ready() is False


def test_a_cancelled_query_leaves_no_reply_for_the_next(scripted):
    server = scripted(SILENCE, NO_MATCH)

    async def cancel_then_ask():
        async with AsyncClient(server.url, breaker_failures=1) as client:
            task = asyncio.create_task(client.query("m", A))
            await asyncio.to_thread(wait_until, lambda: server.requests)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
            return await client.query("m", A)

    assert not asyncio.run(cancel_then_ask())
    assert server.connections == 2


@pytest.mark.parametrize(
    "url", [[], "", "127.0.0.1:13333", "tcp://127.0.0.1:1", "http://127.0.0.1:99999", "http://u:p@127.0.0.1"]
)
def test_a_wrong_url_is_refused_at_once(url):
    with pytest.raises(InvalidInputError, match="url"):
        Client(url)
