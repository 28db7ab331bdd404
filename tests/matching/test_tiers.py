"""The walk across the device and a worker's own CPU and disk tiers."""

from itertools import permutations

import pytest

from tests.matching.fleet import CLEARED, MOMENT, Fleet, placeholder, removed, stored


def hold(worker, device, cpu, disk):
    for medium, blocks in (("GPU", device), ("CPU", cpu), ("DISK", disk)):
        for block in blocks:
            worker.send(
                stored(block, parent=None if block == "A" else chr(ord(block.lower()) - 1), medium=medium)
            )


@pytest.mark.parametrize(
    ("device", "cpu", "disk", "counts", "ends", "segments"),
    [
        ("AB", "C", "", (2, 1, 0), (2, 3, 0), (2, 1, 0)),
        ("AB", "AB", "AB", (2, 0, 0), (2, 2, 2), (2, 2, 2)),
        ("A", "", "ABC", (1, 0, 2), (1, 0, 3), (1, 0, 3)),
        ("", "AC", "B", (0, 2, 1), (0, 3, 2), (0, 2, 1)),
        ("ABC", "AB", "ABCDE", (3, 0, 2), (3, 2, 5), (3, 2, 5)),
        ("A", "CE", "BCD", (1, 1, 3), (1, 5, 4), (1, 1, 3)),
        ("AC", "B", "", (1, 1, 0), (1, 2, 0), (1, 1, 0)),
        ("A", "C", "D", (1, 0, 0), (1, 0, 0), (1, 0, 0)),
    ],
)
def test_counts_and_ends(worker, device, cpu, disk, counts, ends, segments):
    overlapping = Fleet(tier_counts="segments").worker()
    for each in (worker, overlapping):
        hold(each, device, cpu, disk)
        assert (each.ends("ABCDE"), each.hit("ABCDE")) == (ends, 4 * sum(counts))
    assert (worker.counts("ABCDE"), overlapping.counts("ABCDE")) == (counts, segments)


def test_a_worker_never_continues_from_another_workers_match(fleet, worker):
    other = fleet.worker()
    other.send(stored("AB"))
    worker.send(stored("C", parent="b", medium="CPU"))
    assert (worker.match("ABC"), worker.match("C"), other.hit("ABC")) == (None, None, 8)


@pytest.mark.parametrize("medium", ["GPU", "CPU", "DISK"])
def test_a_removal_hides_what_follows_until_the_block_is_stored_again(worker, medium):
    worker.send(stored("ABC", medium=medium), removed("a", medium))
    assert worker.match("ABC") is None
    worker.send(stored("A", medium=medium))
    assert worker.hit("ABC") == 12


def test_a_device_eviction_leaves_the_host_copy(worker):
    worker.send(stored("AB"), stored("AB", medium="CPU_PINNED"), removed("ab"))
    assert worker.counts("AB") == (0, 2, 0)
    worker.send(removed("b", "CPU_PINNED"))
    assert worker.counts("AB") == (0, 1, 0)


def test_removing_a_block_that_was_never_stored_is_counted_and_changes_nothing(worker):
    worker.send(stored("AB"), removed("x", "CPU"), removed("a", "CPU"))
    assert worker.counts("AB") == (2, 0, 0)
    assert worker.skipped()


def test_device_copies_are_counted_until_a_clear(worker):
    worker.send(stored("A"), stored("A"), removed("a"))
    assert worker.hit("A") == 4
    worker.send(removed("a"))
    assert worker.hit("A") == 0
    worker.send(stored("A"), stored("A"), CLEARED, stored("A"), removed("a"))
    assert worker.hit("A") == 0


def test_a_full_report_leaves_no_copy_even_of_a_single_block_before_it(worker):
    worker.send(stored("AB"), stored("A"), stored("AB"), stored("A"), removed("b"))
    assert worker.hit("AB") == 4
    worker.send(removed("a"))
    assert worker.hit("AB") == 0


def test_a_true_copy_that_passed_for_a_repeat_is_found_again_by_the_next_store(worker):
    worker.send(stored("AB"), stored("AB"), stored("A"), removed("a"))
    assert worker.hit("AB") == 0
    worker.send(stored("CD", parent="b"))
    assert worker.hit("ABCD") == 16


def test_hundreds_of_copies_need_as_many_removals(worker):
    worker.send(*[stored("A")] * 300, *[removed("a")] * 299)
    assert worker.hit("A") == 4
    worker.send(removed("a"))
    assert worker.hit("A") == 0


@pytest.mark.parametrize(("medium", "count_copies"), [("GPU", False), ("CPU", True), ("DISK", True)])
def test_a_repeat_is_no_copy_on_lower_tiers_or_with_counting_off(fleet, medium, count_copies):
    worker = fleet.worker(count_copies=count_copies)
    worker.send(stored("A", medium=medium), stored("A", medium=medium))
    assert worker.hit("A") == 4
    worker.send(removed("a", medium))
    assert worker.hit("A") == 0


def test_stores_wait_for_their_parents_in_every_order():
    events = [
        stored("A"),
        stored("B", parent="a"),
        stored("C", parent="b", medium="CPU"),
        stored("D", parent="c", medium="DISK"),
        stored("E", parent="d", medium="CPU"),
    ]
    for order in permutations(range(5)):
        worker = Fleet().worker()
        for sent, number in enumerate(order, 1):
            worker.send(events[number])
            assert worker.hit("ABCDE") == 4 * min({*range(6)} - {*order[:sent]})
            assert not any(worker.hit(prompt) for prompt in "BCDE")
        assert worker.counts("ABCDE") == (2, 2, 1)


