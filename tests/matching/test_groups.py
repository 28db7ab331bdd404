"""Hybrid models: a match is a boundary that every cache group can serve."""

import pytest

from tests.matching.fleet import HOST, placeholder, pooled, removed, stored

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


def test_a_lower_tier_extends_the_match_to_where_it_has_each_state_itself(worker):
    worker.send(stored("ABCD", **FULL), stored("ABCD", "ab", **MAMBA))
    worker.send(placeholder("abcd", group_idx=0), removed("bcd", group_idx=0))
    assert worker.counts("ABCD") == (1, 0, 0)
    worker.send(placeholder("c", "DISK", group_idx=1))
    assert worker.counts("ABCD") == (1, 2, 0)
    worker.send(removed("c", "DISK", group_idx=0))
    assert worker.counts("ABCD") == (1, 2, 0)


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


def fine(window):
    """A window group with blocks of one token."""
    return WINDOW | {"block_size": 1, "kv_cache_spec_sliding_window": window}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("lost", "hit"), [("", 8), ("u", 8), ("v", 4), ("b", 4), ("vr", 0)])
def test_a_finer_window_needs_the_fine_blocks_before_the_boundary(worker, order, lost, hit):
    worker.send(
        *[stored("AB", **FULL), stored("AB", "rauvb", **fine(3))][::order], removed(lost, group_idx=1)
    )
    assert (worker.hit("AB"), worker.status()["block_size"], worker.status()["doubts"]) == (hit, 4, [])


@pytest.mark.parametrize(("lost", "hit"), [("", 12), ("q", 12), ("r", 12), ("v", 4), ("x", 8), ("rx", 0)])
def test_a_finer_window_may_span_several_blocks(worker, lost, hit):
    worker.send(stored("ABC", **FULL), stored("ABC", "pqratuvbxyzc", **fine(7)), removed(lost, group_idx=1))
    assert worker.hit("ABC") == hit


def test_a_fine_block_that_two_prompts_share_counts_by_its_copies(worker):
    worker.send(stored("A", **FULL), stored("A", "qra", **fine(4)))
    worker.send(stored([1, 2, 3, 9], "x", **FULL), stored([1, 2, 3, 9], "qrx", **fine(4)))
    worker.send(removed("q", group_idx=1))
    assert (worker.hit("A"), worker.hit([1, 2, 3, 9])) == (4, 4)
    worker.send(removed("q", group_idx=1))
    assert (worker.hit("A"), worker.hit([1, 2, 3, 9])) == (0, 0)


def test_a_fine_block_that_was_never_listed_is_missing(worker):
    worker.send(stored("AB", **FULL), stored("AB", "qravb", **fine(4)))
    assert worker.hit("AB") == 4


def test_a_group_that_does_not_line_up_stops_the_answers(worker):
    worker.send(stored("ABC", **FULL), stored("ABC", "xyzc", block_size=3, **MAMBA))
    assert (worker.match("ABC"), worker.skipped()) == (None, {"finer_group": 1})
    assert worker.status()["doubts"] == ["group_size"]


@pytest.mark.parametrize(
    "kind", ["full_attention", "mla_attention", "sink_full_attention", "FullAttention", None]
)
def test_names_of_full_attention(worker, kind):
    worker.send(stored("ABC", group_idx=0, kv_cache_spec_kind=kind), removed("b", group_idx=0))
    assert worker.hit("ABC") == 4


def both(blocks, names, size, **fields):
    """The same store in full attention and in Mamba."""
    return [stored(blocks, names, **group | fields, block_size=size) for group in (FULL, MAMBA)]


@pytest.mark.parametrize("short_first", [False, True])
def test_a_tail_counts_when_its_parent_is_placed(fleet, short_first):
    worker = fleet.worker(block_size=4)
    short, long = both("X", "x", 4), both("ABC", "c", 12)
    for events in (short, long) if short_first else (long, short):
        worker.send(*events)
    worker.send(*both("D", "d", 4, parent="c"), *both("Q", "q", 4, parent="p"))
    assert [worker.hit(prompt) for prompt in ("XY", "ABCDE", "ABCPQR", "AB")] == [4, 16, 12, 0]
    assert (worker.hit("ABCD", predict=True), worker.ends("ABCDE"), worker.ends("ABCDE", block_size=4)) == (
        12,
        (1, 0, 0),
        (4, 0, 0),
    )
    status = worker.status()
    assert (status["block_size"], status["tail_size"], status["complete"], status["skipped"]) == (
        12,
        4,
        True,
        {},
    )


