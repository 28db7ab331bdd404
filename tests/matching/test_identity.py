"""What makes two blocks the same: tokens, prefix, model, tenant, adapter, salt and media."""

import random
import struct

import pytest
import xxhash

from kvconductor import _core, block_hashes
from tests.matching.fleet import MODEL, Fleet, removed, stored, tokens


@pytest.mark.parametrize(
    ("token_ids", "content_hash"),
    [
        ([1, 2, 3, 4], 14643705804678351452),
        ([5, 6, 7, 8], 16777012769546811212),
        ([5, 6], 6688820035109214136),
        ([-1, 0, 0, 0], 12955531991796727719),
        (list(range(128)), 9509643624113304476),
    ],
)
def test_known_content_hashes(token_ids, content_hash):
    assert list(block_hashes(token_ids, len(token_ids))) == [content_hash]


def test_content_hashes_are_seeded_xxh3_of_whole_blocks_at_every_size():
    token_ids = random.Random(0).choices(range(2**32), k=5000)
    for size in [*range(1, 300), 512, 1024, 2048, 4097, 5001]:
        blocks = [token_ids[start : start + size] for start in range(0, len(token_ids) - size + 1, size)]
        expected = [xxhash.xxh3_64_intdigest(struct.pack(f"<{size}I", *block), 1337) for block in blocks]
        assert list(block_hashes(token_ids, size)) == expected


def test_only_whole_blocks_match(worker):
    worker.send(stored("AB"))
    assert [worker.hit(range(1, length + 1)) for length in (0, 3, 4, 7, 8, 9)] == [0, 0, 4, 4, 8, 8]


def test_a_block_matches_only_under_its_own_prefix(worker):
    worker.send(stored("AB"), stored("C"))
    assert [worker.hit(prompt) for prompt in ("AB", "B", "CB", "ABC")] == [8, 0, 4, 8]


def test_models_and_tenants_are_apart(fleet, worker):
    others = [fleet.worker(model="other"), fleet.worker(tenant="other")]
    worker.send(stored("A"))
    for other in others:
        other.send(stored("AB"))
        assert list(fleet.index.query(other.model, tokens("AB"), other.tenant)) == [(other.name, 0)]
    assert list(fleet.index.query(MODEL, tokens("AB"))) == [(worker.name, 0)]
    with pytest.raises(_core.UnknownModelError):
        fleet.index.query("other", tokens("AB"), "other")


def test_workers_may_give_the_same_tokens_different_hashes(fleet, worker):
    other = fleet.worker()
    worker.send(stored("AB", [11, 12]))
    other.send(stored("AB", [91, 92]))
    assert (worker.hit("AB"), other.hit("AB")) == (8, 8)
    other.send(removed([92]), removed([11]))
    assert (worker.hit("AB"), other.hit("AB")) == (8, 4)


def test_workers_may_give_one_hash_to_different_tokens(fleet, worker):
    other = fleet.worker()
    worker.send(stored("AB"))
    other.send(stored("XY", "ab"), stored("Z", parent="b"))
    worker.send(stored("C", parent="b"))
    assert [worker.hit(prompt) for prompt in ("ABC", "ABZ", "XYZ")] == [12, 8, 0]
    assert [other.hit(prompt) for prompt in ("ABC", "XYC", "XYZ")] == [0, 8, 12]
    other.send(removed("b"))
    assert (worker.hit("ABC"), other.hit("XYZ")) == (12, 4)


def test_an_evicted_hash_may_come_back_for_other_tokens(worker):
    worker.send(stored("A", "h"), removed("h"), stored("X", "h"), stored("Y", parent="h"))
    assert (worker.hit("AY"), worker.hit("XY")) == (0, 8)


@pytest.mark.parametrize("extra_keys", [None, [["x"], ["x"]]])
def test_an_adapter_matches_only_itself(worker, extra_keys):
    worker.send(stored("AB", lora_id=1, lora_name="x", extra_keys=extra_keys))
    assert [worker.hit("AB", lora_name=name) for name in ("x", "y", None)] == [8, 0, 0]
    assert worker.hit("AB", cache_salt="x") == 0


@pytest.mark.parametrize(
    "first_block",
    [
        stored("A", extra_keys=[["s"]]),
        stored("A", cache_salt="s"),
        ["BlockStored", stored("A")["block_hashes"], None, tokens("A"), 4, None, "GPU", {"cache_salt": "s"}],
    ],
    ids=["vllm", "sglang-map", "sglang-array"],
)
def test_later_blocks_inherit_the_salt(worker, first_block):
    worker.send(first_block, stored("B", parent="a"))
    assert [worker.hit("AB", cache_salt=salt) for salt in ("s", "t", None)] == [8, 0, 0]
    assert worker.hit("AB", lora_name="s") == 0


def test_adapter_and_salt_do_not_run_together(worker):
    worker.send(stored("A", lora_name="ab", extra_keys=[["ab", "c"]]))
    assert worker.hit("A", lora_name="ab", cache_salt="c") == 4
    assert worker.hit("A", lora_name="a", cache_salt="bc") == 0
    assert worker.hit("A", lora_name="ab") == 0


