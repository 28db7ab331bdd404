"""What passes through a gateway, and what does not."""

import asyncio
import gzip
import socket
import ssl
import threading

import pytest
from aiohttp import web

from tests.gateway.harness import CHAT, PREDICTED, WORKER, chat, is_openai_error, request_bytes, topic
from tests.support import wait_until
from tests.support.tls import make_certificate


def everywhere(fleet, path, handler):
    for engine in fleet.engines:
        engine.routes[path] = handler


@pytest.mark.parametrize("status", [200, 201, 307, 400, 401, 429, 501])
def test_bodies_statuses_and_headers_pass_unchanged_and_only_once(fleet, status):
    received = []

    async def echo(request, _):
        received.append((request.raw_path, request.headers, await request.read()))
        headers = [("set-cookie", "a=1"), ("set-cookie", "b=2"), ("connection", "x-hop"), ("x-hop", "1")]
        return web.Response(status=status, body=b"\xff odd ", headers=headers)

    everywhere(fleet, CHAT, echo)
    body = b' {"messages":[{"role":"user","content":"\\u00e9 \xc3\xa9","odd":1.0}],\n"unknown": 1e2} '
    headers = {"authorization": "Bearer k", "x-mine": "1", "connection": "x-ours", "x-ours": "1"}
    reply = fleet.gateway.http.post(f"{CHAT}?a=%2F&b", content=body, headers=headers)
    assert (reply.status_code, reply.content) == (status, b"\xff odd ")
    assert (reply.headers.get_list("set-cookie"), "x-hop" in reply.headers) == (["a=1", "b=2"], False)
    [(target, seen, sent)] = received
    assert (target, sent) == (f"{CHAT}?a=%2F&b", body)
    assert (seen["authorization"], seen["x-mine"], "x-ours" in seen) == ("Bearer k", "1", False)
    assert sum(row["failures"] for row in fleet.gateway.workers().values()) == 0


def test_chunked_and_compressed_requests_and_replies_without_a_body(fleet):
    async def echo(request, _):
        return web.Response(
            status=204 if request.method == "DELETE" else 200, body=await request.read() or b"abc"
        )

    everywhere(fleet, "/v1/thing", echo)
    http = fleet.gateway.http
    assert http.post("/v1/thing", content=iter([b"a", b"b" * 300_000])).content == b"a" + b"b" * 300_000
    assert (
        http.post("/v1/thing", content=gzip.compress(b"c"), headers={"content-encoding": "gzip"}).text == "c"
    )
    for _ in range(4):
        assert http.head("/v1/thing").headers["content-length"] == "3"
        assert http.delete("/v1/thing").status_code == 204
        assert http.get("/v1/thing").text == "abc"


@pytest.mark.parametrize(
    "raw",
    [
        b"HTTP/1.0 200 OK\r\n\r\nwhole",
        b"HTTP/1.1 103 Early Hints\r\nlink: x\r\n\r\nHTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nwhole",
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nwh\r\n3\r\nole\r\n0\r\nx-late: 1\r\n\r\n",
    ],
    ids=["until closed", "interim", "trailer"],
)
def test_every_way_to_frame_a_reply(fleet, raw):
    async def write_raw(request, _):
        for byte in raw:
            request.transport.write(bytes([byte]))
            await asyncio.sleep(0)
        request.transport.close()
        await asyncio.Event().wait()

    everywhere(fleet, "/v1/thing", write_raw)
    reply = fleet.gateway.http.get("/v1/thing")
    assert (reply.status_code, reply.text, "link" in reply.headers) == (200, "whole", False)


def test_each_chunk_leaves_before_the_next_exists(fleet):
    was_read = threading.Semaphore(0)

    async def lockstep(request, _):
        response = web.StreamResponse()
        await response.prepare(request)
        for number in range(5):
            await response.write(b"data: %d\n\n" % number)
            assert await asyncio.to_thread(was_read.acquire, timeout=30)
        return response

    everywhere(fleet, CHAT, lockstep)
    chunks = []
    with fleet.gateway.http.stream("POST", CHAT, json=chat("hi", stream=True)) as reply:
        for chunk in reply.iter_raw():
            chunks.append(chunk)
            was_read.release()
    assert chunks == [b"data: %d\n\n" % number for number in range(5)]


def test_a_slow_client_holds_back_its_own_engine_request_and_no_other(fleet):
    pieces, piece, written = 2000, b"x" * 65_536, []

    async def flood(request, _):
        response = web.StreamResponse(headers={"content-length": str(pieces * len(piece))})
        await response.prepare(request)
        for _ in range(pieces):
            await response.write(piece)
            written.append(1)
        return response

    everywhere(fleet, "/v1/flood", flood)
    with fleet.gateway.http.stream("GET", "/v1/flood") as slow:
        for _ in range(30):
            assert fleet.gateway.post(chat(topic())).status_code == 200
        assert len(written) < pieces / 2  # the rest would be in the gateway's memory
        assert sum(map(len, slow.iter_raw())) == pieces * len(piece)


