"""Registering, registering again and unregistering."""

import pytest

from kvconductor import (
    Conductor,
    InvalidInputError,
    LimitExceededError,
    UnknownInstanceError,
    UnknownModelError,
    block_hashes,
)
from tests.support import (
    A,
    B,
    C,
    X,
    cleared,
    follow,
    free_port,
    matched,
    pool_event,
    removed,
    settle,
    stored,
    stream_of,
    wait_for_stream,
    wait_until,
)

URL, OTHER_URL = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))


@pytest.fixture
def engine(conductor, publishers):
    """Followed as w1, and holding A B."""
    engine = publishers()
    follow(conductor, engine)
    engine.send(stored([1, 2], A + B))
    settle(conductor, engine)
    return engine


def register(conductor, instance_id="w1", **fields):
    conductor.register(instance_id, **{"model": "m", "block_size": 4, **fields})


def test_workers_has_upstreams_shape(conductor, engine):
    register(conductor, dp_rank=1, endpoints={"GPU": URL, "ssd": OTHER_URL, "cpu": ""}, engine_type="SGLang")
    register(conductor, "pool", endpoint=URL, replay_endpoint="")

    def rank(number, urls, engine_type="vLLM", replay=None):
        fields = {"medium_endpoints": urls, "engine_type": engine_type, "replay_endpoint": replay}
        return {str(number): {**fields, "dp_rank": number}}

    names = {"model_name": "m", "tenant_id": "default"}
    ranks = rank(0, {"npu": engine.url}, replay=engine.replay_url)
    ranks |= rank(1, {"npu": URL, "disk": OTHER_URL}, "SGLang")
    pool = rank(0, {"npu": URL, "cpu": URL, "disk": URL})
    assert conductor.workers() == {
        "workers": [
            {"instance_id": "w1", **names, "block_size": 4, "endpoints": ranks},
            {"instance_id": "pool", **names, "block_size": 4, "endpoints": pool},
        ],
        "indexer": [{**names, "worker_count": 1, "total_blocks": 2}],
    }


@pytest.mark.parametrize(
    ("fields", "role", "streams"),
    [
        ({}, "worker", 0),
        ({"endpoint": ""}, "worker", 0),
        ({"endpoints": {"npu": URL, "cpu": URL, "disk": OTHER_URL}}, "worker", 2),
        ({"endpoints": {"npu": URL}, "endpoint": OTHER_URL}, "worker", 1),
        ({"endpoints": {"npu": "", "cpu": URL, "disk": URL}}, "node_pool", 1),
        ({"endpoint": URL, "store_backend": "MEMCACHE"}, "central_pool", 1),
        ({"endpoint": URL, "store_backend": "YuanRong"}, "worker", 1),
    ],
)
def test_the_urls_decide_the_role_and_the_streams(conductor, fields, role, streams):
    register(conductor, **fields)
    assert (conductor.members()[0]["role"], len(conductor.streams())) == (role, streams)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"block_size": 0}, "block_size"),
        ({"block_size": True}, "block_size"),
        ({"dp_rank": -1}, "dp_rank"),
        ({"model": ""}, "model"),
        ({"model": "\ud800"}, "model"),
        ({"model": "é" * 513}, "max_name_bytes"),
        ({"endpoints": [URL]}, "endpoints"),
        ({"endpoints": {"npu": "tcp://127.0.0.1:65536"}}, "outside 1-65535"),
        ({"endpoints": {"npu": URL, "gpu": OTHER_URL}}, "two URLs"),
        ({"endpoint": "tcp://127.0.0.1:0"}, "outside 1-65535"),
        ({"endpoint": "tcp://::1:5557"}, "IPV6"),
        ({"endpoint": "tcp://*:5557"}, "publisher's host"),
        ({"endpoint": "inproc://monitor-0"}, "must be tcp"),
        ({"endpoint": "ipc://"}, "path"),
        ({"replay_endpoint": "udp://127.0.0.1:1"}, "replay_endpoint"),
        ({"offload": "mine"}, "offload"),
    ],
)
def test_a_bad_registration_names_its_field_and_changes_nothing(conductor, fields, message):
    with pytest.raises(InvalidInputError, match=message):
        register(conductor, **fields)
    assert conductor.workers() == {"workers": [], "indexer": []}


