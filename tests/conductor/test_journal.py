"""What was acknowledged is there after a crash, a full disk or a lowered limit."""

import os
import resource
import shutil
import socket
import stat
import threading
from pathlib import Path

import pytest

from kvconductor import Client, Conductor, InvalidInputError, UnavailableError, UnknownInstanceError
from tests.support import (
    A,
    B,
    C,
    X,
    cleared,
    follow,
    free_port,
    matched,
    register,
    removed,
    serve,
    settle,
    stored,
    stream_of,
    wait_until,
)


def names(conductor):
    return sorted(member["instance_id"] for member in conductor.members())


@pytest.fixture
def state(tmp_path):
    """Its snapshot has the workers "w1" and "left", each fed A B."""
    with Conductor(state_dir=tmp_path / "state") as conductor:
        for name in ("w1", "left"):
            register(conductor, name)
            conductor.apply_events(name, [stored([1, 2], A + B)])
    return tmp_path / "state"


def as_after_a_crash(state):
    """A copy of the directory of a conductor that is still running."""
    return shutil.copytree(state, state.with_name(f"crash-{len(list(state.parent.iterdir()))}"))


def test_a_killed_server_has_every_change_that_it_acknowledged(state):
    with serve("--state-dir", state) as server, Client(server.url) as client:
        client.apply_events("w1", [removed([2]), stored([9], X)])
        client.unregister("left")
        register(client, "new")
        client.apply_events("implicit", [stored([1], A)], model="m")
        with pytest.raises(InvalidInputError, match="another conductor"):
            Conductor(state_dir=state)
        server.kill()
    assert {stat.S_IMODE(path.stat().st_mode) for path in state.glob("journal-*")} == {0o600}
    with Conductor(state_dir=state) as conductor:
        assert names(conductor) == ["implicit", "new", "w1"]
        assert [matched(conductor, A + B), matched(conductor, X), matched(conductor, A, "implicit")] == [
            4
        ] * 3
    assert sorted(path.name for path in state.iterdir()) == ["lock", "snapshot.kvc"]


@pytest.mark.parametrize(
    "remove",
    [
        lambda conductor: conductor.apply_events("w1", [cleared()]),
        lambda conductor: conductor.post_events(b'{"instance_id":"w1",\r\n"events":[{"type":"cleared"}]}\n'),
        lambda conductor: (conductor.unregister("w1"), register(conductor, "w1")),
        lambda conductor: (register(conductor, "w1", model="other"), register(conductor, "w1")),
    ],
    ids=["cleared", "cleared in several lines", "registered anew", "another model"],
)
def test_blocks_stay_gone_however_they_went(state, remove):
    with Conductor(state_dir=state) as conductor:
        remove(conductor)
        crashed = as_after_a_crash(state)
    with Conductor(state_dir=crashed) as conductor:
        assert (names(conductor), list(conductor.query("m", A + B))) == (["left", "w1"], [("left", 0)])


def test_a_refused_registration_does_not_apply_after_a_crash(state):
    with Conductor(state_dir=state) as conductor, socket.create_server(("127.0.0.1", 0)) as taken:
        with pytest.raises(InvalidInputError, match="cannot bind"):
            register(conductor, "w2", endpoint=f"tcp://127.0.0.1:{taken.getsockname()[1]}", bind=True)
        register(conductor, "w3")
        crashed = as_after_a_crash(state)
    with Conductor(state_dir=crashed) as conductor:
        assert names(conductor) == ["left", "w1", "w3"]


def test_a_streams_later_clear_is_not_undone_by_the_journal(state, publishers):
    engine = publishers()
    with Conductor(state_dir=state) as conductor:
        follow(conductor, engine)
        for _ in range(300):
            conductor.apply_events("w1", [stored([9], X)])
        engine.send(cleared())
        settle(conductor, engine)
        before, crashed = matched(conductor, X), as_after_a_crash(state)
    with Conductor(state_dir=crashed) as conductor:
        settle(conductor, engine)
        assert matched(conductor, X) == before == 0