def test_a_whole_attention_block_serves_the_mamba_tails_inside_it(worker):
    worker.send(*both("A", "a", 4), removed("a", group_idx=0))
    assert worker.hit("ABC") == 0
    worker.send(stored("ABC", "c", **FULL, block_size=12), stored("ABC", "", **MAMBA, block_size=12))
    assert (worker.hit("ABC"), worker.hit("AB")) == (4, 0)


def keyed(names, group, kind="stored"):
    return [
        pooled("", kind, object_key=f"m@group:{group}@{ord(name) * 0x0101010101010101:064x}")
        for name in names
    ]


@pytest.fixture
def evicted(worker):
    worker.send(stored("ABC", **FULL), stored("ABC", "", **MAMBA), removed("cba", group_idx=0))
    return worker


def test_a_pool_block_counts_for_the_group_in_its_key(evicted, pool):
    pool.send(*keyed("abc", 0))
    assert evicted.hit("ABC") == 0
    pool.send(*keyed("bc", 1), *keyed("c", 1, "removed"))
    assert (evicted.counts("ABC"), evicted.hit("A"), evicted.status()["upper_bound"]) == ((0, 2, 0), 0, False)


@pytest.mark.parametrize("order", [1, -1])
def test_without_a_key_it_counts_for_the_groups_that_an_engine_announced(evicted, pool, order):
    announcements = placeholder("ab", "cpu", group_idx=0), placeholder("b", "cpu", group_idx=1)
    for stream, events in [(pool, [pooled("abc")]), (evicted, announcements)][::order]:
        stream.send(*events)
    assert evicted.counts("ABC") == (0, 2, 0)
    pool.send(pooled("b", "removed"), pooled("b"))
    assert evicted.hit("ABC") == 0


def test_a_new_worker_of_a_hybrid_model_takes_nothing_from_a_pool_until_it_shows_its_groups(
    fleet, evicted, pool
):
    pool.send(*keyed("abc", 0), *keyed("b", 1))
    new = fleet.worker(HOST)
    assert new.hit("ABC") == 0
    new.send(*both("X", "x", 4))
    assert new.hit("ABC") == 8


def test_a_model_whose_hybrid_workers_have_all_left_starts_afresh(fleet, evicted):
    evicted.leave()
    new, pool = fleet.worker(), fleet.central_pool()
    new.send(stored("A", medium="cpu"))
    pool.send(pooled("a"))
    assert new.hit("A") == 4


def test_a_full_report_adds_no_copy_and_no_state(fleet, worker):
    worker.send(stored("ABC", **FULL), stored("ABC", "c", **MAMBA))
    worker.send(*both("ABC", "abc", 4))
    fleet.index.load(fleet.index.save(b""))
    assert (worker.hit("ABC"), worker.hit("AB"), worker.status()["doubts"]) == (12, 0, ["full_reports"])
    worker.send(removed("c", group_idx=1))
    assert worker.hit("ABC") == 0


def test_a_hybrid_that_computes_from_the_root_again_makes_true_copies(worker):
    worker.send(stored("ABC", **FULL), stored("ABC", "c", **MAMBA))
    worker.send(stored("AB", **FULL), stored("AB", "b", **MAMBA), removed("ba", group_idx=0))
    assert (worker.hit("ABC"), worker.status()["doubts"]) == (12, [])


def test_removing_an_offloaded_tail_leaves_a_shorter_one_inside_it(worker):
    worker.send(*both("XYZ", "z", 12), *both("A", "a", 4), *both("B", "b", 4, parent="a"))
    for tail in ("A", "AB"):
        worker.send(stored(tail, medium="CPU", group_idx=0), placeholder(tail[-1].lower(), group_idx=1))
    worker.send(removed("ab", group_idx=0), removed("ab", "CPU", group_idx=0))
    assert (worker.hit("ABC"), worker.counts("ABC", block_size=4)) == (4, (0, 1, 0))
    worker.send(removed("a", "CPU", group_idx=0))
    assert worker.hit("ABC") == 0
