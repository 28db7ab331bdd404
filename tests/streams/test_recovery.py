"""Late joins, lost batches, restarts and dropped connections, over real sockets."""

import logging

import pytest

from kvconductor import Conductor
from kvconductor.streams.notices import Notices
from tests.support import (
    A,
    B,
    C,
    D,
    X,
    cleared,
    follow,
    frames_of,
    matched,
    pool_event,
    read_recording,
    removed,
    settle,
    stored,
    stream_of,
    wait_for_stream,
    wait_until,
)

both_layouts = pytest.mark.parametrize("topic_in_replay", [True, False])


@both_layouts
@pytest.mark.parametrize("backend", ["Mooncake", "Memcache", "YuanRong"])
def test_a_late_joiner_replays_what_it_missed(conductor, publishers, topic_in_replay, backend):
    engine = publishers(topic=b"kv", topic_in_replay=topic_in_replay)
    engine.send(stored([1, 2], A + B))
    follow(conductor, engine, store_backend=backend)
    settle(conductor, engine)
    assert matched(conductor, A + B + C) == 8
    engine.send(stored([3], C, parent=2))
    settle(conductor, engine)
    assert (matched(conductor, A + B + C), stream_of(conductor)["complete"]) == (12, True)


def test_a_late_joiner_without_replay_takes_no_orphan_for_a_root(conductor, publishers):
    engine = publishers(replay=False)
    engine.send(stored([1, 2], A + B))
    follow(conductor, engine)
    engine.send(stored([3], C, parent=2))
    settle(conductor, engine)
    assert (matched(conductor, A + B + C), matched(conductor, C)) == (0, 0)
    assert not stream_of(conductor)["complete"]


def test_every_rank_replays_with_its_clears_and_its_events_without_a_medium(conductor, publishers):
    engines = [publishers(), publishers()]
    for rank, engine in enumerate(engines):
        engine.send(stored([9], X))
        engine.send(cleared())
        engine.send(stored([1, 2], A + B, medium=None))
        follow(conductor, engine, dp_rank=rank)
    settle(conductor, *engines)
    assert [matched(conductor, A + B, dp_rank=rank) for rank in (0, 1)] == [8, 8]
    assert not conductor.query("m", X)


def test_a_gap_is_filled_in_order_although_the_first_replay_stalls(conductor, publishers):
    engine = publishers()
    follow(conductor, engine)
    engine.send(stored([1], A))
    settle(conductor, engine)
    engine.replay_faults.append(lambda replies: [])
    engine.send(stored([2], B, parent=1), drop=True)
    engine.send(removed([2]))
    waiting = wait_for_stream(conductor, state="replaying", held_batches=1)
    assert waiting["last_seq"] == 0
    wait_until(lambda: stream_of(conductor)["lag_seconds"] > 0)
    settle(conductor, engine)
    stream = stream_of(conductor)
    assert (matched(conductor, A + B), stream["complete"], stream["gaps"]) == (4, True, 1)
    assert (stream["replays"], stream["lag_seconds"]) == (3, 0)


@both_layouts
def test_a_replay_that_overlaps_the_live_stream_applies_each_batch_once(
    conductor, publishers, topic_in_replay
):
    engine = publishers(topic_in_replay=topic_in_replay)
    follow(conductor, engine)
    engine.send(stored([1], A))
    for number, block in enumerate((B, C, D), start=2):
        engine.send(stored([number], block, parent=number - 1), drop=True)
    engine.send(stored([9], X))
    settle(conductor, engine)
    assert (matched(conductor, A + B + C + D), matched(conductor, X)) == (16, 4)
    engine.send(removed([4, 9]))  # one removal would not undo two stores
    settle(conductor, engine)
    assert (matched(conductor, A + B + C + D), matched(conductor, X)) == (12, 0)


def test_a_long_replay_that_loses_batches_is_completed(conductor, publishers):
    engine = publishers()
    for number in range(3000):
        engine.send(stored([number + 1], [number] * 4, parent=number or None))
    engine.replay_faults += [lambda replies: replies[:700] + replies[900:]]
    engine.replay_faults += [lambda replies: replies[:1000] + replies[-1:]]
    follow(conductor, engine)
    settle(conductor, engine)
    assert matched(conductor, [number for number in range(3000) for _ in range(4)]) == 12_000
    assert engine.replay_requests[:3] == [0, 700, 1700]


