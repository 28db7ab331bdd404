"""One client cannot take the memory, the descriptors or the time that the others need."""

import asyncio
import contextlib
import json
import resource
import socket
import ssl
import sys
import threading
import types
from pathlib import Path

import httpx
import pytest

from kvconductor import Client
from kvconductor.server import HttpServer, Limits, listen
from kvconductor.server.runner import create_server
from tests.server.wire import (
    JSON,
    RawConnection,
    ask,
    head,
    in_thread,
    query,
    registration,
    request,
    scrape,
    store,
)
from tests.support import A, B, C, X, follow, matched, serve, settle, stored, wait_until
from tests.support.tls import make_certificate

MIB = 1 << 20
HEALTH = head(line="GET /health HTTP/1.1")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and prlimit")


def limits(**changes):
    roomy = {"max_connections": 100, "max_body_bytes": MIB, "max_buffered_bytes": 2 * MIB}
    return Limits(**roomy | {"client_timeout_secs": 60} | changes)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(conductor, stack):
    """Serves the conductor from a thread, with some limits changed."""

    def start(app=None, **changes):
        listener = listen("127.0.0.1", 0)
        server = (
            HttpServer(app, listener, limits(**changes))
            if app
            else create_server(conductor, listener, limits(**changes))
        )
        port = stack.enter_context(in_thread(server, listener))
        return types.SimpleNamespace(
            server=server,
            connect=lambda: stack.enter_context(RawConnection(port)),
            http=stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)),
        )

    conductor.register("w1", model="m", block_size=4)
    conductor.apply_events("w1", store("w1", A + B)["events"])
    return start


def begin_upload(connection, length, route="/query"):
    """Returns once the server has taken or refused the request, with 100 or the refusal."""
    connection.send(
        head(JSON, f"Content-Length: {length}", "Expect: 100-continue", line=f"POST {route} HTTP/1.1")
    )
    return connection.reply()


def refusal(connection):
    status, body = connection.reply()
    return status, body["error"]


def lengthen_replies(conductor):
    for number in range(200):
        conductor.register(f"{number:01000}", model="m", block_size=4)


def test_stalled_uploads_share_a_budget_and_give_way_to_a_smaller_body(start):
    port = start()
    first, second, third = (port.connect() for _ in range(3))
    assert [begin_upload(each, MIB - 200)[0] for each in (first, second)] == [100, 100]
    assert ask(port.http, A + B) == 8  # a short query needs none of the budget
    assert not any(port.server.limit_hits.counts.values())

    assert ask(port.http, A + B + X * 10_000) == 8
    assert refusal(first) == (503, f"busy: requests in flight fill max_buffered_bytes ({2 * MIB}); try again")
    assert first.headers["retry-after"] == "1"
    assert begin_upload(third, MIB - 200)[0] == 100
    second.send(json.dumps(query(A)).ljust(MIB - 200).encode())
    assert second.reply()[0] == 200

    assert scrape(port.http)["http_limit_hits_total", "max_buffered_bytes"] == 1
    (finding,) = port.http.get("/status").json()["findings"]
    assert (finding["code"], finding["subjects"]) == (
        "clients_refused",
        ["this replica (max_buffered_bytes)"],
    )


def test_a_slow_upload_gives_way_to_one_of_its_own_size(start):
    port = start(max_buffered_bytes=1)  # one body of any allowed size always fits
    slow = port.connect()
    assert begin_upload(slow, MIB)[0] == 100
    wait_until(lambda: begin_upload(port.connect(), MIB)[0] == 100)
    assert refusal(slow)[0] == 503


class Holding:
    """An application that answers when it is told to."""

    def __init__(self):
        self.calls, self.release = 0, threading.Event()

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            self.calls += 1
            await asyncio.to_thread(self.release.wait, 30)
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})


