import asyncio
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

from kvconductor import AsyncClient, AsyncRouter, Client, InvalidInputError, Prompt, Router, UnavailableError
from kvconductor.coordinator import Load, policies
from tests.support import A, B, C, D, X, follow, free_port, pool_event, serve, settle, stored

W1, W2, W3, W4 = WORKERS = [(f"w{number}", 0) for number in (1, 2, 3, 4)]


def one_at_a_time(router, prompts):
    for prompt in prompts:
        with router.route(prompt) as lease:
            yield lease.worker


@pytest.mark.parametrize("policy", policies.BY_NAME)
def test_ties_rotate(fleet, policy):
    chosen = one_at_a_time(fleet.router(policy=policy), (fleet.fresh(40) for _ in range(400)))
    assert Counter(chosen) == dict.fromkeys(WORKERS, 100)


def test_ties_rotate_between_requests_that_are_no_ties(fleet):
    fleet.store(W1, hot := fleet.fresh(40))
    prompts = (prompt for _ in range(90) for prompt in (hot, fleet.fresh(40)))
    assert Counter(one_at_a_time(fleet.router(policy="product"), prompts)) == {W1: 90, W2: 30, W3: 30, W4: 30}


@pytest.mark.parametrize("policy", ["balanced", "product"])
def test_a_shared_header_starves_nobody(fleet, policy):
    fleet.store(W1, A)
    chosen = one_at_a_time(fleet.router(policy=policy), (A + fleet.fresh(400) for _ in range(400)))
    assert Counter(chosen) == dict.fromkeys(WORKERS, 100)


def test_abandoned_requests_expire_and_load_never_goes_negative(fleet):
    router = fleet.router(lease_secs=10)
    leases = [router.route(fleet.fresh(8)) for _ in range(400)]
    leases[0].release()
    leases[0].release()
    assert sum(load.requests for load in router.loads().values()) == 399
    fleet.now = 10
    assert router.loads() == dict.fromkeys(WORKERS, Load())
    leases[1].observe({})
    leases[1].release()
    assert router.loads() == dict.fromkeys(WORKERS, Load())
    assert router.stats().expired_leases == 399


def test_a_frame_ends_the_prefill_and_renews_the_lease(fleet):
    fleet.store(W1, A)
    router = fleet.router([W1], lease_secs=10)
    lease, _silent = router.route(A + B + C), router.route(X)
    assert router.loads()[W1] == Load(requests=2, active_tokens=16, queued_tokens=12)
    fleet.now = 9
    lease.observe(b"data: {}\n\n")
    fleet.now = 18
    assert router.loads()[W1] == Load(requests=1, active_tokens=12, queued_tokens=0)


def test_concurrent_choices_see_each_others_bookings(fleet):
    router = fleet.router()
    with ThreadPoolExecutor(16) as threads:
        leases = list(threads.map(router.route, [fleet.fresh(100) for _ in range(100)]))
    assert Counter(lease.worker for lease in leases) == dict.fromkeys(WORKERS, 25)

    booked = router.loads()
    fleet.conductor.register("w1", model="m", block_size=4, endpoints={"npu": fleet.engines[W1].url})
    router.set_workers([W2])
    router.set_workers(WORKERS)
    assert router.loads() == booked


@pytest.mark.parametrize("policy", ["balanced", "product", "dynamo", "unified"])
def test_one_overloaded_holder_does_not_switch_affinity_off(fleet, policy):
    prompt = fleet.fresh(1000)
    router = fleet.router([W1, W2, W3], policy=policy)
    for worker, requests in ((W1, 100), (W2, 3), (W3, 2)):
        for _ in range(requests):
            fleet.book(router, worker, 100, decoding=True)
    fleet.store(W1, prompt[:900])
    fleet.store(W2, prompt[:900])
    assert router.route(prompt).worker == W2


def test_a_fully_cached_prompt_does_not_pile_all_decoding_on_its_holder(fleet):
    fleet.store(W1, prompt := fleet.fresh(4001))
    router = fleet.router()
    for _ in range(200):
        router.route(prompt).observe({})
    assert all(20 < load.requests < 80 for load in router.loads().values())


def test_a_cold_worker_is_chosen_when_the_holder_is_swamped(fleet):
    fleet.store(W1, prompt := fleet.fresh(100))
    router = fleet.router([W1, ("not-registered-yet", 0)])
    router.route(fleet.fresh(10_000), worker=W1)
    assert router.route(prompt).worker == ("not-registered-yet", 0)


def test_a_choice_is_predicted_until_it_expires_and_real_stores_outlast_it(fleet):
    def seen():
        with router.route(A + B + C + D + [0]) as lease:
            return lease.predicted_tokens, lease.confirmed_tokens

    router = fleet.router(memory_secs=5)
    router.route(A + B + C + D, worker=W1).release()
    assert seen() == (16, 0)
    fleet.now = 5
    assert seen() == (0, 0)
    fleet.store(W2, A + B + C + D)
    fleet.now = 100
    assert seen() == (16, 16)


