"""Against a real server, the clients give the results and errors of an embedded Conductor."""

import array
import asyncio
import contextlib
import inspect
import multiprocessing
import resource
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvconductor import AsyncClient, Client, Conductor, UnavailableError, block_hashes, start_server
from tests.server.wire import store
from tests.support import A, B, C, X, follow, matched, serve, settle, stored
from tests.support.tls import make_certificate

ODD = "a b/ü&x=%41+?#\r\n"
PROMPT = list(range(400))


@pytest.fixture(scope="module")
def server():
    with serve("--max-query-tokens", 1000) as server, Client(server.url) as client:
        client.register("ruler", model="ruler", block_size=4)
        client.apply_events("ruler", store("ruler", PROMPT)["events"])
        yield server


def play(conductor, engine):
    def outcome(method, *args, **options):
        try:
            result = getattr(conductor, method)(*args, **options)
        except (ValueError, LookupError) as error:
            return type(error), str(error)
        return {key: repr(match) for key, match in result.items()} if "query" in method else result

    follow(conductor, engine, ODD, model=ODD, tenant_id=ODD)
    engine.send(
        stored([1, 2], A + B),
        stored([3], A, lora_name=ODD),
        stored([4], A, cache_salt=ODD),
        stored([5], C, 2, medium="CPU"),
    )
    settle(conductor, engine)
    odd = {"tenant_id": ODD}
    assert matched(conductor, A + B + C, ODD, model=ODD, **odd) == 12
    assert matched(conductor, A + B, ODD, model=ODD, cache_salt=ODD, **odd) == 4
    return [
        *(
            outcome("query", ODD, tokens, **odd)
            for tokens in (A + B + C, X, [], tuple(A), np.array(A), array.array("i", A))
        ),
        outcome("query", ODD, A + B, lora_name=ODD, **odd),
        outcome("query", ODD, A + B + C, block_size=8, **odd),
        outcome("query", ODD, A + B, media=[{"id": ODD, "offset": 4, "length": 2}], **odd),
        outcome("query_by_hash", ODD, block_hashes(A + B, 4), **odd),
        outcome("query", "unknown", A),
        outcome("query", ODD, [1] * 1001, **odd),
        outcome("query", ODD, A, lora_name="", **odd),
        outcome("register", "w2", model="m", block_size=0),
        outcome("register", "w" * 2000, model="m", block_size=4),
        outcome("apply_events", ODD, store(ODD, X, block_hashes=[9])["events"]),
        outcome("apply_events", ODD, [{}]),
        outcome("apply_events", "nobody", store(ODD, X)["events"]),
        [worker["model_name"] for worker in conductor.workers()["workers"] if worker["instance_id"] == ODD],
        outcome("ready"),
        outcome("worker_states", ODD, **odd),
        outcome("worker_states", "unknown"),
        outcome("query", ODD, A + B, predict=True, **odd),
        outcome("unregister", ODD),
        outcome("unregister", ODD),
        outcome("unregister", ODD, -1),
    ]


def test_results_and_errors(connect, server, publishers):
    with Conductor(max_query_tokens=1000) as conductor:
        assert play(connect(server.url), publishers()) == play(conductor, publishers())


@pytest.mark.parametrize("client", [Client, AsyncClient])
@pytest.mark.parametrize(
    "name",
    [
        "register",
        "unregister",
        "query",
        "query_by_hash",
        "apply_events",
        "worker_states",
        "workers",
        "streams",
        "ready",
    ],
)
def test_arguments(client, name):
    def arguments(owner):
        parameters = inspect.signature(getattr(owner, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    assert arguments(client) == arguments(Conductor)
    assert inspect.iscoroutinefunction(getattr(client, name)) == (client is AsyncClient)


def measures_rightly(client, length):
    return all(matched(client, PROMPT[:length], "ruler", model="ruler") == length for _ in range(100))


def test_threads_share_a_client(server):
    with Client(server.url) as client, ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda length: measures_rightly(client, length), range(4, 100, 4)))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_opens_its_own_connection(server):
    def check(length):
        assert measures_rightly(client, length)

    with Client(server.url) as client:
        check(4)
        children = [multiprocessing.get_context("fork").Process(target=check, args=(n,)) for n in (8, 12, 16)]
        for child in children:
            child.start()
        check(4)
        for child in children:
            child.join()
    assert [child.exitcode for child in children] == [0, 0, 0]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_tasks_and_successive_loops_share_an_async_client(server):
    client, lengths = AsyncClient(server.url), list(range(4, 100, 4))

    async def measure():
        answers = await asyncio.gather(*(client.query("ruler", PROMPT[:length]) for length in lengths))
        return [matches["ruler", 0].matched_tokens for matches in answers]

    assert asyncio.run(measure()) == asyncio.run(measure()) == lengths


def test_a_closed_client_refuses_calls(connect, server):
    client = connect(server.url)
    client.close()
    with pytest.raises(UnavailableError, match="closed"):
        client.workers()


def test_tls_and_token_through_start_server(connect, tmp_path, capfd):
    certificate, key = make_certificate(tmp_path)
    trust = ssl.create_default_context(cafile=certificate)
    with start_server(
        port=0, token="sesame", ssl_certfile=certificate, ssl_keyfile=key, count_copies=False
    ) as server:
        assert "sesame" not in " ".join(server.process.args)
        assert connect(server.url, tls=trust, token="sesame").streams() == []
        with pytest.raises(UnavailableError, match="Authorization"):
            connect(server.url, tls=trust).streams()
        with pytest.raises(UnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
            connect(server.url, token="sesame").streams()
    assert server.process.returncode == 0
    assert "ERROR" not in capfd.readouterr().err  # the idle connections did not outlast the grace period


def test_start_server_does_not_take_another_server_for_its_own(server, capfd):
    with pytest.raises(UnavailableError, match="exited with status 2"):
        start_server(port=server.port)
    assert f"cannot listen on 127.0.0.1 port {server.port}" in capfd.readouterr().err


def test_start_server_with_many_descriptors_open():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 2048:
        pytest.skip("needs 2,048 file descriptors")
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        for _ in range(1100):
            stack.enter_context(socket.socket())
        with start_server(port=0) as server, Client(server.url) as client:
            assert (server.process.stdout.fileno() > 1024, client.ready()) == (True, True)
