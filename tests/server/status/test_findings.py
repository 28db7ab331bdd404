"""Each fault that a fleet can have is named, with the workers that have it, and only while it lasts."""

import pytest

from kvconductor import UnknownModelError
from kvconductor.server.status.history import History
from kvconductor.server.status.report import Reporter
from tests.support import A, B, C, X, follow, pool_event, removed, settle, stored, wait_until


@pytest.fixture
def report(conductor):
    return Reporter(conductor, History(conductor.index)).build


@pytest.fixture
def findings(report):
    return lambda: {finding["code"]: finding["subjects"] for finding in report()["findings"]}


@pytest.fixture
def engine(conductor, publishers):
    engine = publishers(replay=False)
    follow(conductor, engine)
    return engine


def send(conductor, publisher, *events):
    publisher.send(*events)
    settle(conductor, publisher)


def test_an_empty_conductor_is_healthy(report):
    assert (report()["health"], report()["verdict"]) == ("ok", "Nothing is registered yet")


def test_a_working_fleet(conductor, engine, report):
    send(
        conductor,
        engine,
        stored([1, 2], A + B),
        stored([3], C, 2, medium="CPU"),
        removed([99]),
        {"type": "New"},
    )
    for tokens in (A + B + C, A + X + X, X + X + X, X + X + X):
        conductor.query("m", tokens)
    shown = report()
    assert (shown["health"], shown["findings"]) == ("ok", [])
    (worker,) = shown["workers"]
    assert (worker["blocks"], worker["streams"][0]["summary"]) == ({"npu": 2, "cpu": 1, "disk": 0}, "live")
    assert (shown["recent"]["hit_rate"], shown["recent"]["token_hit_rate"]) == (2 / 4, 4 / 12)


def test_a_publisher_that_never_connected_and_one_that_left(conductor, engine, findings, report, tmp_path):
    send(conductor, engine, stored([1, 2], A + B))  # their being hidden is not blamed on replay
    absent = f"ipc://{tmp_path}/absent"
    conductor.register("w2", model="m", block_size=4, dp_rank=3, endpoints={"npu": absent})
    assert findings() == {"never_connected": [f"w2 rank 3 ({absent})"]}
    assert [(each["name"], each["health"]) for each in report()["workers"]] == [
        ("w2 rank 3", "error"),
        ("w1", "ok"),
    ]
    conductor.unregister("w2", 3)
    engine.close()
    wait_until(lambda: findings() == {"disconnected": [f"w1 ({engine.url})"]})
    engine.open()
    wait_until(lambda: findings() == {})


def test_block_size_differs(conductor, engine, findings):
    send(conductor, engine, stored([1], A + B, block_size=8))
    assert findings() == {"block_size_differs": ["w1 (8, registered as 4)"]}


def test_cache_groups_whose_sizes_do_not_line_up(conductor, engine, findings, report):
    full = stored([1, 2, 3], A + B + C, group_idx=0, kv_cache_spec_kind="full_attention")
    state = stored([4, 5, 6, 3], A + B + C, block_size=3, group_idx=1, kv_cache_spec_kind="mamba")
    send(conductor, engine, full, state)
    assert findings() == {"group_size": ["w1"]}
    assert report()["workers"][0]["streams"][0]["summary"] == "live, doubt: group_size"


def test_orphans_until_their_parent_comes(conductor, engine, findings):
    engine.send(stored([1], A), drop=True)
    send(conductor, engine, stored([2, 3], B + C, 1))
    assert findings() == {"orphans": ["w1 (2 hidden)"]}
    send(conductor, engine, stored([1], A))
    assert findings() == {}


def test_salted_stores_but_unsalted_queries(conductor, engine, findings):
    send(conductor, engine, stored([1], A, extra_keys=[["salt"]]))
    assert findings() == {}
    for _ in range(30):
        conductor.query("m", A)
    assert findings() == {"unsalted_queries": ["m"]}
    conductor.query("m", A, cache_salt="salt")
    assert findings() == {}


def test_queries_that_never_match(conductor, engine, findings):
    send(conductor, engine, stored([1], A))
    for _ in range(30):
        conductor.query("m", [0, *A])
    assert findings() == {"no_hits": ["m"]}
    conductor.query("m", A)
    assert findings() == {}


def test_a_pool_that_is_missing_then_never_joins_then_does(conductor, engine, publishers, findings):
    send(conductor, engine, stored([1], A, medium="cpu"))
    assert findings() == {"no_pool": ["m"]}
    pool = publishers(replay=False, first_seq=1)
    conductor.register("pool", model="m", block_size=4, endpoint=pool.url)
    pool.wait_for_subscriber()
    send(conductor, pool, pool_event("stored", [77]))
    assert findings() == {"pool_never_joins": ["pool"]}
    send(conductor, pool, pool_event("stored", [1]))
    assert findings() == {}


def test_unusable_events(conductor, engine, findings):
    send(conductor, engine, stored([1], A, medium="tape"))
    assert findings() == {"events_skipped": ["w1 (1 unknown_medium)"]}


def test_queries_for_an_unknown_model(conductor, findings):
    with pytest.raises(UnknownModelError):
        conductor.query("m", A)
    assert findings() == {"unknown_model": ["this replica (1 in the last minute)"]}
