"""Addresses, silence, limits and descriptors."""

import os
import socket
import subprocess
import sys
import textwrap
import threading
import time

import pytest

from kvconductor import Conductor, InvalidInputError, LimitExceededError, UnavailableError
from tests.support import (
    A,
    B,
    X,
    follow,
    free_port,
    matched,
    settle,
    stored,
    stream_of,
    wait_for_stream,
    wait_until,
)
from tests.support.relay import Relay


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))  # noqa: PTH208


def run_python(source):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("host", ["127.0.0.2", "[::1]", "[0:0:0:0:0:0:0:1]"])
def test_live_and_replayed_batches_over_each_kind_of_address(conductor, publishers, host):
    engine = publishers(host)
    engine.send(stored([1], A))
    follow(conductor, engine)
    engine.send(stored([2], B, parent=1))
    settle(conductor, engine)
    assert matched(conductor, A + B) == 8


def test_a_host_name_is_resolved(conductor, publishers):
    engine = publishers()
    engine.send(stored([1], A))
    url, replay_url = (each.replace("127.0.0.1", "localhost") for each in (engine.url, engine.replay_url))
    conductor.register("w1", model="m", block_size=4, endpoints={"npu": url}, replay_endpoint=replay_url)
    wait_for_stream(conductor, state="live", last_seq=0)
    assert matched(conductor, A) == 4


def test_every_address_of_a_name_is_tried(conductor, publishers, monkeypatch):
    engine = publishers("[::1]", replay=False)
    both = [(socket.AF_INET6, 0, 0, "", ("::1", 0)), (socket.AF_INET, 0, 0, "", ("127.0.0.1", 0))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: both)
    conductor.register("w1", model="m", block_size=4, endpoint=engine.url.replace("[::1]", "localhost"))
    engine.wait_for_subscriber()
    engine.send(stored([1], A))
    wait_for_stream(conductor, last_seq=0)
    assert matched(conductor, A) == 4


@pytest.mark.parametrize("bind", [False, True])
def test_ipc(conductor, publishers, tmp_path, bind):
    engine = publishers(url=f"ipc://{tmp_path}/events", connect=bind)
    follow(conductor, engine, bind=bind)
    engine.send(stored([1], A))
    settle(conductor, engine)
    assert matched(conductor, A) == 4


def test_a_rank_that_never_connects_says_so_until_it_does(conductor, publishers):
    url = f"tcp://127.0.0.1:{free_port()}"
    conductor.register("w1", model="m", block_size=4, endpoints={"npu": url})
    assert {"state": "connecting", "last_seq": None, "complete": True}.items() <= stream_of(conductor).items()
    publishers(url=url).wait_for_subscriber()
    wait_for_stream(conductor, state="live", ever_connected=True)


def test_a_bound_stream_follows_its_publisher_and_ignores_other_visitors(conductor, publishers):
    engine = publishers(connect=True)
    follow(conductor, engine, bind=True)
    engine.send(stored([1], A))
    settle(conductor, engine)
    with socket.create_connection(("127.0.0.1", int(engine.url.rpartition(":")[2]))) as health_check:
        health_check.recv(1)
    engine.send(stored([2], B, parent=1))
    settle(conductor, engine)
    assert (matched(conductor, A + B), stream_of(conductor)["reconnects"]) == (8, 0)
    engine.restart()
    engine.wait_for_subscriber()
    engine.send(stored([9], X))
    settle(conductor, engine)
    assert (matched(conductor, A + B), matched(conductor, X)) == (0, 4)


def test_an_address_can_be_bound_again_at_once(conductor):
    url = f"tcp://127.0.0.1:{free_port()}"
    for backend in ("Mooncake", "Memcache", "YuanRong") * 3:
        conductor.register("w1", model="m", block_size=4, endpoint=url, bind=True)
        conductor.register("w1", model="m", block_size=4, endpoint=url, bind=True, store_backend=backend)
        conductor.unregister("w1")
    assert conductor.streams() == []


def test_a_refused_bind_changes_nothing(conductor, publishers, tmp_path):
    engine, other = publishers(), publishers(url=f"ipc://{tmp_path}/taken")
    (tmp_path / "notes").write_text("keep")
    follow(conductor, engine)
    engine.send(stored([1], A))
    settle(conductor, engine)
    before = conductor.workers()
    for url in (engine.replay_url, other.url, f"ipc://{tmp_path}/notes"):
        with pytest.raises(InvalidInputError, match="bind: cannot bind"):
            conductor.register("w1", model="m", block_size=4, endpoints={"npu": url}, bind=True)
    assert (conductor.workers(), matched(conductor, A)) == (before, 4)
    assert (tmp_path / "notes").read_text() == "keep"


def test_a_publisher_that_goes_silent_without_closing_is_noticed(conductor, publishers):
    engine = publishers()
    with Relay(engine.url) as relay:
        options = {"endpoints": {"npu": relay.url}, "replay_endpoint": engine.replay_url}
        conductor.register("w1", model="m", block_size=4, **options)
        engine.wait_for_subscriber()
        engine.send(stored([1], A))
        wait_for_stream(conductor, state="live", last_seq=0)
        relay.freeze()
        wait_for_stream(conductor, state="disconnected")
        assert matched(conductor, A) == 0
        relay.thaw()
        wait_for_stream(conductor, state="live")
        assert matched(conductor, A) == 4


