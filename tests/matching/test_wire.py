"""Every layout of an engine's events, and events that make no sense."""

import msgpack
import pytest

from tests.matching.fleet import hashes, removed, stored, tokens

SPELLINGS = {
    "unsigned": lambda number: number,
    "signed": lambda number: number - 2**64,
    "8 bytes": lambda number: number.to_bytes(8, "big"),
    "32 bytes": lambda number: b"\x55" * 24 + number.to_bytes(8, "big"),
    "decimal text": str,
    "0x text": hex,
    "64 hex digits": lambda number: "55" * 24 + f"{number:016x}",
}


def array_store(blocks, parent, *rest):
    return ["BlockStored", hashes(blocks.lower()), parent and hashes(parent)[0], tokens(blocks), 4, *rest]


@pytest.mark.parametrize("first", SPELLINGS)
@pytest.mark.parametrize("later", SPELLINGS)
def test_every_spelling_of_a_hash_is_the_same_hash(worker, first, later):
    a, b = 2**64 - 1, 2**63 + 5
    worker.send(
        stored("AB", map(SPELLINGS[first], (a, b))), stored("C") | {"parent_block_hash": SPELLINGS[later](b)}
    )
    assert (worker.hit("ABC"), worker.hit("C")) == (12, 0)
    worker.send(removed([SPELLINGS[later](b)]))
    assert worker.hit("ABC") == 4


@pytest.mark.parametrize(("text", "number"), [("1" * 64, 0x1111111111111111), ("0" * 62 + "10", 0x10)])
def test_a_digest_of_decimal_digits_is_still_hex(worker, text, number):
    worker.send(stored("AB", [1, text]), removed([number]))
    assert worker.hit("AB") == 4


def test_zero_is_a_hash_like_any_other(worker):
    worker.send(stored("B", parent=0))
    assert worker.hit("B") == 0
    worker.send(stored("A", [0]))
    assert worker.hit("AB") == 8


@pytest.mark.parametrize("length", range(10))
def test_arrays_may_have_any_length(worker, length):
    optional = [None, "GPU", None, None, 0, "full_attention", None, {"new": [1]}, "field", 2.5]
    worker.send(array_store("AB", None, *optional[: length + 1]), array_store("C", "b"))
    assert worker.hit("ABC") == 12
    worker.send(["BlockRemoved", hashes("b"), *["GPU", 0, "LOCAL", [None]][:length]])
    assert worker.hit("ABC") == 4


def test_arrays_are_read_by_position(worker):
    worker.send(array_store("A", None, 1, None, "cpu", None, None, "full_attention"))
    assert worker.counts("A", lora_name="cpu") == (1, 0, 0)


def test_layouts_are_told_apart_per_event(worker):
    kind_last = dict(reversed(stored("B", parent="a", session_id="s", new={"a": [1]}).items()))
    worker.send(array_store("A", None), ["EncoderStored", 1], {"type": "New"}, kind_last)
    assert worker.hit("AB") == 8
    assert worker.status()["complete"]


@pytest.mark.parametrize(
    "batch", [[1.5, "events"], [1.5, "events", None], [1.5, "events", 7], [1.5, 7, "events"]]
)
def test_the_rank_of_a_batch_is_ignored(worker, batch):
    worker.ingest(msgpack.packb([[stored("A")] if item == "events" else item for item in batch]))
    assert worker.hit("A") == 4


@pytest.mark.parametrize(
    ("media", "counts"),
    [
        ([None, "GPU", "gpu", "NPU", "npu", "XPU", "hbm", "device"], (1, 0, 0)),
        (["CPU", "CPU_PINNED", "cpu_pinned", "HOST", "MEMORY"], (0, 1, 0)),
        (["DISK", "STORAGE", "FS", "OBJ", "SSD", "NVME", "DFS", "nof_ssd"], (0, 0, 1)),
    ],
)
def test_medium_names(fleet, media, counts):
    for medium in media:
        worker = fleet.worker()
        worker.send(stored("A", medium=medium))
        assert worker.counts("A") == counts, medium


@pytest.mark.parametrize(
    "event",
    [
        stored("X", medium="TAPE"),
        removed("a", "TAPE"),
        stored("X", "a", parent="a"),
        stored("XY", "xx"),
        stored("X") | {"block_hashes": "x"},
        stored("X") | {"block_hashes": [1.5]},
        stored("XY") | {"block_hashes": [None, 5]},
        stored("X") | {"parent_block_hash": [1]},
        stored("X") | {"parent_block_hash": "no hash"},
        stored("X") | {"token_ids": [93, 94, "95", 96]},
        stored("X") | {"token_ids": 7},
        stored("X", block_size="4"),
        stored("X", block_size=-4),
        stored("X", medium=3),
        stored("X", lora_name=[]),
        stored("X", group_idx="0"),
        removed("a") | {"block_hashes": {"a": 1}},
        ["BlockStored"],
        7,
    ],
)
def test_a_bad_event_is_counted_and_the_rest_of_its_batch_applies(fleet, worker, event):
    other = fleet.worker()
    other.send(stored("AB"))
    reasons = worker.send(stored("A"), event, stored("B", parent="a"))
    assert [worker.hit(prompt) for prompt in ("AB", "AX", "XY")] == [8, 4, 0]
    assert worker.skipped() == {reasons[0]: 1}
    assert other.hit("AB") == 8


def test_a_cycle_over_two_events_is_skipped(worker):
    worker.send(stored("A"), stored("B", parent="a"), stored("C", "a", parent="b"))
    assert (worker.hit("A"), worker.hit("ABC")) == (4, 8)
    assert sum(worker.skipped().values()) == 1


def test_a_cycle_of_waiting_blocks_is_skipped(worker):
    worker.send(stored("A"), stored("X", parent="y"), stored("Y", parent="x"))
    assert [worker.hit(prompt) for prompt in ("A", "XY", "YX")] == [4, 0, 0]
    assert sum(worker.skipped().values()) == 1


@pytest.mark.parametrize("payload", [b"", b"\xc1", b"\x07", msgpack.packb([1.5, [stored("X")], 0])[:-9]])
def test_an_undecodable_batch_is_a_loss(worker, payload):
    worker.send(array_store("A", None))
    assert worker.ingest(payload)
    assert (worker.hit("A"), worker.hit("X"), worker.status()["complete"]) == (0, 0, False)
    worker.send(stored("B", parent="a", unknown=1))
    assert worker.hit("AB") == 8
