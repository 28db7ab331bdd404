"""Engines that fail, die, freeze and return, and a gateway that is told to stop."""

import asyncio
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from aiohttp import web

from tests.gateway.harness import CHAT, PREDICTED, WORKER, cached, chat, is_openai_error, topic
from tests.support import free_port, wait_until


async def answer_500(*_):
    return web.json_response({"error": {"message": "boom"}}, status=500)


async def hang_up(request, _):
    request.transport.abort()
    await asyncio.Event().wait()


async def hang_up_after_the_headers(request, handler):
    await web.StreamResponse().prepare(request)
    await asyncio.sleep(0.01)
    await hang_up(request, handler)


async def stream_an_error(request, _):
    await (response := web.StreamResponse()).prepare(request)
    await response.write(b'data: {"error": {"message": "dead", "code": 500}}\n\ndata: [DONE]\n\n')
    return response


async def speak_no_http(request, _):
    request.transport.write(b"SSH-2.0\r\n")
    await asyncio.Event().wait()


def test_a_request_that_fails_before_its_first_byte_goes_to_another_engine(lab):
    faults = (answer_500, hang_up, hang_up_after_the_headers, stream_an_error, speak_no_http)
    pairs = {fault: [lab.engine(model=fault.__name__) for _ in range(2)] for fault in faults}
    gateway = lab.gateway(*(engine for pair in pairs.values() for engine in pair))
    for fault, (bad, good) in pairs.items():
        bad.routes[CHAT] = fault
        for _ in range(20):
            reply = gateway.post(chat(topic(), model=fault.__name__, stream=True))
            assert (reply.status_code, reply.headers[WORKER]) == (200, good.name), fault
            assert reply.text.endswith("[DONE]\n\n")
        workers = gateway.workers()
        assert workers[bad.name]["failures"] == workers[bad.name]["requests"] > 0, fault
        assert workers[good.name]["failures"] == 0


def test_when_every_engine_fails_three_are_tried_and_the_last_reply_is_relayed(lab):
    engines = [lab.engine() for _ in range(5)]
    gateway = lab.gateway(*engines)
    for engine in engines:
        engine.routes[CHAT] = answer_500
    reply = gateway.post(chat("hi"))
    assert (reply.status_code, reply.json()) == (500, {"error": {"message": "boom"}})
    assert sorted(engine.seen.count(("POST", CHAT)) for engine in engines) == [0, 0, 1, 1, 1]
    for engine in engines:
        engine.routes[CHAT] = hang_up
    reply = gateway.post(chat("hi"))
    assert is_openai_error(reply, 502)
    assert "127.0.0.1" not in reply.text


def test_a_connection_that_the_engine_was_closing_costs_nobody_anything(lab):
    used = set()

    async def one_request_a_connection(request, handler):
        if request.transport in used:
            await hang_up(request, handler)
        used.add(request.transport)
        return await handler(request)

    engine = lab.engine()
    engine.routes[CHAT] = one_request_a_connection
    gateway = lab.gateway(engine)
    assert [gateway.post(chat("hi")).status_code for _ in range(4)] == [200] * 4
    assert gateway.workers()[engine.name]["failures"] == 0


def test_killing_an_engine_fails_only_the_stream_that_had_begun_and_it_is_used_again_after_a_restart(lab):
    doomed, other = lab.engine(port=free_port(), token_secs=60), lab.engine()
    gateway, body = lab.gateway(doomed, other), chat(topic())
    gateway.http.post(doomed.url + CHAT, json=body | {"max_tokens": 1})
    gateway.settle(doomed)
    with (
        ThreadPoolExecutor() as threads,
        gateway.http.stream("POST", CHAT, json=body | {"stream": True}) as begun,
    ):
        assert begun.headers[WORKER] == doomed.name
        waiting = []
        while doomed.open_requests < 2:
            waiting.append(threads.submit(gateway.post, chat(topic())))
            wait_until(lambda: waiting[-1].done() or doomed.open_requests == 2)
        doomed.kill()
        assert {(each.result().status_code, each.result().headers[WORKER]) for each in waiting} == {
            (200, other.name)
        }
        with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
            begun.read()
    assert doomed.name in gateway.wait_for_finding("engine_down")["subjects"][0]

    doomed.start()  # with an empty cache, and other event ports
    gateway.wait_for_workers([doomed.name, other.name], state="up", events="followed", open_requests=0)
    reply = gateway.post(body | {"max_tokens": 1})
    assert int(reply.headers[PREDICTED]) == cached(reply) == 0
    wait_until(lambda: gateway.post(chat(topic(), max_tokens=1)).headers[WORKER] == doomed.name)
    wait_until(lambda: not gateway.findings(), explain=gateway.findings)


