"""One stream's trouble stays its own. These tests check order and bounds, not speed."""

import socket
import threading

import pytest
import zmq

from kvconductor.streams import replay
from kvconductor.streams.transport import descriptors
from tests.support import (
    A,
    B,
    follow,
    free_port,
    matched,
    removed,
    settle,
    stored,
    stream_of,
    wait_for_stream,
    wait_until,
)


def test_names_that_never_resolve_do_not_hold_up_one_that_does(conductor, publishers, monkeypatch):
    engine, released, asked = publishers(), threading.Event(), []

    def look_up(name, *_, **__):
        asked.append(name)
        if name == "engine.test":
            return [(socket.AF_INET, 0, 0, "", ("127.0.0.1", 0))]
        released.wait()
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    try:
        for rank in range(100):
            url = f"tcp://slow-{rank % 50}.test:5557"
            conductor.register("slow", model="m", block_size=4, dp_rank=rank, endpoints={"npu": url})
        engine.send(stored([1], A))
        url, replay_url = (
            each.replace("127.0.0.1", "engine.test") for each in (engine.url, engine.replay_url)
        )
        conductor.register("w1", model="m", block_size=4, endpoints={"npu": url}, replay_endpoint=replay_url)
        wait_for_stream(conductor, state="live", last_seq=0)
        assert len([name for name in asked if name.startswith("slow")]) == 50
        conductor.close()
    finally:
        released.set()


def test_dead_replay_sockets_give_way_to_a_live_one(conductor, publishers, monkeypatch):
    monkeypatch.setattr(descriptors, "most_replays", lambda: 2)
    monkeypatch.setattr(replay, "STALL_SECS", 600)  # so that no place is freed by a time-out
    others, engine = publishers(replay=False), publishers()
    dead = {"endpoints": {"npu": others.url}, "replay_endpoint": f"tcp://127.0.0.1:{free_port()}"}
    for rank in range(20):
        conductor.register("dead", model="m", block_size=4, dp_rank=rank, **dead)
    wait_until(lambda: {stream["state"] for stream in conductor.streams()} == {"replaying"})
    engine.send(stored([1], A))
    follow(conductor, engine)
    settle(conductor, engine)
    assert matched(conductor, A) == 4


def test_slow_replays_that_had_to_give_way_are_all_completed(conductor, publishers, monkeypatch):
    monkeypatch.setattr(descriptors, "most_replays", lambda: 2)
    monkeypatch.setattr(replay, "_FIRST_REPLY_SECS", 0.0001)
    engine = publishers()
    engine.send(stored([1], A))
    for rank in range(20):
        follow(conductor, engine, dp_rank=rank)
    settle(conductor, engine)
    assert len(conductor.query("m", A)) == 20


def test_large_batches_reach_the_core_a_few_at_a_time(conductor, publishers, monkeypatch):
    flooding, quiet = publishers(replay=False), publishers(replay=False)
    follow(conductor, flooding)
    follow(conductor, quiet, "w2")
    settle(conductor, flooding, quiet)
    intake, calls = conductor._registry._intake, []
    apply = intake._apply
    monkeypatch.setattr(
        intake, "_apply", lambda batches: (calls.append([len(each) for _, each in batches]), apply(batches))
    )
    released = threading.Event()
    conductor._registry.loop.post(released.wait)
    flooding.send(stored([1], A, padding=bytes(3 << 20)))
    for _ in range(15):
        flooding.send_payload(flooding.buffer[0][1])
    quiet.send()
    released.set()
    settle(conductor, flooding, quiet)
    assert max(map(sum, calls)) < 4 << 20


@pytest.mark.parametrize("method", ["live", "replayed"])
def test_a_reader_that_raises_loses_nothing_and_goes_on(conductor, publishers, caplog, method):
    engine = publishers()
    follow(conductor, engine)
    engine.send(stored([1], A))
    settle(conductor, engine)
    (member,) = conductor._registry.members.all()
    (stream,) = member.streams

    def fail_once(*_):
        delattr(stream.ordering, method)
        raise MemoryError

    setattr(stream.ordering, method, fail_once)
    engine.send(stored([2], B, parent=1), drop=method == "replayed")
    for _ in range(200 if method == "replayed" else 0):
        engine.send()
    settle(conductor, engine)
    assert (matched(conductor, A + B), stream_of(conductor)["complete"]) == (8, True)
    assert "unexpected fault" in caplog.text


def test_a_fault_in_the_core_is_a_gap_and_the_stream_goes_on(conductor, publishers):
    engine = publishers(replay=False)
    follow(conductor, engine)
    engine.send(stored([1], A))
    settle(conductor, engine)
    intake = conductor._registry._intake

    def fail_once(batches):
        if batches:
            del intake._apply
            raise MemoryError

    intake._apply = fail_once
    engine.send(removed([1]))
    settle(conductor, engine)
    assert (matched(conductor, A), stream_of(conductor)["complete"]) == (0, False)


def test_a_replay_socket_that_repeats_itself_for_ever_is_given_up(conductor, publishers, monkeypatch):
    monkeypatch.setattr(replay, "STALL_SECS", 0.05)
    engine = publishers(replay=False)
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger = 0
        engine.send(stored([1], A))
        url = f"tcp://127.0.0.1:{router.bind_to_random_port('tcp://127.0.0.1')}"
        conductor.register("w1", model="m", block_size=4, endpoints={"npu": engine.url}, replay_endpoint=url)
        clients = []

        def repeat_until_live():
            while router.poll(0):
                clients.append(router.recv_multipart()[0])
            for client in clients:
                router.send_multipart([client, b"", bytes(8), engine.buffer[0][1]])
            return stream_of(conductor)["state"] == "live"

        wait_until(repeat_until_live)
    assert matched(conductor, A) == 0


def test_a_replay_that_drags_on_hides_the_blocks_and_shows_its_age(conductor, publishers, monkeypatch):
    monkeypatch.setattr(replay, "STALL_SECS", 600)
    engine = publishers()
    follow(conductor, engine)
    engine.send(stored([1], A))
    settle(conductor, engine)
    engine.replay_faults.append(lambda replies: [])
    engine.send(removed([1]), drop=True)
    engine.send()
    wait_until(lambda: matched(conductor, A) == 0)
    assert stream_of(conductor)["replay_seconds"] >= 1


def test_a_silent_replay_socket_is_told_from_a_dead_engine(conductor, publishers, monkeypatch):
    monkeypatch.setattr(replay, "STALL_SECS", 0.02)
    engine = publishers(replay=False)
    silent = f"tcp://127.0.0.1:{free_port()}"
    conductor.register("w1", model="m", block_size=4, endpoints={"npu": engine.url}, replay_endpoint=silent)
    wait_for_stream(conductor, state="live", replay_unanswered=True)
    engine.close()
    wait_for_stream(conductor, state="disconnected", replay_unanswered=False, replay_seconds=0)
