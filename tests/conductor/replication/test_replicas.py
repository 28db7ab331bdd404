"""Several conductors on a real etcd."""

import contextlib
import json
import random
import signal
import ssl
import threading

import httpx
import pytest

from kvconductor import Client, Conductor, InvalidInputError, UnavailableError, UnknownInstanceError
from tests.chaos.engine import PROMPTS, Engine, tokens_of
from tests.support import (
    A,
    B,
    follow,
    free_port,
    listed,
    matched,
    register,
    serve,
    settle,
    stored,
    wait_until,
)
from tests.support.tls import make_certificate

TOKEN = "replicas-secret"


def test_a_change_at_any_replica_reaches_all(replica, publishers):
    first, second = replica(), replica()
    engine = publishers()
    engine.send(stored([1], A))
    follow(first, engine, "a/b c")
    assert listed(first) == ["a/b c"]
    settle(second, engine)
    assert matched(second, A, "a/b c") == 4
    register(second, "w2")
    first.unregister("w2")  # sooner than it would have heard of it
    second.unregister("a/b c")
    wait_until(lambda: listed(first) == listed(second) == [])
    with pytest.raises(UnknownInstanceError):
        first.unregister("w2")


def test_an_unregistration_takes_the_blocks_from_every_replica(replica):
    first, second = replica(), replica()
    register(first, "w1")
    for each in (first, second):
        each.apply_events("w1", [stored([1], A)])  # sooner than the second would have heard of it
        each.apply_events("implicit", [stored([1], A)], model="m")
    first.unregister("implicit")
    first.unregister("w1")
    register(first, "w1")
    wait_until(lambda: listed(second) == ["w1"] and not second.query("m", A))


def test_a_replica_that_was_down_does_not_bring_a_worker_back(replica, tmp_path):
    first = replica()
    with replica(state_dir=tmp_path / "state") as second:
        register(second, "w1")
    first.unregister("w1")
    assert listed(replica(state_dir=tmp_path / "state")) == listed(first) == []


def test_a_worker_beyond_one_replicas_limit_is_shown_there_and_stays_in_etcd(replica):
    first, small = replica(), replica(max_streams=1)
    register(first, "w1")
    register(first, "w2")
    assert [each["instance_id"] for each in wait_until(lambda: small.health()["unstarted"])] == ["w2"]
    first.unregister("w1")
    wait_until(lambda: listed(small) == ["w2"])


def test_a_change_whose_reply_is_lost_says_that_it_may_apply(replica, monkeypatch):
    conductor = replica()
    register(conductor, "w1")
    client = conductor._replica._etcd.client
    post = client._post

    def time_out_after_a_removal(url, route, request):
        reply = post(url, route, request)
        if "compare" in request:
            raise TimeoutError
        return reply

    monkeypatch.setattr(client, "_post", time_out_after_a_removal)
    with pytest.raises(UnavailableError, match="may yet apply"):
        conductor.unregister("w1")
    wait_until(lambda: listed(conductor) == [])


def test_groups_with_other_prefixes_are_apart_and_configured_pools_are_shared(replica):
    pool = {
        "instance_id": "pool",
        "model": "m",
        "block_size": 4,
        "endpoint": f"tcp://127.0.0.1:{free_port()}",
    }
    assert listed(replica(registrations=[pool])) == listed(replica()) == ["pool"]
    assert listed(replica(etcd_prefix="/other")) == []


def test_a_refused_registration_does_not_reach_etcd(replica):
    first = replica(max_streams=1)
    register(first, "w1")
    with pytest.raises(InvalidInputError, match="max_streams"):
        register(first, "w2")
    with pytest.raises(InvalidInputError, match="bind"):
        register(first, "w1", endpoint=f"tcp://127.0.0.1:{free_port()}", bind=True)
    assert listed(replica()) == ["w1"]


def test_while_etcd_hangs_streams_go_on_and_changes_are_refused(etcd, replica, publishers):
    conductor, engine = replica(), publishers()
    follow(conductor, engine)
    etcd.process.send_signal(signal.SIGSTOP)
    engine.send(stored([1], A))
    settle(conductor, engine)
    with pytest.raises(UnavailableError, match="etcd"):
        conductor.unregister("w1")
    assert (matched(conductor, A), conductor.ready()) == (4, True)


def test_an_outage_of_etcd_is_a_finding_and_a_metric_while_it_lasts(etcd):
    with serve("--etcd", etcd.url) as server, Client(server.url) as client:

        def signs():
            findings = [finding["code"] for finding in client.status()["findings"]]
            metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text
            return findings, "\nkv_conductor_etcd_away 1" in metrics

        assert signs() == ([], False)
        etcd.kill()
        wait_until(lambda: signs() == (["etcd_away"], True))
        etcd.start()
        wait_until(lambda: signs() == ([], False))


def test_an_etcd_that_has_lost_its_data_is_filled_again(etcd, replica):
    first = replica()
    register(first, "w1")
    first.apply_events("w1", [stored([1], A)])
    etcd.kill(lose_data=True)
    etcd.start()
    second = replica()
    wait_until(lambda: listed(second) == ["w1"])
    assert matched(first, A) == 4


def test_a_newcomer_that_is_first_on_an_emptied_etcd_does_not_empty_the_fleet(etcd, replica):
    with serve("--etcd", etcd.url) as old, Client(old.url) as client:
        register(client, "w1")
        old.process.send_signal(signal.SIGSTOP)
        try:
            etcd.kill(lose_data=True)
            etcd.start()
            newcomer = replica()
            register(newcomer, "w2")
        finally:
            old.process.send_signal(signal.SIGCONT)
        wait_until(lambda: sorted(listed(client)) == sorted(listed(newcomer)) == ["w1", "w2"])