def test_a_burst_with_one_new_prefix_stays_together(fleet):
    router = fleet.router(block_size=4)
    prefixes = [fleet.fresh(1001), fleet.fresh(1001)]
    leases = [router.route(prefix + fleet.fresh(50)) for _ in range(8) for prefix in prefixes]
    assert leases[0].worker != leases[1].worker
    assert [lease.worker for lease in leases] == [leases[0].worker, leases[1].worker] * 8
    assert [lease.predicted_tokens for lease in leases] == [0, 0] + [1000] * 14


def test_a_burst_too_large_for_one_worker_spreads(fleet):
    router, prefix = fleet.router(), fleet.fresh(1000)
    counts = Counter(router.route(prefix + fleet.fresh(50)).worker for _ in range(200))
    assert counts.keys() == set(WORKERS)
    assert max(counts.values()) < 70


@pytest.mark.parametrize(
    "identity",
    [{"lora_name": "ada"}, {"cache_salt": "pepper"}, {"media": [{"id": "cat", "offset": 0, "length": 4}]}],
)
def test_neither_index_nor_memory_crosses_identities(fleet, identity):
    fleet.store(W1, A + B)
    router = fleet.router([W1])
    assert router.route(A + B + C).predicted_tokens == 8
    assert router.route(A + B + C, **identity).predicted_tokens == 0
    assert router.route(A + B + C, **identity).predicted_tokens == 11


@pytest.mark.parametrize("container", [list, tuple, numpy.array, lambda tokens: array("i", tokens)])
def test_the_last_token_is_never_a_hit(fleet, container):
    fleet.store(W3, A + B)
    lease = fleet.router().route(container(A + B))
    assert (lease.worker, lease.confirmed_tokens, lease.matches[W3].npu_blocks) == (W3, 4, 1)


def rendered(tokens, **fields):
    return Prompt(memoryview(array("I", tokens)), **fields)


def test_a_rendered_prompt_brings_its_identity(fleet):
    fleet.store(W3, A + B, lora_name="ada")
    router = fleet.router(memory_secs=0)
    assert router.route(rendered(A + B + C, lora_name="ada")).confirmed_tokens == 8
    assert router.route(rendered(A + B + C)).predicted_tokens == 0


def test_a_partial_prompt_can_hit_whole_and_is_counted_at_the_engines_length(fleet):
    fleet.store(W3, A + B)
    router = fleet.router()
    lease = router.route(rendered(A + B, partial=True), prompt_tokens=500)
    assert (lease.worker, lease.predicted_tokens, router.loads()[W3]) == (W3, 8, Load(1, 500, 492))
    lease.observe({"usage": {"prompt_tokens": 700, "prompt_tokens_details": {"cached_tokens": 600}}})
    assert (lease.cached_tokens, router.stats().prompt_tokens) == (600, 700)


def test_without_a_prompt_load_decides(fleet):
    router = fleet.router()
    fleet.book(router, W1, 1000)
    assert Counter(router.route(None, prompt_tokens=10).worker for _ in range(9)) == {W2: 3, W3: 3, W4: 3}
    assert (router.loads()[W2], router.stats().unanswered_requests) == (Load(3, 30, 30), 0)
    with pytest.raises(UnavailableError, match="'w9'"):
        router.route(None, worker=("w9", 0))


@pytest.mark.parametrize("model", ["m", "unknown"])
def test_workers_without_events_are_remembered_for_long(fleet, model):
    workers = [W1, ("silent", 0), ("silent", 1)]
    router = Router(fleet.conductor, model, workers, block_size=4, clock=lambda: fleet.now)
    router.route(prompt := fleet.fresh(102), worker=("silent", 1)).release()
    fleet.now = 600
    lease = router.route(prompt + A)
    assert (lease.worker, lease.predicted_tokens, lease.confirmed_tokens) == (("silent", 1), 100, 0)
    fleet.conductor.register("silent", dp_rank=1, model=model, block_size=4)
    assert router.route(prompt + A).predicted_tokens == 0


@pytest.mark.parametrize("block_size", [None, 3, 64])
def test_a_wrong_block_size_lowers_no_prediction(fleet, block_size):
    fleet.store(W1, prompt := fleet.fresh(40))
    router = fleet.router(block_size=block_size)
    assert router.route(prompt + A + B).confirmed_tokens == 40
    assert router.route(prompt + A + B + C).predicted_tokens == 48