def test_more_live_batches_than_can_be_held_wait_in_the_socket(conductor, publishers):
    engine = publishers()
    follow(conductor, engine)
    settle(conductor, engine)
    engine.replay_faults.append(lambda replies: [])
    engine.send(stored([1], A), drop=True)
    for _ in range(5000):
        engine.send()
    assert wait_until(lambda: (held := stream_of(conductor)["held_batches"]) >= 1000 and held) < 1100
    engine.send(stored([2], B, parent=1))
    settle(conductor, engine)
    assert (matched(conductor, A + B), stream_of(conductor)["restarts"]) == (8, 0)


@pytest.mark.parametrize("options", [{"replay": False}, {"buffer_steps": 1}])
def test_after_a_gap_for_good_blocks_are_unconfirmed_until_a_child_is_stored(conductor, publishers, options):
    engine = publishers(**options)
    follow(conductor, engine)
    engine.send(stored([1, 2], A + B), stored([9], X))
    settle(conductor, engine)
    engine.send(removed([9]), drop=True)
    engine.send()
    settle(conductor, engine)
    assert (matched(conductor, A + B), matched(conductor, X)) == (0, 0)
    assert {"complete": False, "missed_batches": 1}.items() <= stream_of(conductor).items()
    engine.send(stored([3], C, parent=2))
    settle(conductor, engine)
    assert (matched(conductor, A + B + C), matched(conductor, X)) == (12, 0)


@pytest.mark.parametrize("first_seen", [0, 3])
def test_a_restart_without_replay_forgets_the_blocks(conductor, publishers, first_seen):
    engine = publishers(replay=False, first_seq=50)
    follow(conductor, engine)
    engine.send(stored([1, 2], A + B))
    settle(conductor, engine)
    engine.restart(first_seq=first_seen)
    engine.wait_for_subscriber()
    wait_for_stream(conductor, state="live", reconnects=1)
    assert matched(conductor, A + B) == 0  # while it stays silent
    engine.send(stored([9], X))
    settle(conductor, engine)
    assert (matched(conductor, A + B), matched(conductor, X)) == (0, 4)
    assert {"complete": first_seen == 0, "restarts": 1}.items() <= stream_of(conductor).items()


@pytest.mark.parametrize("batches_since", [0, 1, 5])
def test_a_restart_is_found_by_replay_however_far_the_new_engine_is(conductor, publishers, batches_since):
    engine = publishers()
    follow(conductor, engine)
    engine.send(stored([1, 2], A + B))
    settle(conductor, engine)
    engine.close()
    engine.buffer.clear()
    engine.next_seq = 0
    for _ in range(batches_since):
        engine.send(stored([9], X))
    engine.open()
    wait_for_stream(conductor, restarts=1)
    settle(conductor, engine)
    assert (matched(conductor, A + B), matched(conductor, X)) == (0, 4 if batches_since else 0)


@pytest.mark.parametrize("replay", [True, False])
def test_a_dropped_connection_hides_the_blocks_until_the_publisher_is_proved(conductor, publishers, replay):
    engine = publishers(replay=replay)
    follow(conductor, engine)
    for _ in range(0 if replay else 1000):
        engine.send()
    engine.send(stored([1, 2], A + B))
    settle(conductor, engine)
    conductor.apply_events("w1", [stored([9], X)])
    engine.close()
    wait_for_stream(conductor, state="disconnected")
    assert (matched(conductor, A + B), matched(conductor, X)) == (0, 4)
    engine.open()
    engine.wait_for_subscriber()
    if not replay:
        engine.send()
    settle(conductor, engine)
    assert (matched(conductor, A + B), stream_of(conductor)["complete"]) == (8, True)


def test_a_new_engine_that_is_first_heard_at_the_next_number_does_not_pass_for_the_old(conductor, publishers):
    engine = publishers(replay=False)
    follow(conductor, engine)
    engine.send(stored([1, 2], A + B))
    settle(conductor, engine)
    engine.restart(first_seq=1)
    engine.wait_for_subscriber()
    engine.send(stored([9], X))
    settle(conductor, engine)
    assert (matched(conductor, A + B), matched(conductor, X), stream_of(conductor)["complete"]) == (
        0,
        4,
        False,
    )


def test_replayed_events_are_counted_apart_from_live_ones(conductor, publishers):
    engine = publishers()
    follow(conductor, engine)
    settle(conductor, engine)
    engine.send(stored([1], A), stored([2], B, parent=1), stored([7], C, medium="tape"), drop=True)
    engine.send(stored([9], X), stored([8], D, medium="tape"))
    settle(conductor, engine)
    stream = stream_of(conductor)
    assert (stream["engine_events"], stream["replayed_events"], stream["replayed_batches"]) == (5, 3, 1)
    assert (stream["skipped"], stream["replayed_skipped"]) == ({"unknown_medium": 2}, {"unknown_medium": 1})