def test_requests_that_wait_on_a_frozen_engine_move_on(lab):
    async def freeze(*_):
        await asyncio.Event().wait()

    frozen, other = lab.engine(), lab.engine()
    impatient = (
        "import kvconductor.gateway.fleet as fleet, kvconductor.cli as cli; fleet.ANSWER_SECS = 2; cli.main()"
    )
    gateway = lab.gateway(frozen, other, command=(sys.executable, "-c", impatient, "gateway"))
    frozen.routes["*"] = freeze
    assert [gateway.post(chat(topic())).headers[WORKER] for _ in range(4)] == [other.name] * 4
    assert frozen.seen.count(("POST", CHAT)) == 1


def test_it_is_ready_only_while_an_engine_is(lab):
    late = lab.engine(port=free_port(), started=False)
    gateway = lab.gateway(late, ready=False)
    assert gateway.wait_for_finding("engine_down")["subjects"] == [f"{late.name} (connection refused)"]
    assert gateway.http.get("/health").status_code == 200
    for reply in (gateway.http.get("/ready"), gateway.post(chat("hi")), gateway.http.get("/v1/models")):
        assert is_openai_error(reply, 503)
    late.start()
    assert gateway.wait_until_ready().post(chat("hi")).status_code == 200
    late.kill()
    wait_until(lambda: gateway.http.get("/ready").status_code == 503)
    assert is_openai_error(gateway.post(chat("hi")), 503)


def test_sigterm_lets_open_streams_finish_and_takes_no_new_request(lab):
    may_finish = asyncio.Event()

    async def wait_in_the_middle(request, _):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"first ")
        await may_finish.wait()
        await response.write(b"last")
        return response

    async def finish():
        may_finish.set()

    def is_refused():
        with socket.socket() as client:
            return client.connect_ex(gateway.address) != 0

    engine = lab.engine()
    engine.routes[CHAT] = wait_in_the_middle
    gateway = lab.gateway(engine)
    with gateway.http.stream("POST", CHAT, json=chat("hi")) as reply:
        gateway.process.send_signal(signal.SIGTERM)
        wait_until(is_refused)
        assert gateway.status()["gateway"]["open_requests"] == 1
        lab.call(finish())
        assert reply.read() == b"first last"
    assert gateway.process.wait(30) == 0


def test_draining_has_an_end(lab):
    gateway = lab.gateway(lab.engine(token_secs=60), "--drain-secs=0")
    with gateway.http.stream("POST", CHAT, json=chat("hi", stream=True)) as reply:
        gateway.process.send_signal(signal.SIGTERM)
        assert gateway.process.wait(30) == 0
        with pytest.raises(httpx.TransportError):
            reply.read()


def test_a_request_that_kills_engines_gets_no_further_than_three(lab):
    engines = [lab.engine() for _ in range(5)]
    gateway, deaths = lab.gateway(*engines), []
    for _ in range(10):  # so that the request finds kept-alive connections
        gateway.post(chat(topic()))
    for engine in engines:

        async def die(*_, engine=engine):
            deaths.append(asyncio.create_task(engine.simulated.kill()))
            await asyncio.Event().wait()

        engine.routes[CHAT] = die
    assert is_openai_error(gateway.post(chat("hi")), 502)
    wait_until(lambda: all(death.done() for death in deaths))
    assert len(deaths) == 3
