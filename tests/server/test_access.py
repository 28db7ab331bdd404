"""The token, the origin check, TLS, and what stays secret."""

import os
import signal
import socket
import ssl

import httpx
import pytest

from kvconductor import Client, UnavailableError
from tests.server.wire import RawConnection, ask, head, query, registration, request
from tests.support import A, B, serve, settle, stored
from tests.support.tls import make_certificate

TOKEN = "sesame-1234"
BEARER = {"authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def locked():
    with serve("--log-level", "debug", env={"KVCONDUCTOR_TOKEN": TOKEN}) as server:
        yield server


@pytest.fixture
def stranger(locked):
    with httpx.Client(base_url=locked.url, trust_env=False) as http:
        yield http


@pytest.mark.parametrize(
    "header", [None, "Bearer", "Bearer wrong", f"Bearer {TOKEN}5", f"Basic {TOKEN}", TOKEN, b"Bearer \xff"]
)
def test_every_route_but_the_probes_needs_the_token(stranger, header):
    paths = stranger.get("/openapi.json", headers=BEARER).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", path) for path in ("/", "/docs", "/openapi.json", "/nowhere")]
    headers = {"authorization": header} if header else {}
    for method, path in routes:
        reply = stranger.request(method, path, json=registration("intruder"), headers=headers)
        if path in ("/health", "/ready"):
            assert reply.status_code == 200
        else:
            assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer"), path
            assert "Authorization" in reply.json()["error"]
    assert "intruder" not in stranger.get("/workers", headers=BEARER).text


def test_the_token_is_checked_for_each_request_of_a_connection(locked):
    with RawConnection(locked.port) as connection:
        for headers, status in [([f"authorization: bearer {TOKEN}"], 404), ([], 401)] * 2:
            connection.send(request(query(A, model="unknown"), *headers))
            assert connection.reply()[0] == status


def test_prompts_salts_and_the_token_are_shown_nowhere(locked, stranger, publishers):
    engine, prompt, salt = publishers(), [987654321, 2, 3, 4], "pepper-5678"
    with Client(locked.url, token=TOKEN) as client:
        client.register("w1", model="m", block_size=4, endpoints={"npu": engine.url})
        engine.wait_for_subscriber()
        engine.send(
            stored([1], prompt, extra_keys=[[salt]]), stored([2], prompt, medium="tape", cache_salt=salt)
        )
        settle(client, engine)
        assert client.query("m", prompt, cache_salt=salt)
    stranger.post("/query", json=query([*prompt, "x"], cache_salt=salt), headers=BEARER)
    views = [
        stranger.get(path, headers=BEARER).text for path in ("/metrics", "/status", "/streams", "/workers")
    ]
    for secret in (TOKEN, salt, str(prompt[0])):
        assert secret not in "".join([*views, locked.log()])


@pytest.mark.parametrize("origin", ["http://other.example", "http://127.0.0.1:1", "null", "http://[", ""])
@pytest.mark.parametrize("route", ["/query", "/unregister"])
def test_another_site_is_refused(http, origin, route):
    reply = http.post(route, json=registration() | query(A), headers={"origin": origin})
    assert (reply.status_code, reply.json()) == (403, {"error": "Origin: names another site"})
    assert ask(http, A + B) == 8


def test_a_site_whose_name_points_at_loopback_is_refused(http):
    headers = {"origin": "http://other.example", "host": "other.example"}
    assert http.post("/unregister", json=registration(), headers=headers).status_code == 403


def test_our_own_origin_is_served_without_cors(server, http, stranger):
    reply = http.post("/query", json=query(A), headers={"origin": server.url})
    assert reply.status_code == 200
    assert "access-control-allow-origin" not in reply.headers
    behind_a_proxy = {"origin": "https://kv.example", "host": "kv.example"}
    assert stranger.get("/workers", headers=BEARER | behind_a_proxy).status_code == 200


def test_tls(tmp_path):
    certificate, key = make_certificate(tmp_path)
    with serve("--ssl-certfile", certificate, "--ssl-keyfile", key) as server:
        trust = ssl.create_default_context(cafile=certificate)
        with httpx.Client(base_url=server.url, verify=trust, trust_env=False) as http:
            http.post("/register", json=registration()).raise_for_status()
            assert ask(http, A * 100_000) == 0
        with Client(server.url.replace("https", "http")) as plain, pytest.raises(UnavailableError):
            plain.workers()


def test_a_tls_greeting_that_arrives_before_the_accept(tmp_path):
    certificate, key = make_certificate(tmp_path)
    trust = ssl.create_default_context(cafile=certificate)
    with serve("--ssl-certfile", certificate, "--ssl-keyfile", key) as server:
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)
        plain = socket.create_connection(("127.0.0.1", server.port))
        with trust.wrap_socket(plain, server_hostname="127.0.0.1", do_handshake_on_connect=False) as tls:
            tls.setblocking(False)
            with pytest.raises(ssl.SSLWantReadError):
                tls.do_handshake()
            server.process.send_signal(signal.SIGCONT)
            tls.settimeout(20)
            tls.do_handshake()
            tls.sendall(head(line="GET /health HTTP/1.1"))
            assert tls.recv(12) == b"HTTP/1.1 200"