def test_a_clear_is_one_workers_alone_and_an_operator_can_send_it(conductor, publishers):
    engines = {name: publishers() for name in ("w1", "w2", "w3")}
    for name, engine in engines.items():
        follow(conductor, engine, name)
        engine.send(stored([1, 2], A + B))
    engines["w1"].send(cleared())
    settle(conductor, *engines.values())
    conductor.apply_events("w2", [{"type": "cleared"}])
    assert list(conductor.query("m", A + B)) == [("w3", 0)]


def test_a_pool_keeps_its_blocks_through_a_gap_and_a_reconnect_but_not_a_restart(conductor, publishers):
    engine, pool = publishers(), publishers(replay=False, first_seq=1)
    follow(conductor, engine)
    conductor.register("pool", model="m", block_size=4, endpoint=pool.url)
    pool.wait_for_subscriber()
    engine.send(stored([1, 2], A + B, medium="cpu"))
    pool.send(pool_event("stored", [1, 2]))
    settle(conductor, engine, pool)
    assert (matched(conductor, A + B), stream_of(conductor, "pool")["complete"]) == (8, True)
    pool.close()
    wait_for_stream(conductor, "pool", state="disconnected")
    assert matched(conductor, A + B) == 8
    pool.send(pool_event("stored", [7]))
    pool.open()
    pool.wait_for_subscriber()
    pool.send(pool_event("stored", [8]))
    settle(conductor, pool)
    assert (matched(conductor, A + B), stream_of(conductor, "pool")["gaps"]) == (8, 1)
    pool.restart(first_seq=1)
    pool.wait_for_subscriber()
    pool.send(pool_event("stored", [8]))
    settle(conductor, pool)
    assert matched(conductor, A + B) == 0


def test_short_messages_are_skipped_and_extra_frames_ignored(conductor, publishers):
    engine = publishers(replay=False)
    follow(conductor, engine)
    for frames in ([b"alone"], [b"", bytes(8)], [b"", b"short", b"payload"]):
        engine.send_frames(frames)
    engine.send(stored([1], A), drop=True)
    engine.send_frames([b"", bytes(8), engine.buffer[0][1], b"extra"])
    settle(conductor, engine)
    stream = stream_of(conductor)
    assert (matched(conductor, A), stream["malformed_messages"], stream["complete"]) == (4, 3, True)


def test_undecodable_batches_are_a_loss_and_are_logged_once(conductor, publishers, caplog):
    engine = publishers()
    follow(conductor, engine)
    engine.send(stored([1], A))
    for _ in range(200):
        engine.send_payload(b"\xc1")
    settle(conductor, engine)
    stream = stream_of(conductor)
    assert (matched(conductor, A), stream["complete"], sum(stream["skipped"].values())) == (0, False, 200)
    assert len([line for line in caplog.messages if "skipped" in line]) == 1


def test_a_whole_fleet_cannot_flood_the_log(caplog):
    now = 0
    notices = Notices(lambda: now)
    for stream in range(1000):
        notices.say(logging.WARNING, str(stream), "dropped")
    assert len(caplog.messages) == 51
    now = 31
    notices.say(logging.WARNING, "0", "dropped")
    assert len(caplog.messages) == 52


@pytest.mark.parametrize("name", ["replay-vllm-0.10.1", "replay-vllm-0.36", "replay-sglang-1.0.1"])
def test_recorded_replies_give_what_the_live_batches_gave(conductor, publishers, name):
    lines = read_recording(name)
    live = [frames_of(line["frames"]) for line in lines if "frames" in line]
    start = lines.index({"replay_request": ["", "AAAAAAAAAAA="]}) + 1
    replies = []
    while "replay_reply" in lines[start + len(replies)]:
        replies.append(frames_of(lines[start + len(replies)]["replay_reply"])[1:])
    buffered = live[1 - len(replies) :]

    replaying, publishing = publishers(topic_in_replay=False), publishers(replay=False)
    replaying.replay_faults += [lambda _: replies] * 3
    follow(conductor, replaying, block_size=16)
    with Conductor() as listener:
        follow(listener, publishing, block_size=16)
        for frames in buffered:
            publishing.send_frames(frames)
        last = {"state": "live", "last_seq": int.from_bytes(live[-1][1], "big")}
        heard, replayed = wait_for_stream(listener, **last), wait_for_stream(conductor, **last)
        assert conductor.members() == listener.members()
    assert replayed["replayed_batches"] == len(buffered) == 8
    assert replayed["stored_blocks"] == heard["stored_blocks"] > 0
    assert replayed["missed_batches"] == int.from_bytes(buffered[0][1], "big")
