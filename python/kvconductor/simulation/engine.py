"""A simulated worker: a queue, a prefix cache and the events that it publishes about that cache."""

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from kvconductor.coordinator import Lease
from kvconductor.simulation.trace import Request

type Event = dict[str, Any]

_DECODE_SLOWDOWN = 0.02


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
    failing_workers: int = 0
    """So many of the workers refuse every request at once."""


class Scale:
    """The index and the router see about one token for every 32, which changes no ratio and saves time."""

    def __init__(self, tokens_per_id: int) -> None:
        self.tokens_per_id = tokens_per_id
        self.block_size = -(-tokens_per_id // 32)

    def tokens(self, blocks: Sequence[int]) -> list[int]:
        tokens = [0] * (len(blocks) * self.block_size)
        for offset in range(self.block_size):
            tokens[offset :: self.block_size] = blocks
        return tokens

    def prompt(self, request: Request) -> list[int]:
        length = -(-request.input_length * self.block_size // self.tokens_per_id)
        return self.tokens([*request.hash_ids, 0])[:length]


def _held_blocks(blocks: Sequence[int], cache: Container[int]) -> int:
    """A cache has no holes, so the first missing block can be found by bisection."""
    return bisect_left(blocks, True, key=lambda block: block not in cache)


def cached_tokens(request: Request, cache: Container[int]) -> int:
    """Whole leading blocks, short of the last token, which an engine always computes."""
    usable = (request.input_length - 1) // request.tokens_per_id
    return request.tokens_per_id * min(usable, _held_blocks(request.whole_blocks, cache))


class Engine:
    def __init__(self, model: EngineModel, scale: Scale) -> None:
        self.queue: deque[tuple[float, Request, Lease]] = deque()
        self.decoding = 0
        self.computed_tokens = 0
        self._model = model
        self._scale = scale
        self._cache: OrderedDict[int, None] = OrderedDict()

    def prefill(self, request: Request) -> tuple[float, list[Event]]:
        """Returns the seconds that it takes, and the events."""
        computed = request.input_length - cached_tokens(request, self._cache)
        self.computed_tokens += computed
        seconds = computed / self._model.prefill_rate * (1 + _DECODE_SLOWDOWN * self.decoding)
        return seconds, self._store(request.whole_blocks)

    def _store(self, blocks: list[int]) -> list[Event]:
        events: list[Event] = []
        held = _held_blocks(blocks, self._cache)
        if new := blocks[held:]:
            events.append(
                {
                    "type": "stored",
                    "block_hashes": new,
                    "parent_hash": blocks[held - 1] if held else None,
                    "token_ids": self._scale.tokens(new),
                    "block_size": self._scale.block_size,
                }
            )
        # Last block first, so that a prompt is evicted from its end and the cache never has a hole.
        self._cache.update(dict.fromkeys(reversed(new)))
        deque(map(self._cache.move_to_end, reversed(blocks[:held])), maxlen=0)
        surplus = len(self._cache) - self._model.cache_tokens // self._scale.tokens_per_id
        if evicted := [self._cache.popitem(last=False)[0] for _ in range(surplus)]:
            events.append({"type": "removed", "block_hashes": evicted})
        return events
