"""A simulated worker: a queue, a prefix cache and the events that vLLM would publish about it."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgpack

from kvconductor.coordinator import Lease
from kvconductor.simulation.trace import BLOCK_TOKENS, Request

# The index and the router see one token for every 32, which changes no ratio and keeps a run short.
SCALE = 32
SCALED_BLOCK = BLOCK_TOKENS // SCALE
DECODE_SLOWDOWN = 0.02


@dataclass(frozen=True)
class EngineModel:
    """Each worker prefills one request at a time, in order of arrival, and skips its cached prefix.

    With `decode_ms` it also decodes, that long a token, and each decoding request slows its prefill by 2%.
    """

    workers: int = 8
    cache_tokens: int = 2_000_000
    prefill_rate: float = 10_000
    """Tokens a second."""
    decode_ms: float = 0


def scaled_tokens(blocks: Sequence[int]) -> list[int]:
    return list(itertools.chain.from_iterable([block] * SCALED_BLOCK for block in blocks))


def cached_tokens(request: Request, cache: OrderedDict[int, None]) -> int:
    """Whole leading blocks, short of the last token, which an engine always computes."""
    usable = request.hash_ids[: (request.input_length - 1) // BLOCK_TOKENS]
    return BLOCK_TOKENS * sum(1 for _ in itertools.takewhile(cache.__contains__, usable))


class Engine:
    def __init__(self, model: EngineModel, stream: int) -> None:
        self.stream = stream
        self.queue: deque[tuple[float, Request, Lease]] = deque()
        self.decoding = 0
        self.computed_tokens = 0
        self._model = model
        self._cache: OrderedDict[int, None] = OrderedDict()

    def prefill(self, request: Request) -> tuple[int, float, bytes]:
        """Returns the cached tokens, the seconds that the rest takes, and the batch of events."""
        cached = cached_tokens(request, self._cache)
        self.computed_tokens += request.input_length - cached
        seconds = (request.input_length - cached) / self._model.prefill_rate
        events = self._store(request.hash_ids[: request.input_length // BLOCK_TOKENS])
        return cached, seconds * (1 + DECODE_SLOWDOWN * self.decoding), msgpack.packb([0.0, events, 0])

    def _store(self, blocks: list[int]) -> list[dict[str, Any]]:
        events: list[dict[str, Any]] = []
        if new := [block for block in blocks if block not in self._cache]:
            events.append(
                {
                    "type": "BlockStored",
                    "block_hashes": new,
                    "parent_block_hash": blocks[-len(new) - 1] if len(new) < len(blocks) else None,
                    "token_ids": scaled_tokens(new),
                    "block_size": SCALED_BLOCK,
                }
            )
        # Last block first, so that a prompt is evicted from its end and the cache never has a hole.
        for block in reversed(blocks):
            self._cache[block] = None
            self._cache.move_to_end(block)
        surplus = len(self._cache) - self._model.cache_tokens // BLOCK_TOKENS
        if evicted := [self._cache.popitem(last=False)[0] for _ in range(surplus)]:
            events.append({"type": "BlockRemoved", "block_hashes": evicted})
        return events
