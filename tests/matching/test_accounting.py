"""What an operator can see of skipped events and of queries."""

import pytest

from tests.matching.fleet import pooled, removed, stored


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (stored("X", block_size="4"), "malformed"),
        ({"type": "New"}, "unknown_kind"),
        (stored("X", medium="TAPE"), "unknown_medium"),
        (stored("X", "a", parent="a"), "cycle"),
        (removed("x"), "unknown_block"),
        (stored([1] * 6, "y", block_size=6, medium="CPU"), "block_size_mismatch"),
        (stored("X", group_idx=1, kv_cache_spec_kind="cross_attention"), "unused_group"),
        (pooled("", object_key="plain-key"), "no_hash"),
        (pooled("a", object_key="dspark-prefix-v1@m@group:0@" + "ab" * 32), "draft_state"),
        (pooled("a", medium="xpu"), "pool_device_medium"),
        (pooled("abc", tenant_id="other"), "unknown_model"),
    ],
)
def test_an_unusable_event_is_counted_under_its_reason(worker, event, reason):
    worker.send(stored("A"), event, event)
    assert worker.skipped() == {reason: 2}
    assert worker.ends("A") == (1, 0, 0)


def test_an_undecodable_batch_is_counted(worker):
    assert worker.ingest(b"\xc1") == ["undecodable_batch"]
    assert worker.skipped() == {"undecodable_batch": 1}


def test_a_node_pool_never_becomes_a_worker(fleet):
    pool = fleet.node_pool()
    pool.send(stored("A"))
    assert (pool.match("A"), pool.skipped()) == (None, {"engine_event_on_pool": 1})


def test_queries_without_a_match_count_towards_the_hit_rate(fleet, worker):
    worker.send(stored("A"))
    assert [worker.hit(prompt) for prompt in ("AB", "X", "Y", "Z")] == [4, 0, 0, 0]
    stats = fleet.index.query_stats()
    assert (stats["answered"], stats["tier_hits"]["any"], sum(stats["coverage"]["counts"])) == (4, 1, 4)
    assert (stats["query_tokens"], stats["hit_tokens"]["any"]) == (20, 4)


def test_a_model_goes_with_its_last_member(fleet, worker, pool):
    worker.send(stored("AB"), stored("C", medium="cpu"))
    pool.send(pooled("ax"))
    worker.leave()
    assert pool.match("AB") is None
    pool.leave()
    fleet.maintain_until(lambda: not fleet.index.model_status())


def test_posted_events_are_not_counted_as_copies(conductor):
    conductor.register("w1", model="m", block_size=4)
    conductor.apply_events("w1", [stored("A"), stored("A")])
    assert conductor.query("m", [1, 2, 3, 4])
    conductor.apply_events("w1", [removed("a")])
    assert not conductor.query("m", [1, 2, 3, 4])
