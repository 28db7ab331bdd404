"""What an engine's own lower tiers give: chunks, owners, prompts held to their end, age and clears."""

import pytest

from tests.matching.fleet import CLEARED, MOMENT, Fleet, placeholder, removed, stored, tokens

CPU = {"medium": "CPU", "group_idx": 0}


@pytest.mark.parametrize(
    "chunks",
    [
        [stored("AB", **CPU), stored("CD", parent="b", **CPU)],
        [placeholder("d", group_idx=0), placeholder("b", group_idx=0)],
        [stored("", "bd", medium="CPU", block_size=8)],
    ],
    ids=["described", "placeholders", "placeholders with a size"],
)
def test_only_whole_chunks_count_and_only_if_they_gain_one(worker, chunks):
    worker.send(stored("ABCD"), *chunks, removed("d"))
    assert (worker.counts("ABCD"), worker.status()["chunk_size"]) == ((3, 0, 0), 8)
    worker.send(removed("cb"))
    assert [worker.counts(prompt) for prompt in ("ABCD", "ABC")] == [(1, 3, 0), (1, 0, 0)]
    worker.send(removed("a"))
    assert [worker.hit(prompt) for prompt in ("ABCD", "ABC", "AX")] == [16, 8, 0]


def test_removing_a_chunk_leaves_the_sibling_that_shares_its_first_block(worker):
    worker.send(stored("AB", **CPU), stored("AX", **CPU), removed("ab", **CPU))
    assert (worker.hit("AB"), worker.hit("AX"), worker.skipped()) == (0, 8, {})


def test_after_lost_batches_the_device_may_end_inside_the_last_chunk(worker):
    worker.send(stored("ABC"))
    worker.mark("gap")
    worker.send(stored("AB", **CPU), stored("CD", parent="b", **CPU))
    assert worker.hit("ABCD") == 12


def test_after_a_late_start_one_placeholder_proves_no_chunk_size(worker):
    worker.mark("gap")
    worker.send(stored("ABC"), placeholder("c"), removed("cba"))
    assert (worker.hit("ABC"), worker.status()["doubts"]) == (0, ["chunk_size"])
    worker.send(placeholder("ab"))
    assert (worker.hit("ABC"), worker.status()["doubts"]) == (12, [])


@pytest.mark.parametrize(
    ("offload", "predicted"),
    [
        (placeholder("ab", group_idx=0), 8),
        (stored("", "ab", medium="CPU"), 7),
        (stored("AB", medium="CPU_PINNED"), 4),
        (stored("B", parent="a", locality="LOCAL", **CPU), 4),
    ],
    ids=["vllm", "vllm 0.19", "sglang", "simple connector"],
)
def test_connectors_differ_in_a_prompt_that_they_hold_to_its_end(worker, offload, predicted):
    worker.send(stored("AB"), offload)
    assert [worker.hit("AB", predict=True, block_size=size) for size in (None, 4)] == [predicted] * 2


@pytest.mark.parametrize(
    ("medium", "extra"), [("CPU", []), ("cpu", [0])], ids=["multi-process", "in-process"]
)
def test_lmcache_chunks_are_cut_into_blocks_and_read_from_block_0(worker, medium, extra):
    first = stored(tokens("AB") + extra, "x", block_size=8, medium=medium)
    second = stored(tokens("CD") + extra, "y", parent="x", block_size=8, medium=medium)
    worker.send(stored("ABCD"), first, second, removed("dcb"))
    assert [worker.counts(prompt) for prompt in ("ABCD", "ABC", "AX")] == [(1, 3, 0), (1, 1, 0), (1, 0, 0)]
    assert worker.status()["upper_bound"] == (medium == "cpu")
    worker.send(stored("B", parent="a"), removed("x", medium))
    assert (worker.counts("ABCD"), worker.index.member_status(worker.member)["blocks"]["cpu"]) == (
        (2, 0, 0),
        2,
    )


