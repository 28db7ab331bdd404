import pytest

from kvconductor import InvalidInputError
from kvconductor.config import AffinityConfig
from kvconductor.coordinator import Load, Policy, policies

HITS = [900, 500, 0]
LOADS = [Load(4, 2000, 300), Load(1, 200, 200), Load(0, 0, 0)]


def affinity(hits=HITS, loads=LOADS, **settings):
    return policies.affinity(AffinityConfig(**settings)).score(1000, hits, loads)


def winner(scores):
    return scores.index(min(scores))


def test_the_formulas():
    assert policies.balanced(1000, HITS, LOADS) == [
        300 + 100 * (2.5 + 4 / 32) + 2000 / 32 * (1 + 4 / 32),
        200 + 500 * (2.5 + 1 / 32) + 200 / 32 * (1 + 1 / 32),
        1000 * 2.5,
    ]
    assert policies.product(1000, HITS, LOADS) == [400 * 5, 700 * 2, 1000]
    assert policies.dynamo(1000, HITS, LOADS) == [2400, 900, 1000]
    assert affinity() == [2100, 700, 1000]
    assert affinity(prefill_load_scale=2, overlap_credit=1.5, load_weight=0.5) == [1000, 600, 2000]


def test_a_credited_hit_is_capped_at_the_prompt():
    assert affinity([3000, 0, 0], overlap_credit=0.5, load_weight=0) == [500, 1000, 1000]


@pytest.mark.parametrize(("topn", "expected"), [(0, 1), (1, 2), (2, 1), (3, 0), (9, 0)])
def test_load_gated_takes_the_best_hit_among_the_lightest(topn, expected):
    assert winner(affinity(mode="load_gated", load_gate_topn=topn)) == expected


def test_load_gated_prefers_the_lighter_of_equal_hits():
    assert winner(affinity([8, 8, 8], mode="load_gated", load_gate_topn=3)) == 2


@pytest.mark.parametrize(("threshold", "expected"), [(0.89, 1), (0.9, 2)])
def test_a_best_hit_within_the_threshold_leaves_it_to_load(threshold, expected):
    assert winner(affinity(hit_rate_threshold=threshold)) == expected


@pytest.mark.parametrize(
    ("credits", "expected"),
    [(policies.BY_NAME["dynamo"].credits, 8 + 6 + 2), (policies.BY_NAME["unified"].credits, 16)],
)
def test_each_block_is_credited_once_at_its_best_tier(fleet, credits, expected):
    worker, prompt, seen = fleet.workers[1], fleet.fresh(40), []
    for medium, length in (("GPU", 8), ("CPU", 16), ("DISK", 24)):
        fleet.store(worker, prompt[:length], medium=medium)

    def record(prompt_tokens, hits, loads):
        seen.append((prompt_tokens, sorted(hits)))
        return [-hit for hit in hits]

    lease = fleet.router(policy=Policy(record, credits)).route(prompt)
    assert seen == [(40, [0, 0, 0, expected])]
    assert (lease.worker, lease.confirmed_tokens) == (worker, 24)


def test_a_plain_function_is_a_policy(fleet):
    router = fleet.router(policy=lambda prompt, hits, loads: [-load.requests for load in loads])
    assert len({router.route(fleet.fresh(8)).worker for _ in range(5)}) == 1


def test_scores_may_be_anything_that_compares(fleet):
    router = fleet.router(policy=lambda prompt, hits, loads: [(load.requests, 0) for load in loads])
    assert sorted(router.route(fleet.fresh(8)).worker for _ in range(8)) == sorted(2 * fleet.workers)


def test_a_policy_may_look_at_its_router(fleet):
    def busiest(prompt, hits, loads):
        return [-load.requests for load in router.loads().values()]

    router = fleet.router(policy=busiest)
    assert len({router.route(fleet.fresh(8)).worker for _ in range(5)}) == 1


def test_a_policy_may_not_replace_the_workers_that_it_scores(fleet):
    router = fleet.router(policy=lambda prompt, hits, loads: router.set_workers(fleet.workers[1:]) or hits)
    with pytest.raises(InvalidInputError, match="policy: called set_workers"):
        router.route(fleet.fresh(8))


@pytest.mark.parametrize("count", [0, 3, 5])
def test_a_policy_must_score_every_worker(fleet, count):
    router = fleet.router(policy=lambda prompt, hits, loads: [0] * count)
    with pytest.raises(InvalidInputError, match=f"policy: gave {count} scores for 4 workers"):
        router.route(fleet.fresh(8))
    assert set(map(repr, router.loads().values())) == {"Load(requests=0, active_tokens=0, queued_tokens=0)"}
