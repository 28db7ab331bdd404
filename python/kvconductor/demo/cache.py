"""A prefix cache without tensors, and the events that vLLM would publish about it."""

import itertools
from collections import OrderedDict
from typing import Any

from kvconductor._common.prompt import Prompt

type Event = dict[str, Any]


class PrefixCache:
    def __init__(self, block_size: int, capacity_blocks: int) -> None:
        self._block_size = block_size
        self._capacity_blocks = capacity_blocks
        self._blocks: OrderedDict[int, None] = OrderedDict()  # hashes, least recently used first

    def hashes(self, prompt: Prompt) -> list[int]:
        """One for each whole block, which stands for all that comes before it too."""
        packed, step = prompt.token_ids.tobytes(), self._block_size * prompt.token_ids.itemsize
        blocks = (packed[end - step : end] for end in range(step, len(packed) + 1, step))
        root = hash((prompt.lora_name, prompt.cache_salt))
        chain = itertools.accumulate(
            blocks, lambda parent, block: hash((parent, block)) % 2**63, initial=root
        )
        return list(chain)[1:]

    def cached_tokens(self, prompt: Prompt, hashes: list[int]) -> int:
        """An engine always computes the last token."""
        usable = max(0, len(prompt.token_ids) - 1) // self._block_size
        return min(self._held(hashes), usable) * self._block_size

    def store(self, prompt: Prompt, hashes: list[int]) -> list[Event]:
        held, size = self._held(hashes), self._block_size
        events = []
        if new := hashes[held:]:
            tokens = prompt.token_ids[held * size : len(hashes) * size].tolist()
            parent = hashes[held - 1] if held else None
            stored = {
                "block_hashes": new,
                "parent_block_hash": parent,
                "token_ids": tokens,
                "block_size": size,
            }
            events.append(
                {"type": "BlockStored", **stored, "medium": "GPU", **_identity(prompt, held, len(new))}
            )
        for block in reversed(hashes):  # so that a prompt is evicted from its end
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        surplus = len(self._blocks) - self._capacity_blocks
        if evicted := [self._blocks.popitem(last=False)[0] for _ in range(surplus)]:
            events.append({"type": "BlockRemoved", "block_hashes": evicted, "medium": "GPU"})
        return events

    def _held(self, hashes: list[int]) -> int:
        return sum(1 for _ in itertools.takewhile(self._blocks.__contains__, hashes))


def _identity(prompt: Prompt, first_block: int, blocks: int) -> Event:
    """vLLM keys every block by the adapter, and a prompt's first block by the salt too."""
    adapter = [prompt.lora_name] if prompt.lora_name else []
    keys = [adapter or None] * blocks
    if prompt.cache_salt and first_block == 0:
        keys[0] = [*adapter, prompt.cache_salt]
    return {
        "lora_id": 1 if adapter else None,
        "lora_name": prompt.lora_name,
        "extra_keys": keys if any(keys) else None,
    }
