import json

import pytest
from prometheus_client import CollectorRegistry

from kvconductor import Router
from kvconductor.coordinator import WorkerStats
from tests.support import A, B, C, D


def usage(cached):
    return {"usage": {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": cached}}}


def event(body):
    return f"data: {json.dumps(body)}\n\n"


@pytest.fixture
def lease(conductor):
    return Router(conductor, "m", [("w1", 0)]).route(range(100))


@pytest.mark.parametrize(("counts", "expected"), [((30, 0, 0, 50), 30), ((0, 99), 0)])
def test_the_first_count_stays(lease, counts, expected):
    for count in counts:
        lease.observe(usage(count))
    assert lease.cached_tokens == expected


def test_a_decode_node_never_gives_the_count(lease):
    lease.observe(usage(99), node="decode")
    assert lease.cached_tokens is None
    lease.observe(usage(30))
    assert lease.cached_tokens == 30


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (json.dumps(usage(30), indent=2), 30),
        (event(usage(30)).encode(), 30),
        (event({"usage": None}) + event(usage(30)).replace("\n", "\r\n") + "data: [DONE]\n\n", 30),
        ({"meta_info": {"cached_tokens": 30}}, 30),
        ({"usage": {"input_tokens_details": {"cached_tokens": 30}}}, 30),
        ({"choices": [{}], "usage": {"prompt_tokens": 100, "prompt_tokens_details": None}}, 0),
        (event({"choices": [], "usage": {"prompt_tokens": 100}}), 0),
        (event({"choices": [{"text": "cached_tokens"}], "usage": {"prompt_tokens": 100}}), None),
        (b'data: {"usage": {"prompt_tok', None),
        (b"\xff usage", None),
        ('["usage"]', None),
        ({"cached_tokens": "30"}, None),
    ],
)
def test_the_shapes_of_frames(lease, frame, expected):
    lease.observe(frame)
    assert lease.cached_tokens == expected


def test_predicted_and_actual_hits_are_metrics(fleet):
    fleet.store(fleet.workers[0], A + B + C)
    router, registry = fleet.router(), CollectorRegistry()
    registry.register(router)
    for prompt, actual in ((A + B + C + D, 0), (D + D, 4), (C + C, None)):
        with router.route(prompt) as lease:
            lease.observe({} if actual is None else usage(actual))
    labels = {"model": "m", "tenant": "default"}
    expected = {
        "requests": 3,
        "reported_requests": 2,
        "prompt_tokens": 24,
        "predicted_hit_tokens": 12,
        "actual_hit_tokens": 4,
        "overpredicted_tokens": 12,
        "underpredicted_tokens": 4,
    }
    assert {
        name: registry.get_sample_value(f"kv_conductor_router_{name}_total", labels) for name in expected
    } == expected


def test_each_worker_has_totals_of_its_own(fleet):
    router, (first, second, *_) = fleet.router(), fleet.workers
    lease = router.route(A + B, worker=first)
    router.route(C + D, worker=second).fail()
    fleet.now = 2.5
    lease.observe(usage(4))
    stats = router.worker_stats()
    reported = {
        "reported_requests": 1,
        "prompt_tokens": 8,
        "actual_hit_tokens": 4,
        "underpredicted_tokens": 4,
    }
    assert stats[first] == WorkerStats(requests=1, first_tokens=1, first_token_secs=2.5, **reported)
    assert stats[second] == WorkerStats(requests=1, failures=1)
