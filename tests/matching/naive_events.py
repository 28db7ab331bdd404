"""Reads payloads for the naive model, without the core's decoder."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import msgpack

ARRAY_FIELDS = {
    "BlockStored": [
        "block_hashes",
        "parent_block_hash",
        "token_ids",
        "block_size",
        "lora_id",
        "medium",
        "lora_name",
        "extra_keys",
        "group_idx",
        "kv_cache_spec_kind",
        "kv_cache_spec_sliding_window",
    ],
    "BlockRemoved": ["block_hashes", "medium", "group_idx"],
    "AllBlocksCleared": [],
}
TIERS = {None: "npu", "GPU": "npu", "CPU": "cpu", "CPU_PINNED": "cpu", "STORAGE": "disk", "DISK": "disk"}


class Prompt(NamedTuple):
    token_ids: list
    lora_name: str | None = None
    cache_salt: str | None = None
    media: list | None = None

    def media_in(self, start, stop):
        return [m for m in self.media or [] if m["offset"] < stop and start < m["offset"] + m["length"]]

    def places(self, size, eagle=False):
        """One place per whole block. A place is text that spells out the root and every block up to it."""
        place, places = root(self.lora_name, self.cache_salt), []
        for start in range(0, len(self.token_ids) - size - eagle + 1, size):
            ids = [m["id"] for m in self.media_in(start, start + size)]
            place += content(self.token_ids[start : start + size + eagle], ids)
            places.append(place)
        return places


def root(lora_name, cache_salt):
    return f"{lora_name}|{cache_salt}"


def content(tokens, media_ids):
    return "/" + ",".join(map(str, [*tokens, *media_ids]))


def low_64_bits(value):
    if isinstance(value, bytes):
        value = int.from_bytes(value, "big")
    elif isinstance(value, str):
        value = int(value, 16)
    return value % 2**64


@dataclass
class EngineEvent:
    type: str
    block_hashes: list = ()
    parent_block_hash: int | None = None
    token_ids: list = ()
    block_size: int = 0
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    cache_salt: str | None = None
    as_array: bool = False

    def __post_init__(self):
        self.block_hashes = [low_64_bits(value) for value in self.block_hashes]
        if self.parent_block_hash is not None:
            self.parent_block_hash = low_64_bits(self.parent_block_hash)

    @property
    def tier(self):
        """None for the announcement of a write to a pool."""
        return TIERS.get(self.medium)

    @property
    def group(self):
        return (
            0
            if self.group_idx is None and self.type == "BlockStored" and self.tier == "npu"
            else self.group_idx
        )

    @property
    def is_dense(self):
        """Whether its tokens say what each of its blocks is."""
        return bool(self.token_ids) and len(self.token_ids) == len(self.block_hashes) * self.block_size

    @property
    def eagle(self):
        return bool(self.token_ids) and isinstance(self.token_ids[0], list)

    def keys_of(self, block):
        keys = self.extra_keys[block] if self.extra_keys else None
        return (keys or [])[bool(self.lora_name) :]

    def root(self):
        salts = [key for key in self.keys_of(0) if isinstance(key, str)]
        return root(self.lora_name, salts[0] if salts else self.cache_salt)

    def contents(self):
        for block in range(len(self.block_hashes)):
            tokens = self.token_ids[block * self.block_size : (block + 1) * self.block_size]
            if self.eagle:
                tokens = [first for first, _ in tokens] + [tokens[-1][1]]
            yield content(tokens, [key[0] for key in self.keys_of(block) if isinstance(key, list)])


def engine_events(payload):
    for event in msgpack.unpackb(payload)[1]:
        if isinstance(event, list):
            event = dict(zip(["type", *ARRAY_FIELDS[event[0]]], event, strict=False), as_array=True)
        yield EngineEvent(**event)


class PoolEvent(NamedTuple):
    kind: str
    backend: str
    tiers: list
    hashes: list
    group: int | None
    from_start: bool


def pool_events(payload):
    batch = msgpack.unpackb(payload)
    for event in batch["events"] if isinstance(batch, dict) else batch[1]:
        kind, medium = event["event_type"], event.get("medium")
        tiers = [medium] if medium else ["cpu", "disk"] if kind == "cleared" else ["cpu"]
        key = event.get("object_key") or ""
        hashes = event.get("seq_hashes") or [field for field in key.split("@") if len(field) == 64]
        group = re.search(r"@group:(\d+)", key)
        from_start = "@tp_rank:" in key or "@layer_id:" in key
        yield PoolEvent(
            kind, event["backend_id"], tiers, [*map(low_64_bits, hashes)], group and int(group[1]), from_start
        )