@pytest.mark.parametrize("on_device", [0, 8])
def test_shared_pool_blocks_count_towards_the_hit_and_the_queue(fleet, publishers, on_device):
    pool, prompt = publishers(replay=False, first_seq=1), fleet.fresh(40)
    fleet.conductor.register("mooncake-pool", model="m", block_size=4, endpoint=pool.url)
    pool.wait_for_subscriber()
    fleet.engines[W4].send(stored(list(range(1, 9)), prompt[:32]))
    settle(fleet.conductor, fleet.engines[W4])
    pool.send(pool_event("stored", range(1, 9), backend_id="pool"))
    settle(fleet.conductor, pool)
    if on_device:
        fleet.store(W1, prompt[:on_device])
    router = fleet.router([W1])
    lease = router.route(prompt)
    assert (lease.confirmed_tokens, lease.predicted_tokens) == (on_device, 32)
    assert router.loads()[W1].queued_tokens == 40 - on_device - 0.75 * (32 - on_device)


@pytest.mark.parametrize("policy", ["balanced", "round_robin"])
def test_a_worker_that_comes_and_goes_gets_its_turns(fleet, policy):
    router, counts = fleet.router(policy=policy), Counter()
    for round_number in range(200):
        router.set_workers(WORKERS if round_number % 2 else WORKERS[:3])
        counts.update(one_at_a_time(router, [fleet.fresh(40), fleet.fresh(40)]))
    assert 50 <= counts[W4] <= 100


def test_a_chosen_policy_starts_with_the_first_listed_worker_and_then_leaves_step(fleet):
    routers = (fleet.router(fleet.workers[::-1], policy="round_robin", seed=None) for _ in range(40))
    orders = {tuple(one_at_a_time(router, (fleet.fresh(8) for _ in range(4)))) for router in routers}
    assert {order[0] for order in orders} == {W4}
    assert len(orders) > 2


def test_routers_do_not_move_in_step_unless_they_share_a_seed(fleet):
    def order(seed):
        return tuple(one_at_a_time(fleet.router(seed=seed), (fleet.fresh(8) for _ in range(4))))

    assert len({order(None) for _ in range(40)}) > 8
    assert len({order(7) for _ in range(5)}) == 1


@pytest.mark.parametrize("prompt", [None, [], [1]])
def test_the_shortest_prompts(fleet, prompt):
    assert sorted(one_at_a_time(fleet.router(), [prompt] * 4)) == WORKERS


def test_a_retry_avoids_the_worker_that_failed(fleet):
    fleet.store(W1, A + B)
    router = fleet.router()
    with router.route(A + B + C) as failed:
        assert router.route(A + B + C, exclude=[failed.worker]).worker != failed.worker == W1
    with pytest.raises(UnavailableError, match="no worker"):
        router.route(A, exclude=WORKERS)


def test_a_removed_worker_is_not_chosen_for_what_it_was_sent(fleet):
    router = fleet.router()
    lease = router.route(A + B, worker=W1)
    router.set_workers([W2])
    assert router.route(A + B).worker == W2
    lease.release()
    assert router.loads().keys() == {W2}


def test_load_decides_while_the_conductor_is_away_or_knows_no_model(conductor, caplog):
    with Client(f"http://127.0.0.1:{free_port()}") as nobody:
        for source in (nobody, conductor):
            router = Router(source, "m", WORKERS)
            leases = [router.route(A + B) for _ in range(40)]
            assert Counter(lease.worker for lease in leases) == dict.fromkeys(WORKERS, 10)
            assert {lease.matches for lease in leases} == {None}
            assert router.stats().unanswered_requests == 40
    assert caplog.text.count("routing by load and past choices alone") == 2


def test_both_routers_work_over_http(publishers):
    async def burst(url):
        async with AsyncClient(url) as client:
            router = AsyncRouter(client, "m", WORKERS)
            with await router.route(A + B + C) as lease:
                hit = lease.worker, lease.confirmed_tokens
            leases = await asyncio.gather(*(router.route([number] * 8) for number in range(100)))
        return hit, Counter(lease.worker for lease in leases)

    quarters = dict.fromkeys(WORKERS, 25)
    with serve() as server, Client(server.url) as client:
        follow(client, engine := publishers(), "w3")
        engine.send(stored([1, 2], A + B))
        settle(client, engine)
        assert Router(client, "m", WORKERS).route(A + B + C).worker == W3
        assert asyncio.run(burst(server.url)) == ((W3, 8), quarters)
    (_, confirmed), spread = asyncio.run(burst(server.url))
    assert (confirmed, spread) == (0, quarters)


@pytest.mark.parametrize(
    "options",
    [{"policy": "fastest"}, {"lease_secs": 0}, {"memory_secs": -1}, {"block_size": 0}, {"workers": ["w1"]}],
)
def test_bad_options_are_named(conductor, options):
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        Router(conductor, "m", **options)


@pytest.mark.parametrize(
    "bad",
    [
        {"token_ids": ["one"]},
        {"exclude": W1},
        {"exclude": [("w1", -1)]},
        {"worker": "w1"},
        {"prompt_tokens": -1, "token_ids": None},
    ],
)
def test_bad_arguments_book_nothing(fleet, bad):
    router = fleet.router()
    with pytest.raises(InvalidInputError, match=next(iter(bad))):
        router.route(**{"token_ids": A, **bad})
    assert router.loads() == dict.fromkeys(WORKERS, Load())
