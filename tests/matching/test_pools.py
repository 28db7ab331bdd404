"""Joining a pool's events with an engine's, and who can reach the result."""

from itertools import permutations

import msgpack
import pytest

from tests.matching.fleet import (
    CLEARED,
    HOST,
    MODEL,
    OTHER_HOST,
    Fleet,
    hashes,
    pooled,
    removed,
    stored,
    tokens,
)


def announced(blocks, **fields):
    return stored(blocks, medium="cpu", **fields)


def test_an_announcement_alone_and_a_pool_event_alone_give_no_hit(fleet, worker, pool):
    worker.send(announced("A"))
    pool.send(pooled("x"))
    assert worker.match("A") is None
    assert (fleet.status()["announced_blocks"], fleet.status()["pending_pool_blocks"]) == (1, 1)


@pytest.mark.parametrize("medium", ["GPU", "cpu", "disk"])
def test_the_join_works_in_every_order(medium):
    for order in permutations(range(4)):
        fleet = Fleet()
        worker, reader, pool = fleet.worker(), fleet.worker(), fleet.central_pool()
        halves = [
            (worker, stored("A", medium=medium)),
            (worker, stored("B", parent="a", medium=medium)),
            (pool, pooled("a")),
            (pool, pooled("b")),
        ]
        for number in order:
            assert reader.hit("AB") < 8
            halves[number][0].send(halves[number][1])
        assert reader.counts("AB") == (0, 2, 0)
        assert (pool.status()["pool_stored_blocks"], pool.status()["pool_joined_blocks"]) == (2, 2)


def test_a_device_eviction_between_the_two_phases_is_not_lost(worker, pool):
    worker.send(stored("A"), announced("A"), removed("a"))
    assert worker.match("A") is None
    pool.send(pooled("a"))
    assert worker.counts("A") == (0, 1, 0)
    worker.send(announced("A"))
    pool.send(pooled("a", "removed"))
    assert worker.match("A") is None


@pytest.mark.parametrize(("offload", "medium", "hit"), [("own", "cpu", 4), ("pool", "CPU", 0)])
def test_the_offload_option_overrides_the_spelling(fleet, pool, offload, medium, hit):
    worker = fleet.worker(offload=offload)
    worker.send(stored("A", medium=medium))
    assert worker.hit("A") == hit
    pool.send(pooled("a"))
    assert worker.hit("A") == 4


def test_a_known_hash_keeps_its_place_when_an_announcement_gives_the_wrong_parent(worker, pool):
    worker.send(stored("ABC"), announced("A"), announced("B"), announced("C", parent="b"), removed("abc"))
    pool.send(pooled("abc"))
    assert (worker.counts("ABC"), worker.hit("BC")) == ((0, 3, 0), 0)


def test_a_pool_block_keeps_its_adapter_and_salt(worker, pool):
    worker.send(stored("A", lora_name="x", extra_keys=[["x", "s"]]), announced("A"), removed("a"))
    pool.send(pooled("a"))
    assert (worker.hit("A", lora_name="x", cache_salt="s"), worker.hit("A")) == (4, 0)


@pytest.mark.parametrize("sglang", [False, True])
def test_an_engines_clear_restart_or_departure_leaves_the_pool(fleet, pool, sglang):
    worker = fleet.worker(sglang=sglang)
    worker.send(stored("AB"))
    pool.send(pooled("ab"))
    worker.send(CLEARED)
    assert worker.counts("AB") == (0, 2, 0)
    worker.mark("restarted")
    assert worker.counts("AB") == (0, 2, 0)
    worker.leave()
    assert fleet.worker().counts("AB") == (0, 2, 0)


@pytest.mark.parametrize("order", [1, -1])
def test_a_block_moves_from_cpu_to_disk(worker, pool, order):
    worker.send(announced("A"))
    pool.send(pooled("a"))
    for event in [pooled("a", medium="disk"), pooled("a", "removed")][::order]:
        pool.send(event)
    assert worker.ends("A") == (0, 0, 1)


def test_a_block_of_several_objects_is_gone_at_the_first_removal(worker, pool):
    shards = [f"model@tp_rank:{rank}@group:0@{'0f' * 24}{hashes('a')[0]:016x}" for rank in (0, 1)]
    worker.send(announced("A"))
    pool.send(*(pooled("", object_key=key) for key in shards))
    assert worker.hit("A") == 4
    pool.send(pooled("", "removed", object_key=shards[0]))
    assert worker.hit("A") == 0


def test_a_hash_that_workers_placed_differently_is_not_joined(fleet, worker, pool):
    reader = fleet.worker()
    worker.send(stored("A"))
    fleet.worker().send(stored("X", "a"))
    pool.send(pooled("a"))
    assert (reader.hit("A"), reader.hit("X")) == (0, 0)


def test_a_pool_of_one_rank_is_reached_by_that_worker_alone(fleet, worker):
    neighbour = fleet.worker()
    worker.send(announced("A"))
    worker.rank_pool().send(pooled("a", dp_rank=3))
    assert (worker.counts("A"), neighbour.match("A")) == ((0, 1, 0), None)


@pytest.mark.parametrize(("backend", "hits"), [("worker-0", (4, 0)), ("", (4, 0)), (OTHER_HOST, (0, 4))])
def test_a_node_pool_is_reached_from_the_host_in_the_event_or_else_its_own(fleet, worker, backend, hits):
    elsewhere = fleet.worker(OTHER_HOST)
    worker.send(announced("A"))
    fleet.node_pool(HOST).send(pooled("a", backend=backend))
    assert (worker.hit("A"), elsewhere.hit("A")) == hits


