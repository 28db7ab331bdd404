"""Long chains, long histories and many threads. Nothing here is timed."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvconductor import _core
from tests.matching.fleet import CLEARED, MODEL, MOMENT, Fleet, pooled, removed, stored, tokens


def test_tables_follow_what_is_held_and_not_the_history():
    fleet = Fleet(content_ttl_secs=MOMENT)
    worker, shuffle = fleet.worker(block_size=1), random.Random(0).shuffle
    sizes = []
    for turn in range(40):
        blocks = list(range(turn * 5000, (turn + 1) * 5000))
        chains = [blocks[start : start + 100] for start in range(0, 5000, 100)]
        worker.send(*(stored(chain, chain, block_size=1) for chain in chains))
        assert worker.hit(chains[-1]) == 100
        sizes.append(sum(fleet.status()["tables"].values()))
        shuffle(blocks)
        worker.send(*(removed([block]) for block in blocks))
    assert max(sizes[20:]) <= 1.2 * max(sizes[:10])
    fleet.wait_until_empty()


@pytest.mark.parametrize(("step", "order"), [(300_000, 1), (10, 1), (10, -1)])
def test_a_very_long_chain_needs_no_deep_stack(step, order):
    chain = range(300_000)

    def store_query_save_and_drop():
        fleet = Fleet(content_ttl_secs=MOMENT)
        worker = fleet.worker(block_size=1)
        parts = [chain[start : start + step] for start in chain[::step]][::order]
        worker.send(*(stored(p, p, parent=p[0] - 1 if p[0] else None, block_size=1) for p in parts))
        copy = _core.Index()
        copy.load(fleet.index.save(b""))
        hits = worker.hit(chain), copy.query(MODEL, list(chain))[worker.name, 0].matched_tokens
        worker.send(CLEARED)
        fleet.wait_until_empty()
        return hits

    usual = threading.stack_size(256 * 1024)
    try:
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(store_query_save_and_drop).result() == (len(chain), len(chain))
    finally:
        threading.stack_size(usual)


def test_hundreds_of_workers_on_two_tiers_all_match(fleet):
    workers = [fleet.worker() for _ in range(300)]
    for number, worker in enumerate(workers):
        worker.send(stored("ABC"[: number % 3 + 1]), stored("ABC", medium="CPU"))
    matches = fleet.index.query(MODEL, tokens("ABC"))
    assert [(matches[worker.name, 0].npu_end, matches[worker.name, 0].cpu_end) for worker in workers] == [
        (number % 3 + 1, 3) for number in range(300)
    ]


def test_readers_beside_writers_see_only_states_that_the_streams_went_through():
    """All prompts share one root. Each writer keeps a rule true after every event, and readers check it."""
    fleet = Fleet(content_ttl_secs=MOMENT)
    chain = list(range(1, 2001))
    steady, growing, moving, churning = (fleet.worker(f"127.0.0.{n}", block_size=1) for n in (2, 3, 4, 5))
    pool = fleet.central_pool(block_size=1)

    def store(start, stop, **fields):
        return stored(chain[start:stop], chain[start:stop], parent=start or None, block_size=1, **fields)

    steady.send(store(0, 1500))
    moving.send(store(0, 2000))
    progress = [0]

    def grow():
        for length in range(2000):
            growing.send(store(length, length + 1))
            progress[0] = length + 1

    def move_between_tiers():
        for turn in range(300):
            start = turn * 37 % 2000
            moving.send(store(start, 2000, medium="CPU"), removed(chain[start:][::-1]))
            moving.send(store(start, 2000), removed(chain[start:], "CPU"))

    def churn():
        for turn in range(150):
            fork = turn * 13 % 1000 + 1
            branch = range(10_000 + 200 * turn, 10_200 + 200 * turn)
            churning.send(store(0, fork), stored(branch, branch, parent=fork, block_size=1))
            pool.send(pooled(branch, backend="127.0.0.5"))
            passing = fleet.worker(block_size=1)
            passing.send(store(0, 2000))
            passing.leave()
            churning.send(CLEARED)
            pool.send(pooled("", "cleared", backend="127.0.0.5"))
            fleet.index.maintain()
            if turn % 25 == 0:
                fleet.index.save(b"")

    def read(writers):
        grown = queries = 0
        while not queries or not all(writer.done() for writer in writers):
            least = max(grown, progress[0])
            hits = {
                name: match.matched_tokens for (name, _), match in fleet.index.query(MODEL, chain).items()
            }
            grown = hits.get(growing.name, 0)
            assert least <= grown <= progress[0] + 1
            assert (hits[steady.name], hits[moving.name]) == (1500, 2000)
            assert hits.get(churning.name, 0) <= 1000
            queries += 1

    with ThreadPoolExecutor(11) as executor:
        start = threading.Event()
        writers = [
            executor.submit(lambda job=job: start.wait() and job())
            for job in (grow, move_between_tiers, churn)
        ]
        readers = [executor.submit(read, writers) for _ in range(8)]
        start.set()
        for thread in writers + readers:
            thread.result()
    assert growing.hit(chain) == 2000
