"""Holds the index to simulated engines with real caches, which owe nothing to it or to the naive model.

KVCONDUCTOR_TEST_HISTORIES sets how many runs each case makes, and KVCONDUCTOR_TEST_SEED the first seed.
"""

import os
from collections import Counter
from functools import partial
from random import Random
from typing import NamedTuple

import pytest

from tests.matching.fleet import Fleet
from tests.matching.simulated.connectors import LMCache, Offloading, Pool, PoolConnector
from tests.matching.simulated.device import Device, Group, Request

RUNS = int(os.environ.get("KVCONDUCTOR_TEST_HISTORIES", 1))
FIRST_SEED = int(os.environ.get("KVCONDUCTOR_TEST_SEED", 0))
REQUESTS = 200
FULL, MAMBA = Group("full_attention", 4), Group("mamba", 4)
WINDOW = Group("sliding_window", 4, 9)
FINE = [FULL, Group("sliding_window", 2, 4), Group("sliding_window", 1, 7)]
ASCEND_KEY, VLLM_KEY = "m@head_or_tp_rank:0@group:{}@{}", "m@tp_rank:0@group:{}@{}"


class Case(NamedTuple):
    groups: tuple = (FULL,)
    connector: object = None
    pool_key: object = False  # None for a pool without keys
    lookahead: int = 0
    unit: int | None = None
    gives_back: bool = False
    sparse: bool = True
    reports: bool = False
    salts: bool = True
    exact: float = 1  # the least share of exact answers while nothing goes wrong


def chunks(blocks, described=False):
    return partial(Offloading, blocks=blocks, described=described)


CASES = {
    "plain": Case(),
    "lookahead": Case(lookahead=3),
    "older drafter": Case(gives_back=True),
    "older drafter, mamba": Case([MAMBA, FULL], gives_back=True),
    "older drafter, window": Case([WINDOW, FULL], gives_back=True, sparse=False),
    "older drafter, chunks": Case(connector=chunks(2), gives_back=True),
    "every kind of group": Case([WINDOW, FULL, Group("mamba", 8), Group("full_attention", 8)], lookahead=1),
    "finer windows": Case(FINE),
    "dense finer windows": Case(FINE[::-1], sparse=False, lookahead=1),
    # Only a tail in the first unit of its block is on the wire.
    "tails": Case([Group("mamba", 6), Group("full_attention", 6)], unit=2, exact=0.75),
    "tails, lookahead": Case(
        [Group("full_attention", 6), Group("mamba", 6)], unit=2, lookahead=1, exact=0.75
    ),
    "offload": Case(connector=chunks(1)),
    "placeholder chunks": Case(connector=chunks(3)),
    "described chunks, lookahead": Case(connector=chunks(2, described=True), lookahead=1),
    # An engine that often lacks a state computes blocks again, and may pass for a drafter for a while.
    "chunks, mamba": Case([FULL, MAMBA], chunks(2, described=True), exact=0.85),
    "chunks, window": Case([WINDOW, FULL], chunks(2)),
    # Only the fine blocks that the device has listed can be checked.
    "offload, finer windows": Case(FINE, chunks(1), exact=0.7),
    "lmcache": Case(connector=partial(LMCache, blocks=2), salts=False),
    # Its events do not tell two salts' copies of the same tokens apart.
    "lmcache, salts": Case(connector=partial(LMCache, blocks=2), exact=0.8),
    "pool": Case(pool_key=None, lookahead=1),
    "pool from block 0": Case(pool_key=VLLM_KEY),
    "pool, mamba": Case([FULL, MAMBA], pool_key=ASCEND_KEY),
    "pool from block 0, window": Case([WINDOW, FULL], pool_key=VLLM_KEY),
    "pool, finer windows": Case(FINE, pool_key=ASCEND_KEY),
    # A removal without a key takes every group.
    "pool without keys, mamba": Case([FULL, MAMBA], pool_key=None, exact=0.7),
    # Where there are repeats, true copies and states look like them.
    "full reports": Case(reports=True, exact=0.9),
    "full reports, mamba": Case([FULL, MAMBA], reports=True, exact=0.9),
    "full reports, window": Case([WINDOW, FULL], reports=True, exact=0.9),
    "full reports, finer windows": Case(FINE, reports=True, exact=0.9),
    "full reports, tails": Case(
        [Group("full_attention", 6), Group("mamba", 6)], unit=2, reports=True, exact=0.5
    ),
}


