"""The recent past of the query counters."""

import asyncio
import itertools
import time
from collections import deque
from typing import NamedTuple, TypedDict

from kvconductor._core import Index

_SAMPLE_SECS = 2
_KEPT_SECS = 15 * 60
RECENT_SECS = 60


class Traffic(TypedDict):
    """The queries of a span of time. A ratio is null if there were none."""

    time: float
    queries_per_second: float
    hit_rate: float | None
    token_hit_rate: float | None
    mean_seconds: float | None
    p99_under_seconds: float | None


class Counters(NamedTuple):
    clock: float
    answered: int
    hits: int
    tokens: int
    hit_tokens: int
    unknown_model: int
    seconds: float
    duration_counts: list[int]

    def since(self, before: Counters) -> Counters:
        counts = [now - then for now, then in zip(self.duration_counts, before.duration_counts, strict=True)]
        return Counters._make(
            [*(now - then for now, then in zip(self[:-1], before[:-1], strict=True)), counts]
        )


class History:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._bounds = index.query_stats()["routes"]["query"]["duration"]["bounds"]
        self._readings = deque([self._read()], maxlen=RECENT_SECS // _SAMPLE_SECS)
        self._samples: deque[Traffic] = deque(maxlen=_KEPT_SECS // _SAMPLE_SECS)

    async def record(self) -> None:
        while True:
            await asyncio.sleep(_SAMPLE_SECS)
            reading = self._read()
            self._samples.append(self.traffic(reading.since(self._readings[-1])))
            self._readings.append(reading)

    def samples(self) -> list[Traffic]:
        return list(self._samples)

    def recent(self) -> Counters:
        """How much the counters rose in the last minute."""
        return self._read().since(self._readings[0])

    def traffic(self, rise: Counters) -> Traffic:
        timed = sum(rise.duration_counts)
        # The last count has no bound.
        below = zip(self._bounds, itertools.accumulate(rise.duration_counts), strict=False)
        return Traffic(
            time=round(time.time(), 1),
            queries_per_second=rise.answered / rise.clock,
            hit_rate=_ratio(rise.hits, rise.answered),
            token_hit_rate=_ratio(rise.hit_tokens, rise.tokens),
            mean_seconds=_ratio(rise.seconds, timed),
            p99_under_seconds=next(
                (bound for bound, count in below if timed and count >= 0.99 * timed), None
            ),
        )

    def _read(self) -> Counters:
        stats = self._index.query_stats()
        routes = stats["routes"].values()
        return Counters(
            clock=time.monotonic(),
            answered=stats["answered"],
            hits=stats["tier_hits"]["any"],
            tokens=stats["query_tokens"],
            hit_tokens=stats["hit_tokens"]["any"],
            unknown_model=sum(route["results"]["no_indexer"] for route in routes),
            seconds=sum(route["duration"]["sum"] for route in routes),
            duration_counts=[
                sum(counts) for counts in zip(*(route["duration"]["counts"] for route in routes), strict=True)
            ],
        )


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
