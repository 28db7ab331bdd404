"""Hybrid models: a match is a boundary that every cache group can serve."""

import pytest

from tests.matching.fleet import placeholder, pooled, removed, stored

FULL = {"group_idx": 0, "kv_cache_spec_kind": "full_attention"}
MAMBA = {"group_idx": 1, "kv_cache_spec_kind": "mamba"}
WINDOW = {"group_idx": 1, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 8}
COARSE = {"group_idx": 2, "kv_cache_spec_kind": "mla_attention", "block_size": 8}


@pytest.mark.parametrize("order", [1, -1])
def test_sparse_hashes_are_placed_by_hash_and_not_by_position(fleet, worker, order):
    worker.send(*[stored("ABCD", **FULL), stored("ABCD", "d", **MAMBA)][::order])
    assert (worker.hit("ABCD"), worker.hit("ABC"), worker.hit("A")) == (16, 0, 0)
    worker.send(removed("d", group_idx=1))
    assert worker.hit("ABCD") == 0
    worker.send(stored("ABCD", "d", **MAMBA))
    assert worker.hit("ABCD") == 16
    assert not worker.status()["upper_bound"]


def test_the_match_ends_at_the_last_mamba_state_within_the_attention_blocks(worker):
    worker.send(stored("ABCD", **FULL), stored("ABCD", "bd", **MAMBA), removed("d", group_idx=0))
    assert worker.hit("ABCD") == 8


@pytest.mark.parametrize(("lost", "hit"), [("a", 16), ("ab", 16), ("d", 12), ("c", 8), ("bd", 4), ("ac", 0)])
def test_a_window_needs_only_its_last_blocks(worker, lost, hit):
    worker.send(stored("ABCD", **FULL), stored("ABCD", **WINDOW), removed(lost, group_idx=1))
    assert worker.hit("ABCD") == hit


@pytest.mark.parametrize(("window", "hit"), [(5, 16), (6, 16), (9, 16), (10, 0)])
def test_a_window_covers_one_token_less_than_its_length(worker, window, hit):
    worker.send(
        stored("ABCD", **FULL), stored("ABCD", "cd", **WINDOW | {"kv_cache_spec_sliding_window": window})
    )
    assert worker.hit("ABCD") == hit


def test_a_group_that_has_stored_nothing_yet_serves_no_boundary(worker):
    worker.send(stored("AB", **FULL), stored("AB", "", **MAMBA))
    assert worker.match("AB") is None


def test_full_attention_need_not_be_group_zero(worker):
    worker.send(stored("ABC", "bc", **WINDOW | {"group_idx": 0}), stored("ABC", **FULL | {"group_idx": 1}))
    assert worker.hit("ABC") == 12
    worker.send(removed("a", group_idx=0))
    assert worker.hit("ABC") == 12
    worker.send(removed("a", group_idx=1))
    assert worker.hit("ABC") == 0


@pytest.mark.parametrize(("restores", "counts"), [(False, (1, 0, 0)), (True, (1, 2, 0))])
def test_an_offload_without_a_group_counts_for_full_attention_alone(fleet, restores, counts):
    worker = fleet.worker(restores_all_groups=restores)
    worker.send(
        stored("ABC", **FULL), stored("ABC", "a", **MAMBA), placeholder("abc"), removed("bc", group_idx=0)
    )
    assert worker.counts("ABC") == counts


def test_a_lower_tier_extends_the_match_to_where_each_state_is_on_some_tier(worker):
    worker.send(stored("ABCD", **FULL), stored("ABCD", "ab", **MAMBA))
    worker.send(placeholder("abcd", group_idx=0), removed("bcd", group_idx=0))
    assert worker.counts("ABCD") == (1, 1, 0)
    worker.send(placeholder("c", "DISK", group_idx=1))
    assert worker.counts("ABCD") == (1, 2, 0)
    worker.send(removed("c", "DISK", group_idx=0))
    assert worker.counts("ABCD") == (1, 2, 0)


def test_a_pool_block_counts_for_every_group_as_an_upper_bound(worker, pool):
    worker.send(stored("ABC", **FULL), stored("ABC", "a", **MAMBA))
    pool.send(pooled("abc"))
    assert worker.counts("ABC") == (1, 2, 0)
    assert worker.status()["upper_bound"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("registered", [4, 8, 128])
def test_the_match_is_a_boundary_of_every_full_attention_group(fleet, registered, order):
    worker = fleet.worker(block_size=registered)
    worker.send(*[stored("ABCDE", **FULL), stored("ABCD", "bd", **COARSE)][::order])
    assert [worker.hit(prompt) for prompt in ("ABCDE", "ABC", "A")] == [16, 8, 0]
    worker.send(removed("d", group_idx=2))
    assert worker.hit("ABCDE") == 8
    worker.send(removed("b", group_idx=2))
    assert worker.hit("ABCDE") == 0


def test_a_group_finer_than_the_index_is_skipped_as_an_upper_bound(worker):
    worker.send(stored("AB", **FULL), stored("AB", "wxyb", block_size=2, **WINDOW), removed("b", group_idx=1))
    assert (worker.hit("AB"), worker.status()["block_size"]) == (8, 4)
    assert worker.status()["upper_bound"]


@pytest.mark.parametrize(
    "kind", ["full_attention", "mla_attention", "sink_full_attention", "FullAttention", None]
)
def test_names_of_full_attention(worker, kind):
    worker.send(stored("ABC", group_idx=0, kv_cache_spec_kind=kind), removed("b", group_idx=0))
    assert worker.hit("ABC") == 4
