"""A connection keeps the rules of HTTP, however requests are framed, cut or queued."""

import json
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvconductor.server.transport.limits import MAX_HEAD_BYTES, MAX_HEADERS
from tests.server.wire import (
    JSON,
    RawConnection,
    ask,
    chunked,
    head,
    longest,
    query,
    registration,
    request,
    store,
)
from tests.support import A, B, C, X

LONG_TAIL = X * 100_000
HTTP2_OFFER = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")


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


@pytest.mark.parametrize("frame", [request, chunked])
def test_a_long_body_ends_exactly_where_the_next_request_begins(connection, frame):
    long = frame(query(A + B + LONG_TAIL))
    connection.send(long + long + request(query(A)) + head(line="GET /health HTTP/1.1"))
    assert [matched(connection) for _ in range(3)] == [8, 8, 4]
    assert connection.reply() == (200, b"OK")


@pytest.mark.parametrize("frame", [request, chunked])
def test_requests_may_be_cut_anywhere(connection, http, frame):
    first = frame(query(A + B))
    both = first + request(query(A))
    for cut in range(1, len(first) + 5):
        connection.send(both[:cut])
        http.get("/health")  # the server has now read the first part
        connection.send(both[cut:])
        assert [matched(connection), matched(connection)] == [8, 4]


def test_a_client_that_reads_slowly_gets_every_reply(connection, http):
    count = 1000
    for number in range(50):  # each makes every reply longer, until the sockets' buffers are full
        http.post("/register", json=registration(f"{number:01000}"))
    with ThreadPoolExecutor(1) as sender:
        sent = sender.submit(connection.send, (request(query(A)) + request(query(A + B))) * (count // 2))
        assert [matched(connection) for _ in range(count)] == [4, 8] * (count // 2)
        sent.result()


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
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"GET /health HTTP/1.1\nHost: x\n\n",
        head("Transfer-Encoding: gzip, chunked"),
        head("Transfer-Encoding: chunked") + b"xyz\r\n",
        head("Content-Length: 1", "Transfer-Encoding: chunked"),
    ],
)
def test_what_is_not_http_is_refused(connection, before, nonsense):
    connection.send(before + nonsense)
    if before:
        assert matched(connection) == 4
    assert connection.reply() == (400, {"error": "the request is not valid HTTP/1.1"})
    assert connection.is_closed_by_server()


@pytest.mark.parametrize(
    "beginning",
    [b"POST /query HTTP/1.1\r\nX: " + b"x" * 16 * MAX_HEAD_BYTES, head(*["X: 1"] * MAX_HEADERS)],
    ids=["endless", "many"],
)
def test_a_large_head_is_refused(connection, beginning):
    connection.send(beginning)
    assert connection.reply()[0] == 431


def test_a_client_that_leaves_mid_body_harms_nobody(server, http):
    for line in ("POST /query HTTP/1.1", "POST /events HTTP/1.1"):
        with RawConnection(server.port) as connection:
            connection.send(request(query(A + B), line=line)[:-5])
    assert ask(http, A + B) == 8
    assert "Traceback" not in server.log()


@pytest.mark.parametrize("length", ["", "+1", "1_0", "1 1", "9" * 30, "1\r\nContent-Length: 1"])
def test_a_bad_length_is_refused(connection, length):
    connection.send(head("Content-Type: application/json", f"Content-Length: {length}") + b"{}" * 8)
    assert connection.reply() == (400, {"error": "the request is not valid HTTP/1.1"})


def test_a_body_that_looks_like_a_request_stays_a_body(connection):
    inner = request(query(A))
    for line in ("POST /query HTTP/1.1", "POST /events HTTP/1.1"):
        for offer in ((), HTTP2_OFFER):
            connection.send(head(JSON, f"Content-Length: {len(inner)}", *offer, line=line) + inner)
            assert connection.reply()[0] == 400


@pytest.mark.parametrize("frame", [request, chunked])
def test_an_offer_of_http2_is_ignored_and_the_body_is_kept(connection, frame):
    connection.send(frame(registration("w2"), *HTTP2_OFFER, line="POST /register HTTP/1.1"))
    assert connection.reply() == (201, {"status": "ok"})
    connection.send(frame(query(A + B), *HTTP2_OFFER))
    assert matched(connection) == 8


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_http2(server, http):
    command = [
        "curl",
        "-sS",
        "--noproxy",
        "*",
        "--http2",
        "--json",
        json.dumps(query(A)),
        f"{server.url}/query",
    ]
    assert longest(json.loads(subprocess.check_output(command))) == 4


@pytest.mark.parametrize("count", [1, 3])
def test_a_client_that_closes_its_sending_side_gets_every_reply(connection, count):
    events = request(store("w1", A + B + C), line="POST /events HTTP/1.1")
    connection.send((request(query(A)) + events) * count)
    connection.socket.shutdown(socket.SHUT_WR)
    for _ in range(count):
        assert matched(connection) == 4
        assert connection.reply() == (200, {"status": "ok", "events_applied": 1})
    assert connection.is_closed_by_server()


def test_a_body_of_one_byte_chunks_from_a_client_that_closes_its_sending_side(connection):
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in json.dumps(query(A + B + X * 5000)).encode())
    connection.send(head("Transfer-Encoding: chunked") + chunks + b"0\r\n\r\n")
    connection.socket.shutdown(socket.SHUT_WR)
    assert matched(connection) == 8