@pytest.mark.parametrize("begins", [False, True], ids=["waiting", "streaming"])
def test_a_client_that_leaves_cancels_the_engines_request(fleet, begins):
    began, cancelled = [], []

    async def hang(request, _):
        try:
            if begins:
                await (response := web.StreamResponse()).prepare(request)
                await response.write(b"data: {}\n\n")
            began.append(1)
            await asyncio.Event().wait()
        finally:
            cancelled.append(1)

    everywhere(fleet, CHAT, hang)
    with socket.create_connection(fleet.gateway.address) as client:
        client.sendall(request_bytes(chat(topic(), stream=True)))
        wait_until(lambda: began)
        if begins:
            assert client.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: cancelled and not fleet.gateway.status()["gateway"]["open_requests"])
    names = list(fleet.gateway.workers())
    fleet.gateway.wait_for_workers(names, open_requests=0, failures=0)
    assert len(began) == 1


@pytest.mark.parametrize(
    "path",
    [
        *(
            "/",
            "/status",
            "/metrics",
            "/query",
            "/register",
            "/tokenize",
            "/reset_prefix_cache",
            "/v1",
            "/v10/a",
        ),
        *(
            "/v1/../tokenize",
            "/v1/%2e%2e/tokenize",
            "/v1/a%2f..%2f..%2ftokenize",
            "/v1/..\\tokenize",
            "//v1/a",
        ),
        *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/v1/%6coad_lora_adapter", "/v1//loads"),
        "/v1/fault_tolerance/apply",
    ],
)
def test_no_other_route_of_an_engine_or_the_conductor_is_served(fleet, path):
    posts = [sum(method == "POST" for method, _ in engine.seen) for engine in fleet.engines]
    with socket.create_connection(fleet.gateway.address) as client, client.makefile("rb") as reply:
        client.sendall(request_bytes({}, path))
        assert reply.readline().split()[1] == b"404"
    assert [sum(method == "POST" for method, _ in engine.seen) for engine in fleet.engines] == posts


def test_by_default_no_reply_shows_the_choice_and_bodies_have_a_limit(lab):
    gateway = lab.gateway(lab.engine(), "--max-body-bytes=100000", explain=False)
    reply = gateway.post(chat("hi"))
    assert (reply.status_code, {WORKER, PREDICTED} & set(reply.headers)) == (200, set())
    assert is_openai_error(gateway.post(chat("a" * 100_000)), 413)
    assert is_openai_error(gateway.http.get("/metrics"), 404)


def test_https_on_both_sides_and_an_untrusted_engine_gets_nothing(lab, tmp_path):
    certificate, key = make_certificate(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    engine = lab.engine(started=False).start(tls)
    url, flags = engine.simulated.url, (f"--ssl-certfile={certificate}", f"--ssl-keyfile={key}")
    assert "certificate" in lab.gateway(url, ready=False).wait_for_finding("engine_down")["subjects"][0]
    assert engine.seen == []
    gateway = lab.gateway(url, *flags, env={"SSL_CERT_FILE": str(certificate)})
    assert gateway.url.startswith("https://")
    assert gateway.post(chat("hi", stream=True)).text.endswith("[DONE]\n\n")
    assert gateway.findings() == {}


def test_connections_have_a_limit(lab):
    engine = lab.engine(prefill_rate=0.1)
    gateway = lab.gateway(engine, "--max-connections=3")
    for _ in range(3):
        lab.enter_context(socket.create_connection(gateway.address)).sendall(request_bytes(chat("hi")))
        wait_until(lambda count=_ + 1: engine.open_requests == count)
    assert is_openai_error(gateway.http.get("/v1/models"), 503)


def test_only_the_engine_judges_keys_and_the_gateways_own_is_never_lent(lab):
    async def guard(request, handler):
        if request.path.startswith("/v1") and request.headers.get("authorization") != "Bearer sesame":
            return web.json_response({"error": "Unauthorized"}, status=401)
        return await handler(request)

    engine = lab.engine(adapters=("sql",))
    engine.routes["*"] = guard
    with_key = lab.gateway(engine, env={"KVCONDUCTOR_GATEWAY_ENGINE_API_KEY": "sesame\n"})
    without_key = lab.gateway(engine)
    for gateway in (with_key, without_key):
        for headers, status in (({}, 401), ({"authorization": "Bearer sesame"}, 200)):
            assert gateway.post(chat("hi"), headers=headers).status_code == status
            assert gateway.http.get("/v1/models", headers=headers).status_code == status
    assert (with_key.findings(), "sesame" in with_key.log()) == ({}, False)
    assert "ENGINE_API_KEY" in without_key.findings()["engine_wants_key"]["remedy"]