def test_no_change_falls_between_a_snapshot_and_the_journal(tmp_path):
    with (
        serve("--state-dir", tmp_path, "--snapshot-interval-secs", 0.001) as server,
        Client(server.url) as client,
    ):

        def change(name):
            register(client, name)
            for number in range(1, 40):
                client.apply_events(name, [stored([number], [number] * 4), removed([number - 1])])

        threads = [threading.Thread(target=change, args=(f"w{number}",)) for number in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        server.kill()
    with Conductor(state_dir=tmp_path) as conductor:
        assert [member["blocks"]["npu"] for member in conductor.members()] == [1] * 4
        assert len(conductor.query("m", [39] * 4)) == 4


def test_half_a_last_line_is_left_out_and_a_damaged_line_drops_the_fed_blocks(state):
    with Conductor(state_dir=state) as conductor:
        conductor.apply_events("w1", [removed([2])])
        register(conductor, "w2")
        register(conductor, "w3")
        torn, damaged = as_after_a_crash(state), as_after_a_crash(state)
    (journal,) = torn.glob("journal-*")
    lines = journal.read_bytes()
    journal.write_bytes(lines[:-5])
    with Conductor(state_dir=torn) as conductor:
        assert (names(conductor), matched(conductor, A + B)) == (["left", "w1", "w2"], 4)
        assert conductor.health()["set_aside"] == []
    (damaged / journal.name).write_bytes(lines.replace(b"[2]", b"[3]"))
    with Conductor(state_dir=damaged) as conductor:
        assert (names(conductor), matched(conductor, A + B)) == (["left", "w1", "w2", "w3"], 0)
        (aside,) = conductor.health()["set_aside"]
    assert b"[3]" in (damaged / aside).read_bytes()


def test_a_journal_of_this_format_still_loads(tmp_path):
    """The file stands for users' saved state, so it is never made again."""
    shutil.copy(Path(__file__).with_name("format-1.journal"), tmp_path / "journal-1")
    with Conductor(state_dir=tmp_path) as conductor:
        assert (names(conductor), matched(conductor, A), conductor.health()["set_aside"]) == (["w1"], 4, [])


def test_a_long_journal_brings_the_snapshot_forward(tmp_path, monkeypatch):
    monkeypatch.setattr("kvconductor.conductor.state._LONG_JOURNAL_BYTES", 1000)
    with Conductor(state_dir=tmp_path, snapshot_interval_secs=3600) as conductor:
        conductor.apply_events("w1", [stored(range(100), range(400))], model="m")
        wait_until(lambda: conductor.health()["saved_at"])
        assert not list(tmp_path.glob("journal-*"))


def test_on_a_full_disk_changes_are_refused_and_removed_blocks_stay_gone(state):
    with serve("--state-dir", state) as server, Client(server.url) as client:
        server.fill_the_disk()
        for change in (lambda: register(client, "w2"), lambda: client.unregister("left")):
            with pytest.raises(UnavailableError, match="cannot save"):
                change()
        client.apply_events("w1", [removed([2])])
        assert (matched(client, A + B), matched(client, A + B, "left")) == (4, 8)
        assert client.status()["health"] == "error"
        assert server.stop() != 0
    with Conductor(state_dir=state) as conductor:
        assert (names(conductor), matched(conductor, A + B)) == (["left", "w1"], 0)
        assert "journal" in conductor.health()["index_dropped"]


def test_a_snapshot_makes_up_for_what_a_full_disk_missed(state):
    with (
        serve("--state-dir", state, "--snapshot-interval-secs", 0.05) as server,
        Client(server.url) as client,
    ):
        server.fill_the_disk()
        client.apply_events("w1", [removed([2])])
        assert client.status()["health"] == "error"
        server.fill_the_disk(full=False)
        wait_until(lambda: client.status()["health"] == "ok")
        server.kill()
    with Conductor(state_dir=state) as conductor:
        assert matched(conductor, A + B) == 4


def test_a_fleet_that_filled_the_descriptor_limit_is_restored_whole(publishers, tmp_path):
    engine, limits = publishers(replay=False), {resource.RLIMIT_NOFILE: (512, 512)}
    with serve("--state-dir", tmp_path, limits=limits) as server, Client(server.url) as client:
        for rank in range(96):  # 4 descriptors each, and a quarter to spare
            follow(client, engine, dp_rank=rank)
        with pytest.raises(InvalidInputError, match="no file descriptors"):
            follow(client, engine, dp_rank=96)
    with serve("--state-dir", tmp_path, limits=limits) as server, Client(server.url) as client:
        wait_until(lambda: [stream["state"] for stream in client.streams()] == ["live"] * 96)


@pytest.mark.parametrize("crash", [False, True])
def test_workers_beyond_a_lowered_limit_are_kept_and_shown_and_start_when_there_is_room(tmp_path, crash):
    state = tmp_path / "state"
    with Conductor(state_dir=state) as conductor:
        for number in range(4):
            register(conductor, f"w{number}")
        state = as_after_a_crash(state) if crash else state
    for _ in range(2):  # the second start has the first one's snapshot
        with Conductor(state_dir=state, max_streams=1) as conductor:
            unstarted = conductor.health()["unstarted"]
            assert sorted(each["instance_id"] for each in unstarted) == ["w1", "w2", "w3"]
            assert "max_streams" in unstarted[0]["reason"]
    with Conductor(state_dir=state, max_streams=1, maintenance_interval_secs=0.01) as conductor:
        conductor.unregister("w3")
        with pytest.raises(UnknownInstanceError):
            conductor.unregister("w3")
        conductor.unregister("w0")
        wait_until(lambda: len(conductor.health()["unstarted"]) == 1)
    with Conductor(state_dir=state) as conductor:
        assert (names(conductor), conductor.health()["unstarted"]) == (["w1", "w2"], [])


def test_a_worker_whose_address_is_taken_at_the_start_is_followed_once_it_is_free(tmp_path):
    port = free_port()
    with Conductor(state_dir=tmp_path) as conductor:
        register(conductor, "w1", endpoint=f"tcp://127.0.0.1:{port}", bind=True)
    with (
        socket.create_server(("127.0.0.1", port)) as taken,
        Conductor(state_dir=tmp_path, maintenance_interval_secs=0.01) as conductor,
    ):
        assert "cannot bind" in conductor.health()["unstarted"][0]["reason"]
        taken.close()
        wait_until(conductor.streams)


def test_another_identity_mode_replays_from_the_start_and_says_so(publishers, tmp_path):
    engine = publishers()
    with Conductor(state_dir=tmp_path) as conductor:
        follow(conductor, engine)
        engine.send(stored([1, 2], A + B))
        settle(conductor, engine)
    engine.send(stored([3], C, parent=2))
    with Conductor(state_dir=tmp_path, identity_mode="legacy") as conductor:
        wait_until(conductor.ready)
        assert (matched(conductor, A + B + C), stream_of(conductor)["complete"]) == (12, True)
        assert "identity mode" in conductor.health()["index_dropped"]


def test_the_lock_holds_against_the_same_process_and_a_refusal_does_not_loosen_it(tmp_path):
    with Conductor(state_dir=tmp_path):
        for _ in range(2):
            with pytest.raises(InvalidInputError, match="another conductor"):
                Conductor(state_dir=tmp_path)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_does_not_keep_the_lock(tmp_path):
    parent, child = socket.socketpair()
    with parent, child:
        with Conductor(state_dir=tmp_path):
            if (pid := os.fork()) == 0:
                child.send(b".")
                child.recv(1)
                os._exit(0)
            parent.recv(1)
        try:
            with Conductor(state_dir=tmp_path) as conductor:
                assert conductor.ready()
        finally:
            parent.send(b".")
            os.waitpid(pid, 0)
