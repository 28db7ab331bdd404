"""Restarts with a state directory."""

import shutil
import stat
from pathlib import Path

import pytest

from kvconductor import Client, Conductor, InvalidInputError, UnavailableError
from tests.support import (
    A,
    B,
    C,
    D,
    X,
    follow,
    matched,
    pool_event,
    removed,
    serve,
    settle,
    stored,
    stream_of,
    wait_for_stream,
    wait_until,
)


@pytest.fixture
def engine(publishers, tmp_path):
    """Its A B is in a snapshot in tmp_path, and no longer in its replay buffer."""
    engine = publishers(buffer_steps=3)
    with Conductor(state_dir=tmp_path) as conductor:
        follow(conductor, engine)
        engine.send(stored([1, 2], A + B), stored([9], X))
        for _ in range(3):
            engine.send()
        settle(conductor, engine)
    return engine


def test_a_restart_goes_on_from_the_saved_position(engine, tmp_path):
    engine.send(stored([3], C, parent=2), removed([9]))
    with Conductor(state_dir=tmp_path) as conductor:
        wait_until(conductor.ready)
        assert (matched(conductor, A + B + C), matched(conductor, X)) == (12, 0)
        assert stream_of(conductor)["complete"]
    assert stat.S_IMODE((tmp_path / "snapshot.kvc").stat().st_mode) == 0o600


def test_a_restored_worker_is_hidden_and_unlisted_until_it_connects(engine, tmp_path):
    engine.close()
    with Conductor(state_dir=tmp_path) as conductor:
        assert (matched(conductor, A + B), conductor.workers()["workers"]) == (0, [])
        assert {"state": "disconnected", "last_seq": 3}.items() <= stream_of(conductor).items()
        assert not conductor.ready()
        wait_until(conductor.ready)
        engine.open()
        settle(conductor, engine)
        assert (matched(conductor, A + B), len(conductor.workers()["workers"])) == (8, 1)


def test_a_restored_worker_is_listed_when_it_is_registered_again(engine, tmp_path):
    engine.close()
    with Conductor(state_dir=tmp_path) as conductor:
        urls = {"endpoints": {"npu": engine.url}, "replay_endpoint": engine.replay_url}
        conductor.register("w1", model="m", block_size=4, **urls)
        assert len(conductor.workers()["workers"]) == 1


def test_an_engine_that_restarted_meanwhile_loses_its_blocks(engine, tmp_path):
    engine.restart(first_seq=3)
    engine.send(stored([7], C))
    with Conductor(state_dir=tmp_path) as conductor:
        wait_for_stream(conductor, restarts=1, state="live")
        assert (matched(conductor, A + B), matched(conductor, C)) == (0, 4)


def test_pool_blocks_and_blocks_fed_over_http_are_back_at_once(publishers, tmp_path):
    engine, pool = publishers(), publishers(replay=False, first_seq=1)
    with Conductor(state_dir=tmp_path) as conductor:
        follow(conductor, engine)
        conductor.register("pool", model="m", block_size=4, endpoint=pool.url)
        pool.wait_for_subscriber()
        engine.send(stored([1], A, medium="cpu"))
        pool.send(pool_event("stored", [1]))
        conductor.apply_events("implicit", [stored([9], X)], model="m")
        settle(conductor, engine, pool)
    pool.close()
    with Conductor(state_dir=tmp_path) as conductor:
        assert matched(conductor, X, "implicit") == 4
        settle(conductor, engine)
        assert matched(conductor, A) == 4


def test_no_batch_is_half_counted_in_a_snapshot_taken_under_load(conductor, publishers, tmp_path):
    engine = publishers()
    follow(conductor, engine)
    for number in range(4000):
        engine.send(stored([number + 1], [number] * 4))
        if number % 400 == 399:
            directory = tmp_path / str(number)
            directory.mkdir()
            (directory / "snapshot.kvc").write_bytes(conductor.snapshot())
    engine.send(removed(range(1, 4000)))  # would leave a block that was stored twice
    for directory in tmp_path.iterdir():
        with Conductor(state_dir=directory) as restored:
            settle(restored, engine)
            assert restored.members()[0]["blocks"]["npu"] == 1
            assert sum(stream_of(restored)["skipped"].values()) == 0


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:-1], "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: data[:40] + bytes([data[40] ^ 1]) + data[41:], "checksum"),
        (lambda data: data[:8] + (99).to_bytes(4, "little") + data[12:], "newer format 99"),
    ],
    ids=["cut", "empty", "flipped", "newer"],
)
def test_an_unusable_snapshot_is_set_aside(engine, tmp_path, caplog, spoil, cause):
    damaged = spoil((tmp_path / "snapshot.kvc").read_bytes())
    (tmp_path / "snapshot.kvc").write_bytes(damaged)
    with Conductor(state_dir=tmp_path) as conductor:
        assert (conductor.members(), conductor.ready()) == ([], True)
    (aside,) = tmp_path.glob("*.set-aside-*")
    assert aside.read_bytes() == damaged
    assert str(aside) in caplog.text
    assert cause in caplog.text


