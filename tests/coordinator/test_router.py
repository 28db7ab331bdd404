import asyncio
import itertools
import operator
import random
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

from kvconductor import AsyncClient, AsyncRouter, Client, InvalidInputError, Router, UnavailableError
from kvconductor.coordinator import Load, policies
from kvconductor.coordinator.recent import RecentChoices
from tests.support import A, B, C, D, X, follow, free_port, serve, settle, stored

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
    assert Counter(one_at_a_time(fleet.router(), prompts)) == {W1: 90, W2: 30, W3: 30, W4: 30}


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
    router.route(fleet.fresh(10_000))
    assert router.route(prompt).worker == ("not-registered-yet", 0)


def test_a_choice_is_predicted_until_it_expires_and_real_stores_outlast_it(fleet):
    def seen():
        with router.route(A + B + C + D + [0]) as lease:
            return lease.predicted_tokens, lease.confirmed_tokens

    router = fleet.router(memory_secs=5)
    with router.route(A + B + C + D) as first:
        assert first.worker == W1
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
    assert [lease.worker for lease in leases] == [W1, W2] * 8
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


def test_remembered_prefixes_agree_with_a_plain_comparison():
    generator = random.Random(5)
    recent, history = RecentChoices(lifetime_secs=20), []
    for now in range(2000):
        prompt = [generator.choices((1, 256), (9, 1))[0] for _ in range(generator.randint(1, 30))]
        truth = Counter()
        for worker, earlier in history[-19:]:
            truth[worker] = max(
                truth[worker], sum(itertools.takewhile(bool, map(operator.eq, prompt, earlier, strict=False)))
            )
        shared = recent.shared_tokens("", array("I", prompt).tobytes(), now)
        assert all(tokens <= truth[worker] for worker, tokens in shared.items())
        longest = max(truth.values(), default=0)
        assert max(shared.values(), default=0) == (longest if longest > len(prompt) // 8 else 0)
        history.append((generator.choice(WORKERS), prompt))
        recent.add("", array("I", prompt).tobytes(), history[-1][0], now)


def test_the_memory_of_choices_is_bounded():
    recent = RecentChoices(lifetime_secs=60)
    prompts = [bytes([number]) * 2**24 for number in range(5)]
    for prompt in prompts:
        recent.add("", prompt, W1, 0)
    assert [bool(recent.shared_tokens("", prompt, 0)) for prompt in prompts] == [
        False,
        True,
        True,
        True,
        True,
    ]


@pytest.mark.parametrize("container", [list, tuple, numpy.array, lambda tokens: array("i", tokens)])
def test_the_last_token_is_never_a_hit(fleet, container):
    fleet.store(W3, A + B)
    lease = fleet.router().route(container(A + B))
    assert (lease.worker, lease.confirmed_tokens, lease.matches[W3].npu_blocks) == (W3, 4, 1)


@pytest.mark.parametrize("prompt", [[], [1]])
def test_the_shortest_prompts(fleet, prompt):
    assert list(one_at_a_time(fleet.router(), [prompt] * 4)) == WORKERS


def test_a_retry_avoids_the_worker_that_failed(fleet):
    fleet.store(W1, A + B)
    router = fleet.router()
    with router.route(A + B + C) as failed:
        assert router.route(A + B + C, exclude=[failed.worker]).worker == W2
    with pytest.raises(UnavailableError, match="no worker"):
        router.route(A, exclude=WORKERS)


def test_a_removed_worker_is_not_chosen_for_what_it_was_sent(fleet):
    router = fleet.router()
    lease = router.route(A + B)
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
    assert caplog.text.count("routing by load alone") == 2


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
    assert asyncio.run(burst(server.url)) == ((W1, 0), quarters)


@pytest.mark.parametrize(
    "options",
    [{"policy": "fastest"}, {"lease_secs": 0}, {"memory_secs": -1}, {"block_size": 0}, {"workers": ["w1"]}],
)
def test_bad_options_are_named(conductor, options):
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        Router(conductor, "m", **options)


@pytest.mark.parametrize("bad", [{"token_ids": ["one"]}, {"exclude": W1}, {"exclude": [("w1", -1)]}])
def test_bad_arguments_book_nothing(fleet, bad):
    router = fleet.router()
    with pytest.raises(InvalidInputError, match=next(iter(bad))):
        router.route(**{"token_ids": A, **bad})
    assert router.loads() == dict.fromkeys(WORKERS, Load())
