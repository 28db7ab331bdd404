"""How long, and how many, pool blocks and announcements are kept."""

import pytest

from tests.matching.fleet import MOMENT, Fleet, pooled, removed, stored


def fleet_with_pool(**settings):
    fleet = Fleet(**settings)
    return fleet, fleet.worker(), fleet.central_pool()


def test_a_pool_block_waits_only_so_long_for_its_engine_event():
    fleet, worker, pool = fleet_with_pool(pending_ttl_secs=MOMENT)
    pool.send(pooled("a"))
    fleet.wait_until_empty()
    worker.send(stored("A", medium="cpu"))
    assert worker.match("A") is None


def test_an_announcement_waits_only_so_long_for_the_pool():
    fleet, worker, pool = fleet_with_pool(offload_ttl_secs=MOMENT)
    worker.send(stored("A", medium="cpu"))
    fleet.wait_until_empty()
    pool.send(pooled("a"))
    assert worker.match("A") is None


def test_an_announcement_outlasts_the_memory_of_evicted_hashes():
    fleet, worker, pool = fleet_with_pool(content_ttl_secs=MOMENT)
    worker.send(stored("A"), stored("A", medium="cpu"), removed("a"), stored("X"), removed("x"))
    fleet.maintain_until(lambda: not fleet.status()["remembered_blocks"])
    pool.send(pooled("a"))
    assert worker.hit("A") == 4


def test_a_block_stays_known_while_any_pool_holds_it():
    fleet, worker, pool = fleet_with_pool(content_ttl_secs=MOMENT, offload_ttl_secs=MOMENT)
    worker.send(stored("A"), stored("X", medium="cpu"))
    pool.send(pooled("a", backend="127.0.0.30"))
    worker.send(removed("a"))
    fleet.maintain_until(lambda: not fleet.status()["remembered_blocks"] + fleet.status()["announced_blocks"])
    fleet.node_pool().send(pooled("a", medium="disk"))
    assert worker.counts("A") == (0, 0, 1)


@pytest.mark.parametrize("sign", ["store", "descendant", "device"])
def test_a_pool_block_expires_without_a_sign_of_life(sign):
    fleet, worker, pool = fleet_with_pool(pool_ttl_secs=1.0)
    worker.send(stored("AB", medium="cpu"), stored("X", medium="cpu"))
    if sign == "device":
        fleet.worker().send(stored("A"))
    pool.send(pooled("a"), pooled("x"))

    def the_silent_block_is_gone():
        pool.send(pooled({"store": "a", "descendant": "b", "device": "z"}[sign]))
        return not worker.hit("X")

    assert worker.hit("X") == 4
    fleet.maintain_until(the_silent_block_is_gone)
    assert worker.hit("A") == 4


def test_the_oldest_pool_blocks_go_at_the_cap():
    fleet, worker, pool = fleet_with_pool(max_pool_blocks=100)
    for n in range(1000):
        worker.send(stored([n, 0, 0, 0], [n], medium="cpu"))
        pool.send(pooled([n]))
    fleet.maintain_until(lambda: fleet.status()["blocks"]["cpu"] <= 100)
    assert (worker.hit([0, 0, 0, 0]), worker.hit([999, 0, 0, 0])) == (0, 4)


@pytest.mark.parametrize("waiting", ["pending_pool_blocks", "announced_blocks"])
def test_the_oldest_halves_of_a_join_go_at_the_cap(waiting):
    fleet, worker, pool = fleet_with_pool(max_waiting_hashes=100)
    first, second = [
        lambda n: pool.send(pooled([n])),
        lambda n: worker.send(stored([n, 0, 0, 0], [n], medium="cpu")),
    ][:: 1 if waiting == "pending_pool_blocks" else -1]
    for n in range(1000):
        first(n)
    assert 0 < fleet.status()[waiting] <= 100
    second(999)
    second(0)
    assert (worker.hit([0, 0, 0, 0]), worker.hit([999, 0, 0, 0])) == (0, 4)