def test_a_snapshot_with_unreadable_registrations_is_not_half_loaded(conductor, tmp_path):
    conductor.apply_events("w1", [stored([1], A)], model="m")
    (tmp_path / "snapshot.kvc").write_bytes(conductor.index.save(b'{"members": 3}'))
    with Conductor(state_dir=tmp_path) as restored:
        assert restored.workers() == {"workers": [], "indexer": []}
    assert len(list(tmp_path.glob("*.set-aside-*"))) == 1


def test_a_failed_save_keeps_the_last_snapshot(engine, tmp_path, caplog):
    before = (tmp_path / "snapshot.kvc").read_bytes()
    (tmp_path / "snapshot.unfinished").mkdir()
    with (
        pytest.raises(UnavailableError, match="cannot save a snapshot"),
        Conductor(state_dir=tmp_path) as conductor,
    ):
        conductor.unregister("w1")
    assert (tmp_path / "snapshot.kvc").read_bytes() == before
    assert "cannot save a snapshot" in caplog.text


def test_a_start_that_fails_leaves_the_snapshot_alone(engine, tmp_path):
    before = (tmp_path / "snapshot.kvc").read_bytes()
    too_long = {"instance_id": "w" * 2000, "model": "m", "block_size": 4}
    with pytest.raises(InvalidInputError, match="max_name_bytes"):
        Conductor(state_dir=tmp_path, registrations=[too_long])
    assert (tmp_path / "snapshot.kvc").read_bytes() == before


def test_a_killed_server_has_its_periodic_snapshot_and_a_live_one_its_directory(tmp_path):
    with (
        serve("--state-dir", tmp_path, "--snapshot-interval-secs", 0.02) as server,
        Client(server.url) as client,
    ):
        client.apply_events("w1", [stored([1], A)], model="m")
        snapshot = tmp_path / "snapshot.kvc"
        for _ in range(2):  # the first may have begun before the events
            snapshot.unlink(missing_ok=True)
            wait_until(snapshot.exists)
        with pytest.raises(InvalidInputError, match="another conductor"):
            Conductor(state_dir=tmp_path)
        server.kill()
    with Conductor(state_dir=tmp_path) as conductor:
        assert matched(conductor, A) == 4


def test_ready_waits_for_the_first_replay_of_a_configured_worker(publishers):
    engine = publishers()
    engine.send(stored([1], A))
    engine.replay_faults.append(lambda replies: [])
    worker = {"instance_id": "w1", "modelname": "m", "block_size": 4, "replay_endpoint": engine.replay_url}
    with Conductor(registrations=[{**worker, "medium_endpoints": {"npu": engine.url}}]) as conductor:
        assert not conductor.ready()
        wait_until(conductor.ready)
        assert matched(conductor, A) == 4


def test_a_file_of_format_1_still_loads(publishers, tmp_path, monkeypatch):
    """The file stands for users' saved state, so it is never made again.

    It is `Conductor.snapshot()` after "w1" at ipc://engine had sent `history`, the central pool "pool" at
    ipc://pool `pool_event("stored", [4], backend_id="shared")`, and `apply_events` had given X to "implicit".
    """
    history = [stored([1, 2], A + B), stored([1], A), stored([3], C, parent=2, medium="CPU")]
    history.append(stored([4], D, parent=3, medium="cpu"))
    monkeypatch.chdir(tmp_path)
    # The file's stream has no replay socket and is at batch 0, so nothing else could prove its publisher.
    monkeypatch.setattr("kvconductor.streams.ordering.BEYOND_CHANCE", 0)
    shutil.copy(Path(__file__).with_name("format-1.kvc"), "snapshot.kvc")
    engine = publishers(url="ipc://engine", replay=False)
    engine.send(*history, drop=True)
    with Conductor(state_dir=tmp_path) as conductor:
        assert matched(conductor, X, "implicit") == 4
        assert {each["instance_id"]: (each["role"], each["last_seq"]) for each in conductor.streams()} == {
            "w1": ("worker", 0),
            "pool": ("central_pool", 1),
        }
        engine.wait_for_subscriber()
        engine.send(removed([1]))
        settle(conductor, engine)
        match = conductor.query("m", A + B + C + D)["w1", 0]
        assert (match.npu_blocks, match.cpu_blocks, match.shared_end) == (2, 1, 4)