def test_a_stalled_subscriber_keeps_its_connection_and_survives_a_reset(conductor, publishers):
    patient, dying = publishers(replay=False), publishers(replay=False)
    follow(conductor, patient)
    follow(conductor, dying, "w2")
    settle(conductor, patient, dying)
    released = threading.Event()
    conductor._registry.loop.post(released.wait)
    for engine in (patient, dying):
        for number in range(3000):
            engine.send(stored([number + 1], [number] * 4))
    dying.close()
    time.sleep(5)  # the stall itself: longer than a ping's interval and time-out together
    released.set()
    settle(conductor, patient)
    assert {"reconnects": 0, "complete": True}.items() <= stream_of(conductor).items()
    wait_for_stream(conductor, "w2", state="disconnected")


def test_a_flooded_stream_does_not_hold_up_a_quiet_one(conductor, publishers):
    flooding, quiet = publishers(replay=False), publishers(replay=False)
    follow(conductor, flooding)
    follow(conductor, quiet, "w2")
    settle(conductor, flooding, quiet)
    order = []
    for member in conductor._registry.members.all():
        (stream,) = member.streams
        live = stream.ordering.live
        stream.ordering.live = lambda *batch, live=live: (order.append(live), live(*batch))
    released = threading.Event()
    conductor._registry.loop.post(released.wait)
    for _ in range(20_000):
        flooding.send()
    quiet.send()
    released.set()
    settle(conductor, flooding, quiet)
    assert order.index(live) < 10_000


@pytest.mark.parametrize("bind", [False, True])
def test_an_oversized_message_is_a_gap_and_the_stream_goes_on(publishers, bind):
    engine = publishers(replay=False, connect=bind)
    with Conductor(max_message_bytes=1000) as conductor:
        follow(conductor, engine, bind=bind)
        engine.send(stored([1], A))
        settle(conductor, engine)
        engine.send(stored(range(2, 1002), range(4000), parent=1))
        engine.wait_for_subscriber()
        engine.send(stored([9999], X))
        settle(conductor, engine)
        assert (matched(conductor, A), matched(conductor, X)) == (0, 4)
        assert not stream_of(conductor)["complete"]


def test_a_fleet_of_2048_is_followed_and_gives_its_descriptors_back(conductor, publishers):
    engines = [publishers(replay=False) for _ in range(4)]
    baseline = open_descriptors()
    for size in (2048, 64, 64, 64, 64):
        try:
            for rank in range(size):
                url = engines[rank % 4].url
                conductor.register("w1", model="m", block_size=4, dp_rank=rank, endpoints={"npu": url})
        except LimitExceededError as error:
            pytest.skip(str(error))
        for engine in engines:
            engine.wait_for_subscriber(size // 4)
            engine.send(stored([1], A))
        settle(conductor, *engines)
        assert [match.matched_tokens for match in conductor.query("m", A).values()] == [4] * size
        for rank in range(size):
            conductor.unregister("w1", rank)
        for engine in engines:
            engine.restart()
        wait_until(
            lambda: open_descriptors() <= baseline, explain=lambda: f"{open_descriptors()} > {baseline}"
        )


def test_an_idle_stream_does_not_wake_the_loop(conductor, publishers):
    engine = publishers()
    follow(conductor, engine)
    settle(conductor, engine)
    loop, rounds = conductor._registry.loop, []
    end_round = loop._end_round
    loop._end_round = lambda: (rounds.append(1), end_round())
    time.sleep(0.3)  # the idleness itself
    assert len(rounds) < 10


@pytest.mark.parametrize(("hard", "expected"), [(256, "no file descriptors are left"), (2048, "all 200")])
def test_the_descriptor_limit_is_raised_or_named(publishers, hard, expected):
    engine = publishers(replay=False)
    printed = run_python(f"""
        import resource, time, kvconductor
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, {hard}))
        with kvconductor.Conductor() as conductor:
            try:
                for rank in range(200):
                    conductor.register("w", model="m", block_size=4, dp_rank=rank, endpoint="{engine.url}")
                print("all 200")
            except kvconductor.LimitExceededError as error:
                print(error)
            while any(stream["state"] != "live" for stream in conductor.streams()):
                time.sleep(0.01)
            print("files still open:", len([open("/dev/null") for _ in range(20)]))
    """)
    assert expected in printed
    assert "files still open: 20" in printed


def test_a_forked_child_is_told_why_and_the_parent_goes_on():
    printed = run_python("""
        import os, sys, kvconductor
        with kvconductor.Conductor() as conductor:
            conductor.register("w1", model="m", block_size=4)
            if os.fork() == 0:
                for call in (lambda: conductor.query("m", [1]), lambda: conductor.unregister("w1")):
                    try:
                        call()
                    except kvconductor.UnavailableError as error:
                        print(error)
                sys.exit()
            print("status", os.wait()[1])
            conductor.unregister("w1")
    """)
    assert printed.count("made before a fork") == 2
    assert "status 0" in printed


def test_closing_frees_everything_and_later_calls_say_so(publishers):
    engine = publishers()
    descriptors, threads = open_descriptors(), set(threading.enumerate())
    with Conductor() as conductor:
        follow(conductor, engine)
    conductor.close()
    assert set(threading.enumerate()) <= threads
    wait_until(lambda: open_descriptors() <= descriptors)
    with pytest.raises(UnavailableError, match="closed"):
        conductor.query("m", A)