def test_requests_that_are_being_answered_keep_their_place_even_if_their_clients_leave(start):
    app = Holding()
    port = start(app, max_connections=3)
    working, left = port.connect(), port.connect()
    for each in (working, left):
        each.send(head(f"Content-Length: {MIB - 200}") + bytes(MIB - 200))
    wait_until(lambda: app.calls == 2)
    left.close()

    status, body = begin_upload(port.connect(), MIB)
    assert (status, "max_buffered_bytes" in body["error"]) == (503, True)
    port.connect().send(HEALTH)
    wait_until(lambda: app.calls == 3)
    for _ in range(5):
        assert refusal(port.connect()) == (503, "busy: max_connections (3) are open; try again")
    assert len(port.server.connections) <= 4

    app.release.set()
    assert working.reply()[0] == 204
    wait_until(lambda: port.http.get("/").status_code == 204)


def test_the_connection_that_has_waited_longest_makes_room(start):
    port = start(max_connections=3)
    idle, stalled, busy = (port.connect() for _ in range(3))
    idle.send(HEALTH)
    assert idle.reply()[0] == 200
    assert begin_upload(stalled, 9)[0] == 100
    for newcomer in (lambda: busy, port.connect, port.connect, lambda: busy):
        connection = newcomer()
        connection.send(HEALTH)
        assert connection.reply() == (200, b"OK")
    assert idle.is_closed_by_server()
    assert refusal(stalled) == (503, "busy: max_connections (3) are open; try again")


def test_unfinished_tls_handshakes_count_as_connections(tmp_path, stack):
    certificate, key = make_certificate(tmp_path)
    with serve("--ssl-certfile", certificate, "--ssl-keyfile", key, "--max-connections", 2) as server:
        mute = [stack.enter_context(RawConnection(server.port)) for _ in range(5)]
        with Client(server.url, tls=ssl.create_default_context(cafile=certificate)) as client:
            assert client.ready()
        assert all(each.is_closed_by_server() for each in mute[:4])
        assert (server.stop(), "ERROR" in server.log()) == (0, False)


@pytest.mark.parametrize(
    "beginning",
    [
        b"POST /query HTTP/1.1\r\nX: ",
        head("Content-Length: 99999"),
        head("Transfer-Encoding: chunked") + b"fffff\r\n",
    ],
    ids=["head", "body", "chunks"],
)
def test_a_request_that_trickles_is_refused_in_the_end(start, beginning):
    port = start(client_timeout_secs=0.2)
    connection = port.connect()
    connection.send(beginning)
    wait_until(lambda: connection.send(b"x") or port.server.limit_hits.counts["client_timeout_secs"])
    assert refusal(connection) == (408, "the request took longer than client_timeout_secs (0.2)")


def test_silent_connections_are_closed_and_busy_ones_kept(start):
    port = start(keep_alive_secs=1)
    mute, idle, busy = (port.connect() for _ in range(3))
    idle.send(HEALTH)
    assert idle.reply()[0] == 200

    def only_busy_is_left():
        busy.send(request(query(A)))
        return busy.reply()[0] == 200 and len(port.server.connections) == 1

    wait_until(only_busy_is_left)
    assert (mute.is_closed_by_server(), idle.is_closed_by_server()) == (True, True)


@pytest.mark.parametrize(
    "asking", [request(query(A)), head(line="GET /workers HTTP/1.1")], ids=["query", "view"]
)
def test_a_client_that_never_reads_is_held_back_and_then_dropped(start, conductor, asking):
    lengthen_replies(conductor)
    port = start(client_timeout_secs=0.2)
    deaf = port.connect()
    with pytest.raises(ConnectionError):  # noqa: PT012 (one of the sends fails)
        for _ in range(1000):
            deaf.send(asking * 1000)
    assert port.server.limit_hits.counts["client_timeout_secs"] == 1
    assert conductor.index.query_stats()["answered"] < 1000
    assert ask(port.http, A + B) == 8


