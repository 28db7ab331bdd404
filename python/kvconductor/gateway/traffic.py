"""What the gateway has relayed: totals for Prometheus, and their recent past for the status page."""

import asyncio
import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from typing import Any

from kvconductor.gateway.fleet import Fleet

FIRST_TOKEN_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SAMPLE_SECS = 2
_KEPT_SECS = 15 * 60
_RECENT_SECS = 60

type Totals = dict[str, float]


class Traffic:
    """Written on the event loop. A thread copies a collection before it walks it."""

    def __init__(self) -> None:
        self.open_requests = 0
        self.requests: Counter[tuple[str, str, int]] = Counter()  # by model, placement and status
        self.retries: Counter[str] = Counter()
        # By model: how many first tokens came within each bound but not the one before, then the slower ones.
        self.first_tokens: defaultdict[str, list[int]] = defaultdict(
            lambda: [0] * (len(FIRST_TOKEN_BOUNDS) + 1)
        )
        self.first_token_secs: defaultdict[str, float] = defaultdict(float)

    def count(self, model: str, by: str, status: int) -> None:
        self.requests[model, by, status] += 1

    def count_first_token(self, model: str, seconds: float) -> None:
        self.first_token_secs[model] += seconds
        self.first_tokens[model][bisect_left(FIRST_TOKEN_BOUNDS, seconds)] += 1


class History:
    def __init__(self, fleet: Fleet, traffic: Traffic) -> None:
        self._fleet = fleet
        self._traffic = traffic
        self._readings = deque([self._read()], maxlen=_RECENT_SECS // _SAMPLE_SECS)
        self._samples: deque[dict[str, Any]] = deque(maxlen=_KEPT_SECS // _SAMPLE_SECS)

    async def record(self) -> None:
        while True:
            await asyncio.sleep(_SAMPLE_SECS)
            reading = self._read()
            self._samples.append(_rates(reading, self._readings[-1]))
            self._readings.append(reading)

    def samples(self) -> list[dict[str, Any]]:
        return list(self._samples)

    def recent(self) -> dict[str, Any]:
        return _rates(self._read(), self._readings[0])

    def _read(self) -> Totals:
        traffic = self._traffic
        requests = traffic.requests.copy()
        routers = [model.router.stats() for model in self._fleet.models.values()]
        return {
            "clock": time.monotonic(),
            "requests": requests.total(),
            "failures": sum(count for (_, _, status), count in requests.items() if status >= 500),
            "retries": traffic.retries.copy().total(),
            "first_tokens": sum(map(sum, traffic.first_tokens.copy().values())),
            "first_token_secs": sum(traffic.first_token_secs.copy().values()),
            "prompt_tokens": sum(stats.prompt_tokens for stats in routers),
            "predicted_hit_tokens": sum(stats.predicted_hit_tokens for stats in routers),
            "actual_hit_tokens": sum(stats.actual_hit_tokens for stats in routers),
        }


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _rates(now: Totals, before: Totals) -> dict[str, Any]:
    span = {name: now[name] - before[name] for name in now}
    return {
        "time": time.time(),
        "requests_per_second": ratio(span["requests"], span["clock"]) or 0,
        "failures": span["failures"],
        "retries": span["retries"],
        "first_token_seconds": ratio(span["first_token_secs"], span["first_tokens"]),
        "predicted_hit_rate": ratio(span["predicted_hit_tokens"], span["prompt_tokens"]),
        "actual_hit_rate": ratio(span["actual_hit_tokens"], span["prompt_tokens"]),
    }
