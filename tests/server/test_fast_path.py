"""Our connections and the query shortcut reply as the application does on plain uvicorn."""

import json
import random
import struct

import msgpack
import pytest
import uvicorn

from kvconductor import Conductor, block_hashes
from kvconductor.server import Limits, create_app, listen
from kvconductor.server.runner import create_server
from tests.server.wire import RawConnection, in_thread, query, request, store
from tests.support import A, B, X

LIMITS = Limits(max_connections=9, max_body_bytes=1 << 20, max_buffered_bytes=1 << 20, client_timeout_secs=60)
TOKEN = "Authorization: Bearer sesame"


@pytest.fixture(scope="module", params=[{"token": "sesame"}, {"identity_mode": "legacy"}], ids=str)
def ports(request):
    """Of our server and of plain uvicorn, before one conductor."""
    with Conductor(max_query_tokens=64, **request.param) as conductor:
        conductor.register("w1", model="m", block_size=4)
        conductor.apply_events("w1", store("w1", A + B)["events"])
        plain = uvicorn.Config(
            create_app(conductor), http="httptools", log_config=None, server_header=False, date_header=False
        )
        first, second = listen("127.0.0.1", 0), listen("127.0.0.1", 0)
        with (
            in_thread(create_server(conductor, first, LIMITS), first) as ours,
            in_thread(uvicorn.Server(plain), second) as theirs,
        ):
            yield ours, theirs


def random_request(rng):
    def mostly(usual, *others):
        return usual if rng.random() < 0.8 else rng.choice(others)

    tokens, model = mostly(A + B, A, X, [], A * 20), mostly("m", "other")
    route, field, words, code = rng.choice(
        [
            ("/query", "token_ids", tokens, "I"),
            ("/query_by_hash", "block_hashes", block_hashes(tokens, 4), "Q"),
        ]
    )
    content_type, body = rng.choice(
        [
            ("application/json", json.dumps({"model": model, field: words}).encode()),
            ("application/msgpack", msgpack.packb({"model": model, field: words})),
            ("application/octet-stream", struct.pack(f"<{len(words)}{code}", *words)),
        ]
    )
    body = mostly(body, b"", body[:-1])
    path = mostly(route, route + "/", route.upper(), route.replace("q", "%71"), f"http://127.0.0.1{route}")
    target = path + mostly(f"?model={model}", "", "?", f"?model={model}#end", f"?model={model}&predict=true")
    version = mostly("1.1", "1.0")
    in_chunks = version == "1.1" and mostly(False, True)
    headers = [
        *mostly(["Host: 127.0.0.1"], [], ["Host: a", "host: b"], ["Host:"]),
        *mostly([TOKEN], [], [TOKEN + "!"], [TOKEN + " \t"], [TOKEN, "Authorization: no"]),
        *mostly([f"Content-Type: {content_type}"], [], ["CONTENT-TYPE: x", f"content-type:{content_type} "]),
        *mostly(
            [], ["Accept: application/msgpack"], ["Origin: http://127.0.0.1"], ["Origin: http://a.invalid"]
        ),
        *mostly(
            [], ["Connection: close"], ["Connection: Keep-Alive"], ["Connection: TE, Close"], ["Upgrade: x"]
        ),
        "Transfer-Encoding: chunked" if in_chunks else f"Content-Length: {len(body)}",
    ]
    if in_chunks:
        body = b"".join(b"%x;note\r\n%b\r\n" % (len(part), part) for part in (body[:3], body[3:]) if part)
        body += b"0\r\n\r\n"
    line = f"{mostly('POST', 'GET', 'PUT')} {target} HTTP/{version}"
    return mostly(b"", b"\r\n") + "\r\n".join([line, *headers, "", ""]).encode() + body


def outcome(port, message):
    """The reply, and the next one if the connection stays open."""
    with RawConnection(port) as connection:
        connection.send(message)
        status, body = connection.reply()
        headers = dict(connection.headers)
        if headers.get("connection") != "close":
            connection.send(request(query(A), TOKEN))
            return status, headers, body, connection.reply()
        assert connection.is_closed_by_server()
        # uvicorn words this one in plain text.
        return (status,) if status == 400 and "HTTP" in str(body) else (status, headers, body)


def test_random_requests_get_the_same_replies(ports):
    rng, statuses = random.Random(11), set()
    for _ in range(600):
        message = random_request(rng)
        ours, theirs = (outcome(port, message) for port in ports)
        assert ours == theirs, message
        statuses.add(ours[0])
    assert statuses >= {200, 400, 403, 404, 405, 413}


def test_only_an_answer_promises_that_identities_are_honoured(http):
    replies = [http.post("/query", json=body) for body in (query(A), {}, query(A, model="other"))]
    assert [(each.status_code, each.headers.get("x-kv-identity-protocol")) for each in replies] == [
        (200, "1"),
        (400, None),
        (404, None),
    ]