def test_unread_replies_share_the_budget(start):
    async def long_reply(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": bytes(16 * MIB)})

    port = start(long_reply)
    for _ in range(10):
        port.connect().send(HEALTH)
    wait_until(lambda: port.server.limit_hits.counts["max_buffered_bytes"] == 6)
    wait_until(lambda: len(port.server.connections) == 4)

    def reads_it_all():
        with contextlib.suppress(httpx.TransportError):
            return len(port.http.get("/").content) == 16 * MIB

    wait_until(reads_it_all)


def test_others_get_their_turn_between_pipelined_requests(start, conductor):
    port = start()
    greedy, modest = port.connect(), port.connect()
    before, answer = [], conductor.index.answer

    def note(by_hash, *arguments):
        if not before:
            modest.send(request(query(A), line="POST /query_by_hash HTTP/1.1"))
        before.append(by_hash)
        return answer(by_hash, *arguments)

    wait_until(lambda: len(port.server.connections) == 2)
    for connection in list(port.server.connections):
        connection._shared.index = types.SimpleNamespace(answer=note)
    greedy.send(request(query(A)) * 200)
    assert [greedy.reply()[0] for _ in range(200)] == [200] * 200
    assert before.index(True) < 5


def peak_mib(server):
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) >> 10


@pytest.fixture
def capped(stack):
    """A server with the default limits, in the 2 GiB that deploy/kubernetes asks for."""
    server = stack.enter_context(serve(limits={resource.RLIMIT_AS: (2 << 30, 2 << 30)}))
    server.http = stack.enter_context(httpx.Client(base_url=server.url, trust_env=False, timeout=90))
    server.http.post("/register", json=registration()).raise_for_status()
    return server


@on_linux
def test_many_unfinished_bodies_fit_under_a_memory_cap(capped, stack):
    before, most = peak_mib(capped), bytes(60 * MIB)
    for route in ["/query", "/events"] * 18:
        connection = stack.enter_context(RawConnection(capped.port))
        connection.send(head(JSON, f"Content-Length: {64 * MIB}", line=f"POST {route} HTTP/1.1"))
        connection.send(most)
    assert ask(capped.http, X * 100_000) == 0
    assert peak_mib(capped) - before < 400


@on_linux
@pytest.mark.parametrize(
    ("start_of_list", "item", "end_of_list", "status"),
    [
        (b"", b"{},", b"{}", 400),
        (b"", b'{"type":"cleared","medium":"cpu"},', b"{}", 400),
        (b"", b'{"seq_hashes":[1]},', b'{"seq_hashes":[1]}', 200),
        (b"", b'{"token_ids":[1],"block_size":4,"seq_hashes":[]},', b"{}", 400),
        (b'{"type":"removed","block_hashes":[', b"1,", b"1]}", 200),
        (b'{"block_size":1,"block_hashes":[1],"token_ids":[', b"1,", b"1]},{}", 400),
    ],
    ids=["empty", "clears", "removals", "stores", "one-removal", "one-store"],
)
def test_a_body_of_events_takes_memory_in_proportion(capped, start_of_list, item, end_of_list, status):
    before, mib = peak_mib(capped), 8
    events = start_of_list + item * (mib * MIB // len(item)) + end_of_list
    body = b'{"instance_id":"w1","events":[%b]}' % events
    reply = capped.http.post("/events", content=body, headers={"content-type": "application/json"})
    assert reply.status_code == status, reply.text
    assert peak_mib(capped) - before < 16 * mib


@on_linux
def test_connections_leave_descriptors_for_streams_replays_and_snapshots(tmp_path, publishers, stack):
    server = stack.enter_context(serve("--state-dir", tmp_path, limits={resource.RLIMIT_NOFILE: (64, 256)}))
    for _ in range(400):
        stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
    with Client(server.url) as client:
        engine = publishers()
        follow(client, engine)
        engine.send(stored([1], A))
        engine.send(stored([2], B, 1), drop=True)
        engine.send(stored([3], C, 2))
        settle(client, engine)
        assert matched(client, A + B + C) == 12
    assert (server.stop(), "Too many open files" in server.log()) == (0, False)
