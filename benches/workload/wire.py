"""Steps as the payloads that vLLM and a Memcache pool publish."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from ipaddress import IPv4Address

import msgpack

from .fleet import Clear, Step, Store

POOL = -1  # the pool's stream; a worker's has the worker's number
Message = tuple[int, bytes]  # stream, payload

_packer = msgpack.Packer()
_pack = _packer.pack
_HOLE = "<filled in later>"
_TIME = 1_800_000_000
_POOL_BATCH = 64
_GROUPS: list[dict[str, object]] = [
    {"kv_cache_spec_kind": "full_attention"},
    {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 1024},
]


def host_of(stream: int) -> str:
    """Each worker has a loopback address of its own, since hosts decide who reaches a pool's block."""
    return str(IPv4Address("127.0.0.2") + stream)


@dataclass(frozen=True)
class Wire:
    block_size: int
    hybrid: bool
    pool: bool  # CPU blocks are announced by the engine and confirmed by a pool, not the engine's own

    def messages(self, steps: Sequence[Step]) -> Iterator[Message]:
        """One batch of one worker, and what the pool says about it."""
        events = [event for step in steps for event in self._events(step)]
        head = b"\x93" + _pack(float(_TIME)) + _packer.pack_array_header(len(events))
        yield steps[0].worker, b"".join([head, *events, _pack(0)])
        for step in steps:
            if self.pool and isinstance(step, Store) and step.tier == "cpu":
                yield from _confirmations(step)

    def _events(self, step: Step) -> list[bytes]:
        if isinstance(step, Clear):
            return [_pack({"type": "AllBlocksCleared"})]
        if step.tier == "cpu" and (chunk := step.placeholders):
            return _one_each(_placeholder(), step.hashes[step.first + chunk - 1 : step.last : chunk])
        if step.tier == "cpu":
            return [self._stored(step, "cpu" if self.pool else "CPU", 0)]
        groups = range(2 if self.hybrid else 1)
        removals = [event for group in groups for event in _one_each(_removal(group), step.evicted)]
        return removals + [self._stored(step, "GPU", group) for group in groups]

    def _stored(self, step: Store, medium: str, group: int) -> bytes:
        event = {
            "type": "BlockStored",
            "block_hashes": step.hashes[step.first : step.last],
            "parent_block_hash": step.hashes[step.first - 1] if step.first else None,
            "token_ids": _HOLE,
            "block_size": self.block_size,
            "lora_id": None,
            "medium": medium,
            "lora_name": None,
            "extra_keys": [None] * (step.last - step.first),
            "group_idx": group,
            **_GROUPS[group],
        }
        start, stop = step.first * self.block_size, step.last * self.block_size
        tokens = _packer.pack_array_header(stop - start) + step.prompt.packed(start, stop)
        if not step.lookahead:
            return tokens.join(_around_hole(event))
        before, between, after = _around_hole(event | {"lookahead_token_ids": _HOLE})
        ends = range(start + self.block_size, stop + 1, self.block_size)
        following = [_packer.pack_array_header(1) + step.prompt.packed(end, end + 1) for end in ends]
        return b"".join([before, tokens, between, _packer.pack_array_header(len(ends)), *following, after])


def _confirmations(step: Store) -> Iterator[Message]:
    for first in range(step.first, step.last, _POOL_BATCH):
        events = _one_each(_pool_store(step.worker), step.hashes[first : min(first + _POOL_BATCH, step.last)])
        yield POOL, b"".join([b"\x81", _pack("events"), _packer.pack_array_header(len(events)), *events])


@cache
def _removal(group: int) -> list[bytes]:
    return _around_hole(
        {"type": "BlockRemoved", "block_hashes": [_HOLE], "medium": "GPU", "group_idx": group}
    )


@cache
def _placeholder() -> list[bytes]:
    unset = dict.fromkeys(["parent_block_hash", "lora_id", "lora_name"])
    fields = {"token_ids": [], "block_size": 0, "medium": "CPU", "group_idx": 0}
    return _around_hole({"type": "BlockStored", "block_hashes": [_HOLE], **unset, **fields})


@cache
def _pool_store(worker: int) -> list[bytes]:
    unset = [
        "model_name",
        "block_size",
        "additional_salt",
        "lora_name",
        "dp_rank",
        "parent_hash",
        "token_ids",
    ]
    return _around_hole(
        {
            "event_id": 1,
            "timestamp": _TIME * 1000,
            "event_type": "stored",
            "tenant_id": "default",
            "backend_id": host_of(worker),
            "medium": "cpu",
            "seq_hashes": [_HOLE],
            **dict.fromkeys(unset),
        }
    )


def _around_hole(event: dict[str, object]) -> list[bytes]:
    return _pack(event).split(_pack(_HOLE))


def _one_each(template: list[bytes], hashes: Sequence[int]) -> list[bytes]:
    return [_pack(block).join(template) for block in hashes]