@pytest.mark.parametrize(
    ("keys", "query"),
    [({"extra_keys": [["s"], None]}, {"cache_salt": "s"}), ({"lora_name": "x"}, {"lora_name": "x"})],
)
def test_an_lmcache_chunk_takes_the_root_of_its_device_store(worker, keys, query):
    chunk = stored("AB", "x", block_size=8, medium="CPU")
    worker.send(stored("AB", **keys), chunk, removed("ba"))
    assert (worker.hit("AB", **query), worker.hit("AB")) == (8, 0)
    worker.send(removed("x", "CPU"), stored("AB", "pq"), chunk, removed("qp"))
    assert (worker.hit("AB", **query), worker.hit("AB"), worker.skipped()) == (0, 0, {"unknown_root": 1})


def test_after_lost_batches_an_lmcache_chunk_needs_its_blocks_on_the_device(worker):
    worker.send(stored("AB"), removed("ba"))
    worker.mark("gap")
    worker.send(stored("AB", "x", block_size=8, medium="CPU"))
    assert (worker.hit("AB"), worker.skipped()) == (0, {"unknown_root": 1})


@pytest.mark.parametrize("owners", [(None, "kvcr"), ("kvcr", None), ("kvcr", "other")])
def test_each_owner_removes_only_its_own_copy(worker, owners):
    worker.send(*(stored("AB", medium="CPU", ownership=owner) for owner in owners))
    for owner, left in zip(owners, (8, 0), strict=True):
        worker.send(removed("ab", "CPU", ownership=owner))
        assert worker.hit("AB") == left


def test_a_tier_that_announces_no_removals_ages():
    fleet = Fleet(pool_ttl_secs=MOMENT)
    silent, in_use, removing = (fleet.worker() for _ in range(3))
    removing.send(stored("X", medium="STORAGE"), removed("x", "STORAGE"))
    in_use.send(stored("A"))
    for worker in (in_use, removing, silent):
        worker.send(stored("AB", medium="STORAGE"), stored("X", medium="CPU"))
    assert (silent.status()["doubts"], removing.status()["doubts"]) == (["silent_tier"], [])
    fleet.maintain_until(lambda: not silent.hit("AB") and in_use.hit("AB") == 4)
    assert (in_use.ends("AB"), removing.hit("AB"), silent.hit("X")) == ((1, 0, 1), 8, 4)


@pytest.fixture
def cleared(worker):
    worker.send(stored("ABC", medium="CPU"), stored("X", medium="CPU"), stored("Y", medium="DISK"))
    worker.send(CLEARED)
    return worker


def test_after_a_clear_a_tier_counts_again_once_it_removes_an_earlier_block(fleet, cleared):
    cleared.send(stored("Z", medium="CPU"), removed("z", "CPU"))
    fleet.index.load(fleet.index.save(b""))
    assert (cleared.hit("ABC"), "cleared_tiers" in cleared.status()["doubts"]) == (0, True)
    cleared.send(removed("c", "CPU"))
    assert [cleared.hit(prompt) for prompt in ("ABC", "X", "Y")] == [8, 4, 0]


def test_a_removal_proves_nothing_after_lost_batches(cleared):
    cleared.mark("gap")
    cleared.send(removed("c", "CPU"))
    assert cleared.hit("X") == 0


def test_a_tier_that_stores_an_earlier_block_again_was_reset(cleared):
    cleared.send(stored("A", medium="CPU"), removed("c", "CPU"))
    assert (cleared.hit("ABC"), cleared.hit("X")) == (4, 0)


def test_a_removal_in_the_batch_of_the_clear_may_be_older_than_it(cleared):
    cleared.send(CLEARED, removed("c", "CPU"))
    assert cleared.hit("X") == 0


def test_outliving_one_clear_says_nothing_of_the_one_before(cleared):
    cleared.send(stored("PQ", medium="CPU"))
    cleared.send(CLEARED)
    cleared.send(removed("q", "CPU"))
    assert (cleared.hit("PQ"), cleared.hit("X")) == (4, 0)


def test_sglangs_clear_is_known_to_empty_its_host_tier(fleet):
    worker = fleet.worker(sglang=True)
    worker.send(stored("AB", medium="CPU_PINNED"), CLEARED)
    worker.send(removed("b", "CPU_PINNED"))
    assert (worker.hit("AB"), worker.status()["doubts"]) == (0, [])
