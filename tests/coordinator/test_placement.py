"""Where the default policy puts conversations."""

import random
from collections import Counter

import pytest

from kvconductor import Router
from kvconductor.simulation import AgentTraffic, Concurrency, EngineModel, Request, replay

W1, W2, W3, W4 = WORKERS = [(f"w{number}", 0) for number in (1, 2, 3, 4)]


def serve(fleet, router, prompt, **options):
    with router.route(prompt, **options) as lease:
        fleet.store(lease.worker, prompt)
    fleet.now += 10
    return lease.worker


def equal_chats(chats, header_ids):
    """Each takes four turns, in a new order every round."""
    chance = random.Random(0)
    order = [(turn, chat) for turn in range(4) for chat in chance.sample(range(chats), chats)]
    for moment, (turn, chat) in enumerate(order):
        ids = [*range(1, header_ids + 1), *range(1000 * (chat + 1), 1000 * (chat + 1) + 29 + 4 * turn)]
        lengths = {"input_length": 32 * len(ids) + 1, "output_length": 50}
        yield Request(timestamp=moment, hash_ids=ids, tokens_per_id=32, conversation=chat, **lengths)


@pytest.mark.parametrize("routers", [1, 3])
@pytest.mark.parametrize(("at_once", "decode_ms"), [(1, 0), (4, 20), (24, 20)])
@pytest.mark.parametrize(("workers", "chats", "header_ids"), [(2, 36, 20), (4, 48, 200), (8, 128, 60)])
def test_chats_that_fit_only_when_spread_are_spread(workers, chats, header_ids, at_once, decode_ms, routers):
    trace = list(equal_chats(chats, header_ids))
    room = int(1.25 * 32 * (header_ids + 41 * chats / workers))
    model = EngineModel(workers=workers, cache_tokens=room, decode_ms=decode_ms)
    ours, sticky = (
        replay(trace, policy, Concurrency(at_once), model, routers=routers)
        for policy in ("balanced", "sticky")
    )
    assert ours.computed_tokens <= 1.1 * sticky.computed_tokens


@pytest.mark.parametrize("at_once", [1, 4, 16])
@pytest.mark.parametrize("first_tokens", [100, 2000])
def test_on_agent_traffic_no_other_policy_does_much_better(first_tokens, at_once):
    trace = AgentTraffic(chats=120, at_once=40, turns=6, first_tokens=first_tokens).trace()
    model = EngineModel(workers=4, cache_tokens=6000 + 20 * (first_tokens + 2000))
    ours, sticky, product = (
        replay(trace, policy, Concurrency(at_once), model) for policy in ("balanced", "sticky", "product")
    )
    assert ours.computed_tokens <= 1.1 * sticky.computed_tokens
    assert ours.mean_ttft <= 1.03 * min(sticky.mean_ttft, product.mean_ttft)


def test_a_long_header_attracts_nobody_and_a_short_history_does(fleet):
    router, header = fleet.router(), fleet.fresh(2000)
    chats = [header + fleet.fresh(40) for _ in range(24)]
    homes = [serve(fleet, router, chat) for chat in chats]
    assert all(5 <= count <= 7 for count in Counter(homes).values())
    assert [serve(fleet, router, chat + fleet.fresh(40)) for chat in reversed(chats)] == homes[::-1]


def test_a_header_that_is_new_to_a_running_fleet_spreads_too(fleet):
    router, header = fleet.router(), fleet.fresh(2000)
    for _ in range(1000):
        router.route(fleet.fresh(40)).release()
    assert {serve(fleet, router, header + fleet.fresh(40)) for _ in range(160)} == set(WORKERS)


def test_documents_that_one_worker_can_serve_are_not_copied(fleet):
    router, documents = fleet.router(), [fleet.fresh(400) for _ in range(12)]
    rounds = [[serve(fleet, router, text + fleet.fresh(20)) for text in documents] for _ in range(8)]
    assert rounds == [rounds[0]] * 8


def test_a_conversation_whose_last_words_are_rewritten_stays(fleet):
    router, history, homes = fleet.router(), [], set()
    for _ in range(12):
        history += fleet.fresh(40)
        homes.add(serve(fleet, router, history + fleet.fresh(4)))
    assert len(homes) == 1


def test_a_new_conversation_goes_where_it_displaces_least(fleet):
    router = fleet.router([W1, W2])
    for _ in range(4):
        serve(fleet, router, fleet.fresh(100), worker=W1)
    assert {serve(fleet, router, fleet.fresh(100)) for _ in range(3)} == {W2}


def test_workers_without_events_share_a_header_too(conductor):
    router, header = Router(conductor, "m", WORKERS), list(range(2000))
    chats = [header + [5000 + number] * 40 for number in range(24)]

    def home(prompt):
        with router.route(prompt) as lease:
            return lease.worker

    homes = [home(chat) for chat in chats]
    assert all(5 <= count <= 7 for count in Counter(homes).values())
    assert [home(chat + [1] * 40) for chat in reversed(chats)] == homes[::-1]


def test_a_prefill_that_is_nearly_done_counts_for_less_than_one_just_begun(fleet):
    router = fleet.router([W1, W2])
    lease = router.route(fleet.fresh(1000), worker=W2)
    fleet.now = 1
    lease.observe({})
    lease.release()
    router.route(fleet.fresh(5000), worker=W1)
    fleet.now = 5.5
    router.route(fleet.fresh(3000), worker=W2)
    assert router.route(fleet.fresh(100)).worker == W1
