"""Speculative decoding: lookahead tokens, and older drafters that give back a block."""

import pytest

from kvconductor import block_hashes
from tests.matching.fleet import MODEL, pooled, removed, stored, tokens


def ahead(*following):
    return {"lookahead_token_ids": [*following]}


def test_two_continuations_of_the_same_tokens_are_two_blocks(worker):
    worker.send(stored("AB", **ahead([5], [9])), stored("B", "x", parent="a", **ahead([99])))
    prompts = [[*tokens("AB"), *more] for more in ([9], [99], [7], [])]
    assert [worker.hit(prompt) for prompt in prompts] == [8, 8, 4, 4]
    worker.send(removed("b"))
    assert [worker.hit(prompt) for prompt in prompts] == [4, 8, 4, 4]
    assert worker.status()["lookahead"] == 1


def test_the_last_token_of_a_prompt_serves_as_lookahead(worker):
    worker.send(stored("A", **ahead([5, 6, 7])))
    assert [worker.hit(range(1, end), predict=True) for end in (7, 8, 9)] == [0, 4, 4]


def test_a_picture_that_starts_in_the_lookahead_belongs_to_the_block(worker):
    worker.send(stored("AB", extra_keys=[[["cat", 4]], [["cat", 0]]], **ahead([5], [9])))
    hits = [worker.hit("ABC", media=[{"id": name, "offset": 4, "length": 3}]) for name in ("cat", "dog")]
    assert hits == [8, 0]


def test_an_offload_without_the_lookahead_is_placed_by_its_hash(worker):
    worker.send(stored("A", **ahead([5])), stored("A", medium="CPU"), removed("a"))
    assert (worker.counts("AB"), worker.hit("AX")) == ((0, 1, 0), 0)


def test_a_lookahead_for_another_number_of_blocks_is_malformed(worker):
    worker.send(stored("AB", **ahead([9])))
    assert (worker.hit("ABC"), worker.skipped()) == (0, {"malformed": 1})


def test_content_hashes_match_no_block_with_lookahead(fleet, worker, pool):
    plain = fleet.worker()
    worker.send(stored("A", "x", **ahead([5])))
    plain.send(stored("A"))
    pool.send(pooled("a"))
    assert list(fleet.index.query_by_hash(MODEL, block_hashes(tokens("AB"), 4))) == [(plain.name, 0)]


def test_posted_events_take_lookahead(conductor):
    conductor.register("w1", model="m", block_size=4)
    conductor.apply_events("w1", [stored("AB", **ahead([5], [9]))])
    assert [conductor.query("m", tokens(p))["w1", 0].matched_tokens for p in ("ABC", "ABX")] == [8, 4]


def test_an_engine_that_computes_a_held_block_again_is_an_older_drafter(fleet, worker):
    worker.send(stored("ABC"))
    assert worker.hit("ABCD", predict=True) == 12
    worker.send(stored("CD", parent="b"))
    fleet.index.load(fleet.index.save(b""))
    assert (worker.hit("ABCDE", predict=True), worker.hit("ABCD", predict=True), worker.hit("AB")) == (
        12,
        8,
        4,
    )
    assert worker.status()["older_drafter"]
    worker.mark("restarted")
    assert not worker.status()["older_drafter"]


def test_one_chance_repeat_is_unlearned_at_the_next_plain_hit(worker):
    worker.send(stored("ABC"))
    worker.send(stored("CD", parent="b"))
    worker.send(stored("XY", parent="a"))
    assert (worker.hit("ABCD"), worker.status()["older_drafter"]) == (16, False)


def test_the_steps_of_a_long_prompt_do_not_unlearn_a_drafter(worker):
    worker.send(stored("ABC"))
    worker.send(stored("CD", parent="b"))
    for step in range(30):
        worker.send(stored([step] * 8, [step, 100 + step], parent=99 + step if step else "d"))
    assert worker.status()["older_drafter"]


@pytest.mark.parametrize(("stated", "hits"), [(True, [8, 12]), (False, [12, 16])])
def test_a_registration_settles_it(fleet, stated, hits):
    worker = fleet.worker(older_drafter=stated)
    worker.send(stored("ABC"))
    first = worker.hit("ABCD")
    worker.send(stored("CD", parent="b"))
    assert [first, worker.hit("ABCD")] == hits