def test_a_waiting_block_can_be_removed(fleet, worker):
    worker.send(stored("BC", parent="a"))
    assert (worker.status()["orphan_blocks"], fleet.status()["waiting_blocks"]) == (2, 2)
    worker.send(removed("c"), stored("A"))
    assert (worker.hit("ABC"), fleet.status()["waiting_blocks"]) == (8, 0)


def test_two_tiers_of_a_worker_may_use_different_hashes(worker):
    worker.send(stored("AB"), stored("ABC", "xyz", medium="CPU"), removed("x", "CPU"))
    assert worker.counts("ABC") == (2, 1, 0)
    worker.send(removed("b"))
    assert worker.counts("ABC") == (1, 2, 0)


def test_workers_that_hash_differently_each_keep_their_lower_tier(fleet, worker):
    other = fleet.worker()
    worker.send(stored("A"), stored("B", parent="a", medium="CPU"))
    other.send(stored("A", "x"), stored("B", "y", parent="x", medium="CPU"))
    assert worker.counts("AB") == other.counts("AB") == (1, 1, 0)


def test_a_placed_hash_keeps_its_place_when_an_offload_omits_the_salt(worker):
    worker.send(stored("AB", extra_keys=[["s"], None]), stored("AB", medium="CPU"), removed("ab"))
    assert (worker.counts("AB", cache_salt="s"), worker.hit("AB")) == ((0, 2, 0), 0)


def test_a_device_store_overrides_the_place_that_a_lower_tier_gave(worker):
    worker.send(stored("AB", medium="CPU"), stored("AB", extra_keys=[["s"], None]))
    assert (worker.ends("AB", cache_salt="s"), worker.hit("AB")) == ((2, 2, 0), 0)


@pytest.mark.parametrize("evicted", ["", "a"])
def test_blocks_behind_a_corrected_place_do_not_stay_under_the_wrong_prefix(worker, evicted):
    worker.send(stored("AB", medium="CPU"), removed(evicted, "CPU"))
    worker.send(stored("A", extra_keys=[["s"]]), stored("A", "x"))
    assert worker.hit("AB") == 4


def test_a_device_store_adds_the_image_that_an_offload_left_out(worker):
    worker.send(stored("ABC", medium="CPU"), stored("ABC", extra_keys=[None, [["i", 0]], None]))
    assert worker.ends("ABC", media=[{"id": "i", "offset": 4, "length": 4}]) == (3, 3, 0)
    assert worker.hit("ABC") == 4


@pytest.mark.parametrize("evicted_first", [False, True])
def test_a_store_without_tokens_is_placed_by_its_hash(worker, evicted_first):
    events = [placeholder("ab"), removed("ab")]
    worker.send(stored("AB"))
    for event in reversed(events) if evicted_first else events:
        worker.send(event)
    assert worker.counts("AB") == (0, 2, 0)


def test_a_hash_that_the_worker_never_described_gives_no_hit(fleet, worker):
    fleet.worker().send(stored("AB"))
    worker.send(placeholder("ab"))
    assert worker.match("AB") is None


def evict_singles(worker, count):
    worker.send(*(event for n in range(count) for event in (stored([n, 0, 0, 0], [n]), removed([n]))))


def test_the_last_4096_evicted_hashes_stay_known(worker):
    evict_singles(worker, 10_000)
    worker.send(placeholder(range(10_000 - 4096, 10_000)))
    assert all(worker.hit([n, 0, 0, 0]) for n in range(10_000 - 4096, 10_000))


def test_all_evicted_hashes_stay_known_once_the_model_has_shown_a_lower_tier(fleet, worker):
    fleet.worker().send(stored("X", medium="CPU"))
    evict_singles(worker, 20_000)
    fleet.index.maintain()
    worker.send(placeholder([0]))
    assert worker.hit([0, 0, 0, 0]) == 4


def test_remembered_hashes_expire_but_held_blocks_do_not():
    fleet = Fleet(content_ttl_secs=MOMENT)
    worker = fleet.worker()
    worker.send(stored("X", medium="CPU"), stored("AB"), removed("a"))
    evict_singles(worker, 20_000)
    fleet.maintain_until(lambda: fleet.status()["remembered_blocks"] <= 4096)
    worker.send(placeholder([0]), stored("A"))
    assert (worker.hit([0, 0, 0, 0]), worker.hit("X"), worker.hit("AB")) == (0, 4, 8)


def test_the_oldest_remembered_hashes_go_at_the_cap():
    fleet = Fleet(max_waiting_hashes=5000)
    worker = fleet.worker()
    worker.send(stored("X", medium="CPU"))
    evict_singles(worker, 20_000)
    assert fleet.status()["remembered_blocks"] <= 5000
    worker.send(placeholder([0, 19_999]))
    assert (worker.hit([0, 0, 0, 0]), worker.hit([19_999, 0, 0, 0])) == (0, 4)


def test_the_oldest_waiting_blocks_go_at_the_cap():
    fleet = Fleet(max_waiting_hashes=100)
    worker = fleet.worker()
    for n in range(1000):
        worker.send(stored("B", [1000 + n], parent=n))
    assert fleet.status()["waiting_blocks"] <= 100
    worker.send(stored("X", [0]), stored("Y", [999]))
    assert (worker.hit("XB"), worker.hit("YB")) == (4, 8)