def test_adapter_and_salt_do_not_change_content_hashes(fleet, worker):
    worker.send(stored("AB", lora_name="x", extra_keys=[["x", "s"], ["x"]]))
    plain = block_hashes(tokens("AB"), 4)
    assert fleet.index.query_by_hash(MODEL, plain, lora_name="x", cache_salt="s")[worker.name, 0].npu_end == 2
    assert not fleet.index.query_by_hash(MODEL, plain)


def test_legacy_mode_ignores_adapters_and_salts():
    worker = Fleet(identity_mode="legacy").worker()
    worker.send(stored("AB", lora_id=1, lora_name="x", extra_keys=[["x", "s"], ["x"]]))
    assert (worker.hit("AB"), worker.hit("AB", lora_name="y", cache_salt="t")) == (8, 8)


def image(name, offset=4, length=4):
    return {"id": name, "offset": offset, "length": length}


def test_an_image_block_matches_only_the_same_image(worker):
    worker.send(stored("ABC", extra_keys=[None, [["image-1", 0]], None]))
    assert worker.hit("ABC", media=[image("image-1")]) == 12
    assert worker.hit("ABC", media=[image("Image-1")]) == 4
    assert worker.hit("ABC") == 4
    assert worker.hit("ABC", media=[image("image-1", length=5)]) == 8
    assert worker.hit("ABC", media=[image("image-1", offset=3)]) == 0


def test_a_block_with_two_images_needs_both(worker):
    worker.send(stored("AB", extra_keys=[[["i", 2]], [["i", -2], ["j", 2]]]))
    first, second = image("i", 2, 3), image("j", 6, 2)
    assert worker.hit("AB", media=[first, second]) == 8
    assert worker.hit("AB", media=[second, first]) == 8
    assert worker.hit("AB", media=[first]) == 4


def test_a_bare_media_id_on_a_later_block_is_no_plain_block(worker):
    worker.send(stored("AB", extra_keys=[None, ["image-1"]]))
    assert (worker.hit("AB"), worker.hit("AB", media=[image("image-1")])) == (4, 8)


def test_an_adapter_number_without_a_name_matches_no_query(worker):
    worker.send(stored("A", lora_id=1), stored("B", parent="a", lora_id=1))
    assert (worker.hit("AB"), worker.hit("AB", lora_name="1"), worker.hit("B")) == (0, 0, 0)


@pytest.mark.parametrize("key", [b"\x01" * 32, 7, {"kind": "new"}])
def test_an_extra_key_of_another_kind_matches_no_query(worker, key):
    worker.send(stored("ABC", extra_keys=[None, [key], None]))
    assert (worker.hit("ABC"), worker.hit("AC")) == (4, 4)


def test_an_eagle_block_depends_on_the_next_token(fleet, worker):
    plain = fleet.worker()
    worker.send(stored([[1, 2], [2, 3], [3, 4], [4, 5]], "a"))
    plain.send(stored("A"))
    prompts = [[1, 2, 3, 4, 5], [1, 2, 3, 4, 9], [1, 2, 3, 4]]
    assert [worker.hit(prompt) for prompt in prompts] == [4, 0, 0]
    assert [plain.hit(prompt) for prompt in prompts] == [4, 4, 4]
    assert (worker.status()["eagle"], plain.status()["eagle"]) == (True, False)


def test_the_block_size_is_learned_from_the_events(worker):
    assert worker.send(stored("AB", "b", block_size=8)) == ["block_size_adopted"]
    assert worker.status()["block_size"] == 8
    assert [worker.hit("AB", block_size=size) for size in (None, 4, 8)] == [8, 8, 8]
    assert worker.hit("A") == 0
    assert worker.send(stored("CD", "d", parent="b", block_size=8)) == []


def test_lower_tiers_do_not_decide_the_block_size(worker):
    worker.send(stored("A"), stored("AB", "x", block_size=8, medium="CPU"))
    assert (worker.status()["block_size"], worker.hit("A")) == (4, 4)


def test_workers_of_one_model_may_differ_in_block_size(fleet, worker):
    coarse = fleet.worker(block_size=8)
    worker.send(stored("ABC"))
    coarse.send(stored("AB", "b", block_size=8))
    assert (worker.hit("ABC"), coarse.hit("ABC")) == (12, 8)


@pytest.mark.parametrize(
    ("size", "hit", "ends", "counts"),
    [
        (2, 20, (2, 6, 10), (2, 4, 4)),
        (3, 18, (1, 4, 6), (1, 3, 2)),
        (8, 16, (0, 1, 2), (0, 1, 1)),
        (128, 0, (0, 0, 0), (0, 0, 0)),
    ],
)
def test_ends_are_rounded_down_to_the_size_that_a_query_names(worker, size, hit, ends, counts):
    worker.send(stored("A"), stored("BC", parent="a", medium="CPU"), stored("DE", parent="c", medium="DISK"))
    assert worker.hit("ABCDE", block_size=size) == hit
    assert (worker.ends("ABCDE", block_size=size), worker.counts("ABCDE", block_size=size)) == (ends, counts)