def test_the_same_registration_again_changes_nothing(conductor, engine):
    urls = {"endpoints": {"gpu": engine.url}, "replay_endpoint": engine.replay_url}
    register(conductor, store_backend="mooncake", **urls)
    stream = stream_of(conductor)
    assert (matched(conductor, A + B), stream["state"], stream["replays"]) == (8, "live", 1)


def test_a_new_url_is_a_dropped_connection(conductor, engine, publishers):
    moved = publishers("127.0.0.2")
    moved.close()
    moved.buffer, moved.next_seq = engine.buffer, engine.next_seq
    register(conductor, endpoints={"npu": moved.url}, replay_endpoint=moved.replay_url)
    assert (matched(conductor, A + B), stream_of(conductor)["state"]) == (0, "disconnected")
    moved.open()
    settle(conductor, moved)
    assert (matched(conductor, A + B), stream_of(conductor)["restarts"]) == (8, 0)


@pytest.mark.parametrize("change", [{"store_backend": "YuanRong"}, {"model": "n"}, {"block_size": 8}])
def test_a_new_backend_model_or_size_drops_the_blocks_of_every_rank(conductor, publishers, change):
    engines = [publishers(replay=False) for _ in range(2)]
    for rank, engine in enumerate(engines):
        follow(conductor, engine, dp_rank=rank)
        engine.send(stored([1, 2], A + B))
    settle(conductor, *engines)
    for rank, engine in enumerate(engines):
        register(conductor, dp_rank=rank, endpoints={"npu": engine.url}, **change)
    model = change.get("model", "m")
    assert not conductor.query(model, A + B)
    engines[1].send(stored([9], X))
    wait_until(lambda: conductor.streams()[1]["last_seq"] == 1)
    assert matched(conductor, X, dp_rank=1, model=model) == 4


def test_a_worker_reaches_the_pool_of_its_present_host_even_if_it_comes_late(conductor, publishers):
    first, pool = publishers("127.0.0.2"), publishers(replay=False, first_seq=1)
    follow(conductor, first)
    register(conductor, "pool", endpoint=pool.url)
    pool.wait_for_subscriber()
    first.send(stored([1], A, medium="cpu"))
    pool.send(pool_event("stored", [1], backend_id="127.0.0.2"))
    settle(conductor, first, pool)
    for host, expected in (("127.0.0.2", 4), ("127.0.0.3", 0)):
        late = publishers(host)
        follow(conductor, late, "late")
        settle(conductor, late)
        assert matched(conductor, A, "late") == expected
    follow(conductor, publishers("127.0.0.2"), "other", model="n")
    assert not conductor.query("n", A)


def test_a_lone_endpoint_becomes_a_worker_with_its_first_engine_event(conductor, publishers):
    engine = publishers(replay=False)
    register(conductor, endpoint=engine.url)
    engine.wait_for_subscriber()
    engine.send(stored([1], A))
    settle(conductor, engine)
    register(conductor, endpoint=engine.url)
    assert (matched(conductor, A), stream_of(conductor)["role"]) == (4, "worker")


def test_one_url_for_two_tiers_carries_engine_and_pool_events(conductor, publishers):
    both = publishers(replay=False)
    register(conductor, endpoints={"npu": both.url, "cpu": both.url}, store_backend="YuanRong")
    both.wait_for_subscriber()
    both.send(stored([1], A), stored([2], B, parent=1, medium="cpu"))
    both.send(pool_event("stored", [2]))
    settle(conductor, both)
    match = conductor.query("m", A + B)["w1", 0]
    assert (match.npu_blocks, match.cpu_blocks) == (1, 1)


