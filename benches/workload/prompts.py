"""Prompts as windows into one random text, so that their tokens need neither storing nor encoding."""

from dataclasses import dataclass
from functools import cache
from random import Random

import msgpack
import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.uint32]

SEGMENT = 512  # tokens per id in a Mooncake trace
VOCABULARY = 151_643  # Qwen's
_TEXT = 1 << 22
_MARKERS = 1 << 14
_LONGEST = 1 << 20


@cache
def _text() -> Tokens:
    """Zipf-distributed ids, which mix widths as real text does, then ids that only markers use."""
    logs = np.random.default_rng(1).uniform(np.log(10), np.log(VOCABULARY), _TEXT + SEGMENT)
    return np.concatenate([np.exp(logs), VOCABULARY + np.arange(_MARKERS + SEGMENT)]).astype(np.uint32)


@cache
def _packed_text() -> tuple[bytes, NDArray[np.int64]]:
    """The text in MessagePack, and where each token starts."""
    text = _text()
    widths = np.select([text < 1 << 7, text < 1 << 8, text < 1 << 16], [1, 2, 3], 5)
    array_header = 5
    return msgpack.packb(text.tolist()), np.cumsum(np.concatenate([[array_header], widths]))


@cache
def _weights() -> NDArray[np.uint64]:
    return np.random.default_rng(2).integers(1 << 64, size=_LONGEST, dtype=np.uint64)


@dataclass(frozen=True, slots=True)
class Prompt:
    starts: tuple[int, ...]  # where each segment begins in the text
    length: int
    generated: int = 0  # tokens that the engine adds

    @property
    def tokens(self) -> Tokens:
        return self._first(self.length)

    def engine_hashes(self, block_size: int, tokens: int, lookahead: bool = False) -> list[int]:
        """One for each whole block in the first `tokens`, which depends on all that precedes its end.

        With `lookahead` it depends on the next token too, so a block without one has no hash.
        """
        whole = (tokens - lookahead) // block_size * block_size
        text = self._first(whole + lookahead)
        sums = (text[:whole] * _weights()[:whole]).reshape(-1, block_size).sum(axis=1).cumsum()
        hashes: list[int] = (
            sums + text[block_size::block_size] * _weights()[-1] if lookahead else sums
        ).tolist()
        return hashes

    def packed(self, start: int, stop: int) -> bytes:
        """Tokens `start` to `stop` as the items of a MessagePack array."""
        packed, offsets = _packed_text()
        pieces = []
        while start < stop:
            segment, within = divmod(start, SEGMENT)
            count = min(SEGMENT - within, stop - start)
            first = self.starts[segment] + within
            pieces.append(packed[offsets[first] : offsets[first + count]])
            start += count
        return b"".join(pieces)

    def _first(self, count: int) -> Tokens:
        text = _text()
        return np.concatenate([text[start : start + SEGMENT] for start in self.starts])[:count]


def new_segments(random: Random, tokens: int) -> tuple[int, ...]:
    return tuple(random.randrange(_TEXT) for _ in range(-(-tokens // SEGMENT)))


def new_prompt(random: Random, length: int) -> Prompt:
    return Prompt(new_segments(random, length), length)


def marker_prompt(number: int, length: int) -> Prompt:
    """Shares not even its first token with an ordinary prompt or a recent marker."""
    return Prompt((_TEXT + SEGMENT + number % _MARKERS,) * (length // SEGMENT + 1), length)