@pytest.mark.parametrize(
    ("host", "backend"),
    [
        (HOST, HOST),
        (HOST, f"{HOST}:31501"),
        (HOST, f"tcp://{HOST}:31501"),
        ("[::1]", "::1"),
        ("[::1]", "[0:0:0:0:0:0:0:1]:31501"),
        ("[0::0:1]", "tcp://[::1]:31501"),
    ],
)
def test_hosts_are_compared_as_addresses(fleet, pool, host, backend):
    near, far = fleet.worker(host), fleet.worker("127.0.0.20")
    far.send(announced("A"))
    pool.send(pooled("a", backend=backend))
    assert list(fleet.index.query(MODEL, tokens("A"))) == [(near.name, 0)]


def test_reach_follows_a_worker_that_moves(fleet, worker, pool):
    worker.send(announced("A"))
    pool.send(pooled("a", backend=OTHER_HOST))
    assert worker.hit("A") == 0
    fleet.index.move_stream(worker.stream, f"tcp://{OTHER_HOST}:5557")
    assert worker.hit("A") == 4


def test_shared_blocks_stay_out_of_the_match(fleet, worker, pool):
    cold, full = fleet.worker(OTHER_HOST), fleet.worker()
    worker.send(stored("A"))
    full.send(stored("ABC"))
    pool.send(pooled("abc", backend="pool-a"))
    matches = [each.match("ABC") for each in (cold, worker, full)]
    assert [(m.matched_tokens, m.cpu_end, m.shared_end) for m in matches] == [
        (0, 0, 3),
        (4, 0, 3),
        (12, 0, None),
    ]


def test_a_bare_endpoint_becomes_a_worker_with_its_first_engine_event(fleet, pool):
    assert fleet.index.member_status(pool.member)["role"] == "central_pool"
    assert pool.send(stored("A")) == ["became_worker"]
    assert (pool.hit("A"), fleet.index.member_status(pool.member)["role"]) == (4, "worker")


def test_one_stream_may_carry_engine_and_pool_events(worker):
    worker.send(stored("AB"), pooled("ab"), removed("b"))
    assert worker.counts("AB") == (1, 1, 0)


@pytest.mark.parametrize(
    ("named", "registered", "models", "owner"),
    [
        ("b", "a", "ab", "b"),
        ("path", "a", "ab", "a"),
        (None, "b", "ab", "b"),
        ("path", "default", "a", "a"),
        ("path", "default", "ab", None),
    ],
)
def test_which_model_a_pool_event_belongs_to(fleet, named, registered, models, owner):
    pool = fleet.central_pool(model=registered)
    workers = [fleet.worker(model=model) for model in models] + [fleet.worker(model="c", tenant="other")]
    for worker in workers:
        worker.send(announced("A"))
    pool.send(pooled("a", model_name=named))
    assert [worker.model for worker in workers if worker.hit("A")] == ([owner] if owner else [])
    assert bool(pool.skipped()) == (owner is None)


def test_a_pool_event_never_touches_the_device(worker, pool):
    worker.send(stored("A"), announced("BC", parent="a"))
    pool.send(pooled("b", medium=None), pooled("c", medium="xpu"), pooled("c", medium="tape"))
    assert worker.counts("ABC") == (1, 1, 0)
    assert sum(pool.skipped().values()) == 2
    pool.send(pooled("a", "removed", medium="xpu"), pooled("", "cleared", medium=None))
    assert worker.counts("ABC") == (1, 0, 0)


@pytest.mark.parametrize(
    ("backend", "medium", "ends"),
    [
        (HOST, "cpu", (0, 0, 1)),
        (HOST, "disk", (0, 1, 0)),
        (HOST, None, (0, 0, 0)),
        ("", None, (0, 1, 1)),
        (f"{HOST}:1", None, (0, 1, 1)),
    ],
)
def test_cleared_empties_exactly_its_backend(worker, pool, backend, medium, ends):
    worker.send(announced("A"))
    pool.send(pooled("ax"), pooled("a", medium="disk"), pooled("", "cleared", backend=backend, medium=medium))
    worker.send(announced("X"))
    assert (worker.ends("A"), worker.hit("X")) == (ends, 4 * ends[1])


def test_pool_layouts(worker, pool):
    a, b, c, d = hashes("abcd")
    worker.send(announced("ABCD"))
    pool.ingest(msgpack.packb({"events": [pooled([b"\x01" * 24 + a.to_bytes(8, "big")])]}))
    pool.send(pooled([1.5]), pooled([f"{'ab' * 24}{b:016x}"]), pooled("", object_key=hex(c)))
    pool.send(pooled("", block_hashes=[d], type="BlockStored"))
    assert worker.counts("ABCD") == (0, 4, 0)
    assert sum(pool.skipped().values()) == 1


def test_unregistering_a_pool_drops_its_blocks_alone(fleet, worker, pool):
    worker.send(announced("AB"))
    pool.send(pooled("ab"))
    fleet.node_pool().send(pooled("a"))
    pool.leave()
    assert worker.hit("AB") == 4


def test_pool_blocks_survive_a_gap_and_need_a_descendant_after_a_restart(worker, pool):
    worker.send(announced("ABC"), announced("X"))
    pool.mark("began_at_one")
    pool.send(pooled("abx"))
    for what in ("gap", "away"):
        pool.mark(what)
        assert worker.hit("ABC") == 8
    pool.mark("restarted")
    assert worker.hit("ABC") == 0
    pool.send(pooled("c"))
    assert (worker.hit("ABC"), worker.hit("X")) == (12, 0)
