"""Starting, listening and stopping."""

import os
import signal
import socket

import httpx
import pytest

from kvconductor import Client, UnavailableError
from tests.server.wire import RawConnection, longest, query, request, store
from tests.support import A, B, X, matched, serve, wait_until


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_open_requests_and_saves(tmp_path, how):
    asking = request(query(A + B))
    storing = request(store("w1", X, block_hashes=[9]), line="POST /events HTTP/1.1")
    with (
        serve("--state-dir", tmp_path) as server,
        Client(server.url) as client,
        RawConnection(server.port) as asker,
        RawConnection(server.port) as storer,
        RawConnection(server.port) as idle,
    ):
        client.register("w1", model="m", block_size=4)
        client.apply_events("w1", store("w1", A + B)["events"])
        asker.send(asking[:-5])
        storer.send(storing[:-5])
        client.workers()  # the server has now read both beginnings

        server.process.send_signal(how)
        assert idle.is_closed_by_server()
        wait_until(lambda: refuses_connections(server.port))
        asker.send(asking[-5:])
        storer.send(storing[-5:])

        assert longest(asker.reply()[1]) == 8
        assert storer.reply()[0] == 200
        assert asker.is_closed_by_server()
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log()
    with serve("--state-dir", tmp_path) as server, Client(server.url) as client:
        assert (matched(client, A + B), matched(client, X)) == (8, 4)


def test_the_default_address_is_loopback_alone(server):
    socket.create_server(("127.0.0.2", server.port)).close()  # a wildcard listener would have this too
    assert f"listening on {server.url}" in server.log()
    assert "without a token" not in server.log()


@pytest.mark.parametrize("token", ["", "sesame"])
def test_the_ipv6_wildcard_takes_both_families_and_warns_without_a_token(token):
    with serve("--host", "::", env={"KVCONDUCTOR_TOKEN": token}) as server:
        for host in ("127.0.0.1", "[::1]"):
            with Client(f"http://{host}:{server.port}") as client:
                assert client.ready()
        assert ("without a token" in server.log()) == (not token)


def test_legacy_mode_does_not_claim_to_honour_identities():
    with serve("--identity-mode", "legacy") as server:
        reply = httpx.post(f"{server.url}/query", json=query(A), trust_env=False)
    assert "x-kv-identity-protocol" not in reply.headers


def test_alive_but_not_ready_while_restoring(tmp_path, conductor):
    conductor.register("w1", model="m", block_size=4)
    conductor.apply_events("w1", store("w1", A + B)["events"])
    slow_disk = tmp_path / "snapshot.kvc"
    os.mkfifo(slow_disk)
    with serve("--state-dir", tmp_path, wait_for="/health") as server, Client(server.url) as client:
        assert httpx.get(f"{server.url}/ready", trust_env=False).status_code == 503
        with pytest.raises(UnavailableError, match="still restoring"):
            client.query("m", A + B)
        slow_disk.write_bytes(conductor.snapshot())
        server.wait_for("/ready")
        assert matched(client, A + B) == 8


def test_not_ready_while_the_first_replay_lasts(tmp_path, publishers):
    engine = publishers()
    engine.replay_faults = [lambda replies: []] * 100
    config = tmp_path / "conductor.toml"
    config.write_text(
        f'[[registrations]]\ninstance_id = "w1"\nmodelname = "m"\nblock_size = 4\n'
        f'medium_endpoints = {{npu = "{engine.url}"}}\nreplay_endpoint = "{engine.replay_url}"\n'
    )
    with serve("--config", config, wait_for="/health") as server:
        reply = httpx.get(f"{server.url}/ready", trust_env=False)
        assert (reply.status_code, "not ready" in reply.json()["error"]) == (503, True)
        engine.replay_faults.clear()
        server.wait_for("/ready")