class Engine:
    def __init__(self, case, fleet, random, pool):
        self.case, self.random, self.loses = case, random, 0
        capacity = sum(120 // group.size for group in case.groups) // len(case.groups) ** 0.5
        self.device = Device(case.groups, int(capacity), case.unit, case.gives_back, case.sparse)
        self.connector = case.connector and case.connector(self.device, random)
        if pool:
            self.connector = PoolConnector(self.device, pool)
        self.worker = fleet.worker(
            block_size=random.choice([2, 4, 128]), older_drafter=case.gives_back or None
        )

    def hit(self, request):
        local = self.device.hit(request)
        return local, max(local, self.connector.hit(request, local) if self.connector else 0)

    def serve(self, request, answer, reports):
        """A prefill in two steps, then the answer's tokens. Each step ends with a batch."""
        (local, _), length = self.hit(request), len(request.tokens)
        self.device.touch(request)
        if reports:
            self.device.report(request, local)
        # An older drafter keeps the state that its next hit on this prompt will end at.
        resumed_at = [min(length - 1, request.hashed) - self.case.gives_back * self.device.alignment]
        middle = self.random.choice([length, self.random.randint(local, length)])
        for start, stop in ((local, middle), (middle, length)):
            self.device.compute(request, start, stop, [at for at in resumed_at if at > 0])
            if self.case.unit and stop == length > start:
                self.device.cache_tail(request, local)
            self.publish()
        if self.connector:
            self.connector.store(request, [at for at in resumed_at if at > 0])
        for token in answer:
            computed = max(request.hashed, 0)
            request.tokens.append(token)
            self.device.compute(request, computed, len(request.tokens), [])
        self.device.touch(request)
        self.publish()

    def publish(self):
        events, self.device.events = self.device.events, []
        if events and self.random.random() < self.loses:
            self.worker.mark("gap")
        elif events:
            self.worker.send(*events)

    def clear(self):
        self.device.clear()
        if self.connector and self.random.random() < 0.5:
            self.connector.reset()
        self.publish()


def prompts(random, salts):
    """Yields (tokens, salt): repeats, next turns and branches of earlier prompts."""
    past = [(random.choices(range(3), k=random.randint(8, 30)), None) for _ in range(3)]
    while True:
        tokens, salt = random.choice(past[-12:] + past[:3])
        tokens = tokens[: random.choice([None, None, random.randint(1, len(tokens))])]
        tokens = [*tokens, *random.choices(range(3), k=random.choice([0, 1, 3, 9, 17]))][:60]
        if salts and random.random() < 0.1:
            salt = random.choice([None, "s", "t"])
        past.append((tokens, salt))
        yield tokens, salt


def run(case, seed, faults):
    """Counts the answers that are exact and too low, and the hits that go beyond the device."""
    random, fleet, counts = Random(seed), Fleet(), Counter()
    pool = None if case.pool_key is False else Pool(80 * len(case.groups), random, case.pool_key)
    pool_stream = pool and fleet.central_pool()
    engines = [Engine(case, fleet, random, pool) for _ in range(2)]
    for engine in engines:
        # These show its groups and, since a repeat of one block passes for a copy, its full reports.
        for length in (27, 40):
            engine.serve(Request([7] * length, None, case.lookahead), [], case.reports)
        engine.loses = 0.02 * faults
    for number, (tokens, salt) in zip(range(REQUESTS), prompts(random, case.salts), strict=False):
        if pool:
            pool_stream.send(*pool.events)
            pool.events.clear()
        request = Request(tokens, salt, case.lookahead)
        for engine in engines:
            (local, truth), answer = (
                engine.hit(request),
                engine.worker.hit(tokens, predict=True, cache_salt=salt),
            )
            without_last = engine.worker.hit(tokens[:-1], cache_salt=salt)
            assert max(answer, without_last) <= truth, (
                f"seed {seed}, request {number}: {answer} {without_last}"
            )
            counts.update(answers=1, exact=answer == truth, hits=answer > 0, below=answer > local)
        engine = random.choice(engines)
        engine.serve(
            request, random.choices(range(3), k=random.randint(0, 6)), case.reports and random.random() < 0.3
        )
        if faults and random.random() < 0.03:
            engine.clear()
        if random.random() < 0.05:
            fleet.index.maintain()
            fleet.index.load(fleet.index.save(b""))
    assert not any("internal_error" in engine.worker.skipped() for engine in engines)
    return counts


@pytest.mark.parametrize("faults", [False, True], ids=["whole", "lost batches and clears"])
@pytest.mark.parametrize("name", CASES)
def test_no_answer_is_above_the_true_hit(name, faults):
    case = CASES[name]
    counts = sum((run(case, seed, faults) for seed in range(FIRST_SEED, FIRST_SEED + RUNS)), Counter())
    assert counts["hits"] > counts["answers"] / 20
    if not faults:
        assert counts["exact"] >= case.exact * counts["answers"]
        assert bool(counts["below"]) == bool(case.connector or case.pool_key is not False)
