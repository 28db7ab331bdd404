"""The shortcut for queries keeps every rule of HTTP that uvicorn keeps."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvconductor.server.fast_path import MAX_HEAD_BYTES
from kvconductor.server.runner import create_server
from tests.server.wire import (
    MAX_BODY_BYTES,
    RawConnection,
    ask,
    head,
    longest,
    query,
    registration,
    request,
    store,
)
from tests.support import A, B, C, X, wait_until

LONG_TAIL = X * 100_000


@pytest.fixture
def connection(server, http):
    with RawConnection(server.port) as connection:
        yield connection


def matched(connection):
    status, body = connection.reply()
    assert status == 200, body
    return longest(body)


def test_pipelined_requests_are_answered_in_order_and_see_each_other(connection):
    events = request(store("w1", A + B + C), line="POST /events HTTP/1.1")
    connection.send(request(query(A)) + request(query(A + B + C)) + events + request(query(A + B + C)))
    assert [matched(connection), matched(connection)] == [4, 8]
    assert connection.reply() == (200, {"status": "ok", "events_applied": 1})
    assert matched(connection) == 12
    connection.send(request(query(A)))
    assert matched(connection) == 4


def test_a_long_body_ends_exactly_where_the_next_request_begins(connection):
    long = request(query(A + B + LONG_TAIL))
    connection.send(long + long + request(query(A)) + head(line="GET /health HTTP/1.1"))
    assert [matched(connection) for _ in range(3)] == [8, 8, 4]
    assert connection.reply() == (200, b"OK")


def test_a_request_may_be_cut_anywhere(connection, http):
    whole = request(query(A + B))
    for cut in range(1, len(whole)):
        connection.send(whole[:cut])
        http.get("/health")  # the server has now read the first part
        connection.send(whole[cut:])
        assert matched(connection) == 8


def test_a_client_that_reads_slowly_gets_every_reply(connection, http):
    count = 1000
    for number in range(50):  # each makes every reply longer, until the sockets' buffers are full
        http.post("/register", json=registration(f"{number:01000}"))
    with ThreadPoolExecutor(1) as sender:
        sent = sender.submit(connection.send, (request(query(A)) + request(query(A + B))) * (count // 2))
        assert [matched(connection) for _ in range(count)] == [4, 8] * (count // 2)
        sent.result()


def test_chunked_body(connection):
    body = json.dumps(query(A + B)).encode()
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:9], body[9:], b""))
    connection.send(head("Transfer-Encoding: chunked") + chunks)
    assert matched(connection) == 8
    assert connection.headers["x-kv-identity-protocol"] == "1"


def test_expect_continue(connection):
    first, _, body = request(query(A + B), "Expect: 100-continue").partition(b"\r\n\r\n")
    connection.send(first + b"\r\n\r\n")
    assert connection.reply()[0] == 100
    connection.send(body)
    assert matched(connection) == 8


@pytest.mark.parametrize("tail", [[], LONG_TAIL], ids=["short", "long"])
@pytest.mark.parametrize(
    ("version", "headers"), [("1.1", ["Connection: close"]), ("1.0", []), ("1.0", ["Connection: keep-alive"])]
)
def test_closes_after_a_last_request(connection, version, headers, tail):
    connection.send(request(query(A + tail), *headers, line=f"POST /query HTTP/{version}"))
    assert matched(connection) == 4
    assert connection.headers["connection"] == "close"
    assert connection.is_closed_by_server()


@pytest.mark.parametrize("before", [b"", request(query(A))], ids=["first", "second"])
@pytest.mark.parametrize(
    "nonsense",
    [
        b"\x16\x03\x01 hello",
        head("Content-Length: x"),
        head("Content-Length: 1", "Transfer-Encoding: chunked"),
    ],
)
def test_what_is_not_http_is_refused(connection, before, nonsense):
    connection.send(before + nonsense)
    if before:
        assert matched(connection) == 4
    assert connection.reply() == (400, {"error": "the request is not valid HTTP/1.1"})
    assert connection.is_closed_by_server()


def test_endless_headers_are_refused(connection):
    connection.send(b"POST /query HTTP/1.1\r\nX: ")
    with pytest.raises(ConnectionError):  # noqa: PT012 (one of the sends fails)
        for _ in range(64):
            connection.send(b"x" * MAX_HEAD_BYTES)
    assert connection.reply()[0] == 431


def test_a_client_that_leaves_mid_body_harms_nobody(server, http):
    for line in ("POST /query HTTP/1.1", "POST /events HTTP/1.1"):
        with RawConnection(server.port) as connection:
            connection.send(request(query(A + B), line=line)[:-5])
    assert ask(http, A + B) == 8
    assert "Traceback" not in server.log()


def test_silent_connections_are_closed_and_busy_ones_kept(conductor):
    conductor.register("w1", model="m", block_size=4)
    server = create_server(conductor, keep_alive_secs=1)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(2) as threads:
        port = listener.getsockname()[1]
        threads.submit(server.run, [listener])
        try:
            with RawConnection(port) as mute, RawConnection(port) as idle, RawConnection(port) as stalled:
                idle.send(request(query(A)))
                assert matched(idle) == 0
                stalled.send(request(query(A))[:-1])
                closed = threads.submit(lambda: all(c.is_closed_by_server() for c in (mute, idle, stalled)))
                with RawConnection(port) as busy:
                    # The application's reply starts a timer, which queries must stop.
                    busy.send(request(query(A)) + head(line="GET /health HTTP/1.1"))
                    assert [busy.reply()[0] for _ in range(2)] == [200, 200]

                    def ask_until_done():
                        was_done = closed.done()
                        busy.send(request(query(A)))
                        return matched(busy) == 0 and was_done

                    wait_until(ask_until_done)
                assert closed.result()
        finally:
            server.should_exit = True


def test_a_head_that_differs_from_the_usual_one_is_read_anew(connection):
    usual = request(query(A + B))
    for other, status in [
        (usual.replace(b"/query", b"/guery"), 404),
        (usual.replace(b"application/json", b"application/msgpack"), 400),
        (request(query(A + B), "Origin: http://example.invalid"), 403),
        (head("Content-Type: application/json", "Content-Length: 0"), 400),
        (head("Content-Type: application/json", f"Content-Length: {MAX_BODY_BYTES + 1}"), 413),
    ]:
        for _ in range(2):
            connection.send(usual)
            assert matched(connection) == 8
        connection.send(other)
        assert connection.reply()[0] == status


@pytest.mark.parametrize("length", ["", "+1", "1_0", "1 1", "9" * 30, "1\r\nContent-Length: 1"])
def test_the_usual_head_with_a_bad_length_is_refused(connection, length):
    connection.send(request(query(A)))
    assert matched(connection) == 4
    connection.send(head("Content-Type: application/json", f"Content-Length: {length}") + b"{}" * 8)
    assert connection.reply() == (400, {"error": "the request is not valid HTTP/1.1"})


def test_a_body_that_looks_like_the_usual_request_stays_a_body(connection, http):
    usual = request(query(A))
    for line in ("POST /query HTTP/1.1", "POST /events HTTP/1.1"):
        connection.send(usual)
        assert matched(connection) == 4
        connection.send(head("Content-Type: application/json", f"Content-Length: {len(usual)}", line=line))
        http.get("/health")  # the server has now read the head
        connection.send(usual)
        assert connection.reply()[0] == 400


def test_a_header_that_looks_like_the_usual_request_stays_a_header(connection):
    usual = request(query(A))
    connection.send(usual + b"GET /health HTTP/1.1\r\nX-Note: ")
    assert matched(connection) == 4
    connection.send(usual)
    assert connection.reply() == (200, b"OK")
