"""What the index reports after lost batches."""

import pytest

from tests.matching.fleet import CLEARED, removed, stored


@pytest.fixture
def late(fleet):
    """A worker whose stream was joined in mid-history."""
    worker = fleet.worker()
    worker.mark("gap")
    return worker


def test_a_child_confirms_its_prefix_on_the_device_as_one_copy_each(worker):
    worker.send(stored("AB"), stored("AB"), stored("X", parent="a"), stored("Y", parent="b", medium="CPU"))
    worker.mark("gap")
    assert worker.match("AB") is None
    worker.send(stored("C", parent="b"))
    assert [worker.hit(prompt) for prompt in ("ABC", "AX", "ABY")] == [12, 4, 8]
    worker.send(removed("b"))
    assert worker.hit("ABC") == 4


def test_a_child_confirms_only_its_own_chain_of_hashes(worker):
    """An engine that restarts unseen hashes with another seed, and never removes its earlier hashes."""
    for names in ("xy", "ab"):
        worker.send(stored("AB", names))
        worker.mark("gap")
    worker.send(stored("C", parent="b"))
    assert worker.hit("ABC") == 12
    worker.send(removed("cba"))
    assert worker.hit("ABC") == 0


def test_a_lower_tier_store_confirms_nothing_above_it(worker):
    worker.send(stored("AB"))
    worker.mark("gap")
    worker.send(stored("C", parent="b", medium="CPU"))
    assert worker.match("ABC") is None


def test_a_stream_is_incomplete_until_a_clear_or_a_restart(late):
    assert not late.status()["complete"]
    late.send(CLEARED)
    assert late.status()["complete"]
    late.mark("gap")
    late.mark("restarted")
    assert late.status()["complete"]


def test_a_late_joiner_borrows_a_parent_from_another_worker(worker, late):
    worker.send(stored("AB"))
    late.send(stored("C", parent="b"))
    assert (late.hit("ABC"), worker.hit("ABC")) == (12, 8)
    worker.leave()
    late.send(removed("b"))
    assert late.hit("ABC") == 4


@pytest.mark.parametrize("copies", [1, 2])
def test_borrowing_a_block_that_was_waiting_adds_no_copy(worker, late, copies):
    late.send(*[stored("B", parent="a")] * copies)
    worker.send(stored("AB"))
    late.send(stored("C", parent="b"), *[removed("b")] * (copies - 1))
    assert late.hit("ABC") == 12
    late.send(removed("b"))
    assert late.hit("ABC") == 4


def test_a_repeat_of_a_block_that_was_waiting_adds_no_copy(late):
    late.send(stored("B", parent="a"))
    late.send(stored("AB"), removed("b"))
    assert late.hit("AB") == 4


def test_a_complete_stream_borrows_nothing(fleet, worker):
    fleet.worker().send(stored("AB"))
    worker.send(stored("C", parent="b"))
    assert worker.match("ABC") is None


def test_a_hash_that_workers_placed_differently_is_not_borrowed(fleet, worker, late):
    worker.send(stored("AB"))
    fleet.worker().send(stored("XY", "ab"))
    late.send(stored("C", parent="b"))
    assert [late.hit(prompt) for prompt in ("ABC", "XYC", "C")] == [0, 0, 0]


def test_a_parentless_offload_waits_on_an_incomplete_stream(late):
    late.send(stored("B", medium="CPU"))
    assert late.match("B") is None
    late.send(stored("AB"), removed("b"))
    assert late.counts("AB") == (1, 1, 0)
