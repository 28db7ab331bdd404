"""A new replica and a peer that is behind or frozen."""

import signal
import threading
import time

import pytest

from kvconductor.conductor.replication import handover
from tests.support import A, B, follow, free_port, matched, removed, settle, stored, stream_of, wait_until
from tests.support.relay import Relay


def test_it_waits_for_a_peer_that_is_behind(etcd, replica, served_replica, publishers):
    engine, port = publishers(replay=False), free_port()
    _, peer = served_replica(port=port)
    with Relay(engine.url) as relay:
        peer.register("w1", model="m", block_size=4, endpoints={"npu": relay.url})
        engine.wait_for_subscriber()
        engine.send(stored([1, 2], A + B))
        wait_until(lambda: matched(peer, A + B) == 8 and etcd.announced())
        relay.freeze(only_those_connected=True)
        engine.send(removed([2]))  # before the newcomer subscribes

        def go_on():
            engine.wait_for_subscriber()
            engine.send()
            time.sleep(1.5)  # the peer's lag
            relay.thaw()

        busy = threading.Thread(target=go_on)
        busy.start()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(handover, "_POLL_SECS", 0.5)  # so that the engine is heard on a busy machine too
            newcomer = replica()
        busy.join()
        assert (matched(newcomer, A + B), stream_of(newcomer)["complete"]) == (4, True)


@pytest.mark.parametrize("stage", ["_wait_until_caught_up", "snapshot"])
def test_a_frozen_peer_is_given_up_for_a_replay(
    etcd, replica, served_replica, publishers, monkeypatch, stage
):
    server, peer = served_replica()
    engine = publishers()
    follow(peer, engine)
    engine.send(stored([1], A))
    wait_until(etcd.announced)
    owner = handover._Peer if stage == "snapshot" else handover
    step = getattr(owner, stage)
    monkeypatch.setattr(
        owner, stage, lambda *args: (server.process.send_signal(signal.SIGSTOP), step(*args))[1]
    )
    monkeypatch.setattr(handover, "_FROZEN_SECS", 0.5)
    monkeypatch.setattr(handover, "_DOWNLOAD_SECS", 600)
    try:
        newcomer = replica()
    finally:
        server.kill()
    settle(newcomer, engine)
    assert (matched(newcomer, A), stream_of(newcomer)["replayed_batches"]) == (4, 1)