def test_ranks_with_one_topic_stay_apart(conductor, publishers):
    engines = {rank: publishers(topic=b"kv") for rank in (0, 3)}
    for rank, engine in engines.items():
        follow(conductor, engine, dp_rank=rank)
        engine.send(stored([1, 2], A + B))
    engines[0].send(cleared())
    settle(conductor, *engines.values())
    assert list(conductor.query("m", A + B)) == [("w1", 3)]


def test_registering_after_unregistering_replays_from_the_start(conductor, engine):
    conductor.unregister("w1")
    follow(conductor, engine)
    engine.send(stored([3], C, parent=2))
    settle(conductor, engine)
    assert matched(conductor, A + B + C) == 12


def test_nothing_that_was_queued_survives_unregistering(conductor, publishers):
    register(conductor, "bystander")
    engine = publishers(replay=False)
    follow(conductor, engine)
    for number in range(10_000):
        engine.send(stored([1], A))
        if number == 5000:
            conductor.unregister("w1")
            assert not conductor.query("m", A)
    engine.restart()
    follow(conductor, engine)
    engine.send(stored([9], X))
    wait_for_stream(conductor, last_seq=0, complete=True)
    assert (matched(conductor, A), matched(conductor, X)) == (0, 4)


def test_a_model_answers_for_as_long_as_it_has_a_registration(conductor):
    register(conductor, "w1")
    register(conductor, "w2")
    conductor.unregister("w1")
    conductor.unregister("w2", dp_rank=7)
    assert not conductor.query("m", A)
    conductor.unregister("w2")
    with pytest.raises(UnknownModelError):
        conductor.query("m", A)
    with pytest.raises(UnknownInstanceError, match="instance w2 not found"):
        conductor.unregister("w2")


@pytest.mark.parametrize(
    ("setting", "option", "expected"), [(True, None, 4), (False, None, 0), (False, True, 4)]
)
def test_a_registration_overrides_the_server_wide_option(publishers, setting, option, expected):
    engine = publishers()
    with Conductor(count_copies=setting) as conductor:
        follow(conductor, engine, count_copies=option)
        engine.send(stored([1], A), stored([1], A), removed([1]))
        settle(conductor, engine)
        assert matched(conductor, A) == expected


def test_events_make_an_implicit_worker_that_unregistering_frees(conductor):
    with pytest.raises(UnknownInstanceError):
        conductor.apply_events("w1", [stored([1], A)])
    assert conductor.apply_events("w1", [stored([1, 2], A + B)], model="m") == 1
    assert conductor.query_by_hash("m", block_hashes(A + B, 4))["w1", 0].matched_tokens == 2
    assert conductor.workers()["workers"] == []
    conductor.unregister("w1")
    assert conductor.workers()["indexer"] == []


def test_an_implicit_worker_keeps_its_blocks_when_it_is_registered(conductor):
    conductor.apply_events("w1", [stored([1], A)], model="m")
    register(conductor, store_backend="YuanRong")
    assert (matched(conductor, A), len(conductor.members())) == (4, 1)


def test_the_last_rank_takes_along_what_only_events_named(conductor):
    register(conductor)
    conductor.apply_events("w1", [stored([1], A, dp_rank=3)])
    conductor.apply_events("w1", [stored([1], A)], model="n")
    assert (list(conductor.query("m", A)), list(conductor.query("n", A))) == ([("w1", 3)], [("w1", 0)])
    conductor.unregister("w1")
    assert conductor.members() == []


def test_max_streams_bounds_streams_and_workers_without_any():
    with Conductor(max_streams=3) as conductor:
        register(conductor, endpoints={"npu": URL, "cpu": OTHER_URL})
        with pytest.raises(LimitExceededError, match="max_streams"):
            conductor.apply_events("w2", [stored([1], A), stored([1], A, dp_rank=1)], model="m")
        register(conductor, "w3")
        register(conductor, "w3", endpoint=URL)
        with pytest.raises(LimitExceededError, match="max_streams"):
            register(conductor, "w4")
        assert [member["instance_id"] for member in conductor.members()] == ["w1", "w3"]
        conductor.unregister("w1")
        register(conductor, "w4")