def test_without_etcd_a_replica_is_ready_only_if_it_has_saved_state(etcd, replica, tmp_path):
    with replica(state_dir=tmp_path / "state") as first:
        register(first, "w1")
        first.apply_events("w1", [stored([1], A)])
    etcd.kill()
    saved, empty = replica(state_dir=tmp_path / "state"), replica()
    assert (saved.ready(), matched(saved, A), empty.ready()) == (True, 4, False)
    etcd.start()
    wait_until(empty.ready)
    assert listed(empty) == ["w1"]


def test_the_next_etcd_server_is_asked_and_a_closed_replica_withdraws(etcd, replica):
    with replica(etcd=f"http://127.0.0.1:{free_port()}, {etcd.url}") as conductor:
        assert etcd.announced() == {f"http://127.0.0.1:{conductor.settings.port}"}
    assert etcd.announced() == set()


def test_tls_and_credentials(start_etcd, tmp_path):
    certificate, key = make_certificate(tmp_path)
    (tmp_path / "named").mkdir()
    named, named_key = make_certificate(tmp_path / "named", subject="/CN=root")
    trusted = tmp_path / "trusted.pem"
    trusted.write_text(certificate.read_text() + named.read_text())
    tls = ssl.create_default_context(cafile=certificate)
    tls.load_cert_chain(certificate, key)
    flags = ("--cert-file", certificate, "--key-file", key, "--trusted-ca-file", trusted)
    etcd = start_etcd(*flags, "--client-cert-auth", "--bcrypt-cost", "4", scheme="https", tls=tls)
    etcd.http.post("/v3/auth/user/add", json={"name": "root", "password": "open"}).raise_for_status()
    etcd.http.post("/v3/auth/user/grant", json={"user": "root", "role": "root"}).raise_for_status()
    etcd.http.post("/v3/auth/enable", json={}).raise_for_status()

    settings = {"etcd": etcd.url, "etcd_user": "root", "etcd_password": "open", "port": free_port()}
    settings |= {"etcd_ca_certs": certificate, "etcd_certfile": certificate, "etcd_keyfile": key}
    for wrong in ({"etcd_password": "shut"}, {"etcd_ca_certs": None}):
        with Conductor(**settings | wrong) as conductor, pytest.raises(UnavailableError, match="etcd"):
            register(conductor, "w1")
    with (
        Conductor(**settings | {"etcd_certfile": named, "etcd_keyfile": named_key}) as conductor,
        pytest.raises(UnavailableError, match="must have no Common Name"),
    ):
        register(conductor, "w1")
    with Conductor(**settings) as conductor:
        register(conductor, "w1")
        etcd.kill()  # which voids the token
        etcd.start()
        register(conductor, "w2")
        assert listed(conductor) == ["w1", "w2"]


class Load:
    """Busy engines whose replay buffers cannot help a newcomer, and a client that queries without pause."""

    def __init__(self, publishers, urls):
        self.engines = {
            "short-buffer": Engine(publishers(buffer_steps=2), random.Random(1)),
            "no-replay": Engine(publishers(replay=False), random.Random(2)),
        }
        self.client = Client(urls, token=TOKEN)
        self.failures = []
        self.queries = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    def wait_for_queries(self):
        target = self.queries + 20
        wait_until(lambda: self.queries >= target)

    def _run(self):
        while not self._stopping.wait(0.002):
            for engine in self.engines.values():
                engine.serve()
            try:
                assert matched(self.client, A + B, "idle") == 8
            except Exception as error:
                self.failures.append(error)
            self.queries += 1


@pytest.mark.timeout(300)
def test_killing_any_replica_or_etcd_fails_no_query_and_all_end_up_alike(etcd, publishers):
    with contextlib.ExitStack() as stack:

        def start(port=None):
            return stack.enter_context(serve("--etcd", etcd.url, port=port, env={"KVCONDUCTOR_TOKEN": TOKEN}))

        servers = [start() for _ in range(3)]
        clients = [stack.enter_context(Client(server.url, token=TOKEN)) for server in servers]
        load, idle = Load(publishers, [server.url for server in servers]), publishers(replay=False)
        stack.enter_context(load.client)
        by_name = {"idle": idle} | {name: engine.publisher for name, engine in load.engines.items()}
        for client, (name, publisher) in zip(clients, by_name.items(), strict=True):
            follow(client, publisher, name)
            publisher.wait_for_subscriber(2)
        idle.send(stored([1, 2], A + B))
        for client in clients:
            settle(client, idle)
        wait_until(lambda: len(etcd.announced()) == 3)

        with load:
            for server in servers:
                server.kill()
                load.wait_for_queries()
                start(server.port)
            etcd.kill()
            load.wait_for_queries()
            with pytest.raises(UnavailableError, match="503"):
                register(load.client, "w9")
            etcd.start()
            register(load.client, "w9")
        assert load.failures == []

        for client in clients:
            settle(client, *by_name.values())
            streams = client.streams()
            assert [stream["complete"] for stream in streams] == [True] * 3, json.dumps(streams)
            for name, engine in load.engines.items():
                answers = [matched(client, tokens_of(path), name) for path in PROMPTS]
                assert answers == [engine.truth(path) for path in PROMPTS]
            assert matched(client, A + B, "idle") == 8
            wait_until(lambda client=client: "w9" in listed(client))
