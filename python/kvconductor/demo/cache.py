"""A prefix cache without tensors, and the events that vLLM would publish about it."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from kvconductor._common.prompt import Prompt

type Event = dict[str, Any]
type BlockHash = int | bytes


class Hashing(NamedTuple):
    name: str  # as vLLM's --prefix-caching-hash-algo has it
    # From a prompt and the block size to a hash for each whole block, which stands for all before it too.
    chain: Callable[[Prompt, int], list[BlockHash]]


def _builtin_chain(prompt: Prompt, block_size: int) -> list[BlockHash]:
    packed, step = prompt.token_ids.tobytes(), block_size * prompt.token_ids.itemsize
    parent = hash((prompt.lora_name, prompt.cache_salt))
    hashes: list[BlockHash] = []
    for end in range(step, len(packed) + 1, step):
        parent = hash((parent, packed[end - step : end])) % 2**63
        hashes.append(parent)
    return hashes


BUILTIN = Hashing("builtin", _builtin_chain)


class PrefixCache:
    def __init__(self, block_size: int, capacity_blocks: int, hashing: Hashing = BUILTIN) -> None:
        self._block_size = block_size
        self._capacity_blocks = capacity_blocks
        self._hashing = hashing
        self._blocks: OrderedDict[BlockHash, None] = OrderedDict()  # least recently used first

    def hashes(self, prompt: Prompt) -> list[BlockHash]:
        return self._hashing.chain(prompt, self._block_size)

    def cached_tokens(self, prompt: Prompt, hashes: list[BlockHash]) -> int:
        """An engine always computes the last token."""
        usable = max(0, len(prompt.token_ids) - 1) // self._block_size
        return min(self._held(hashes), usable) * self._block_size

    def store(self, prompt: Prompt, hashes: list[BlockHash]) -> list[Event]:
        held, size = self._held(hashes), self._block_size
        for block in reversed(hashes):  # so that a prompt is evicted from its end
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        events: list[Event] = []
        if held < len(hashes):
            stored = {
                "type": "BlockStored",
                "block_hashes": hashes[held:],
                "parent_block_hash": hashes[held - 1] if held else None,
                "token_ids": prompt.token_ids[held * size : len(hashes) * size].tolist(),
                "block_size": size,
                "lora_id": 1 if prompt.lora_name else None,
                "medium": "GPU",
                "lora_name": prompt.lora_name,
                "extra_keys": _extra_keys(prompt, len(hashes))[held:],
                "group_idx": 0,
                "kv_cache_spec_kind": "full_attention",
            }
            events.append(stored)
        while len(self._blocks) > self._capacity_blocks:
            evicted, _ = self._blocks.popitem(last=False)
            events.append(
                {"type": "BlockRemoved", "block_hashes": [evicted], "medium": "GPU", "group_idx": 0}
            )
        return events

    def _held(self, hashes: list[BlockHash]) -> int:
        return sum(1 for _ in itertools.takewhile(self._blocks.__contains__, hashes))


def _extra_keys(prompt: Prompt, blocks: int) -> list[list[str] | None]:
    """vLLM keys every block by the adapter, and a prompt's first block by the salt too."""
    adapter = [prompt.lora_name] if prompt.lora_name else []
    salt = [prompt.cache_salt] if prompt.cache_salt else []
    return [adapter + salt or None, *[adapter or None] * (blocks - 1)]
