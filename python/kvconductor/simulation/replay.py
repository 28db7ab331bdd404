"""One policy on one trace at one load."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvconductor.conductor import Conductor
from kvconductor.coordinator import Policy
from kvconductor.coordinator.policies import Score
from kvconductor.errors import InvalidInputError
from kvconductor.simulation.engine import EngineModel, Scale, cached_tokens
from kvconductor.simulation.fleet import STICKY, Fleet
from kvconductor.simulation.trace import Request


@dataclass(frozen=True)
class Concurrency:
    """A load that ignores the trace's times: so many requests are open, and one is sent when one ends."""

    requests: int


@dataclass(frozen=True)
class Result:
    hit_rate: float
    """Cached prompt tokens over all prompt tokens."""
    computed_tokens: int
    imbalance: float
    """The busiest worker's computed tokens over the mean."""
    refusals: int
    """Attempts that went to a failing worker."""
    mean_ttft: float
    """Seconds from sending a request to its first token, like the percentiles."""
    p50_ttft: float
    p90_ttft: float
    p99_ttft: float


def replay(
    trace: Sequence[Request],
    policy: str | Policy | Score,
    load: float | Concurrency,
    model: EngineModel,
    on_request: Callable[[], object] = lambda: None,
    *,
    routers: int = 1,
) -> Result:
    """Stretches the trace's time so that, without a cache, the prompts would fill `load` of the fleet.

    Each request goes to a random one of `routers`, which share the index but not their bookings.
    """
    _check(trace, policy, load, model, routers)
    prompt_tokens = sum(request.input_length for request in trace)
    start, span = trace[0].timestamp, trace[-1].timestamp - trace[0].timestamp
    with Conductor() as conductor:
        fleet = Fleet(conductor, policy, model, Scale(trace[0].tokens_per_id), routers)
        for request in trace:
            if isinstance(load, Concurrency):
                while fleet.open_requests >= load.requests:
                    fleet.step()
            else:
                duration = prompt_tokens / (model.workers * model.prefill_rate * load)
                fleet.run_until((request.timestamp - start) / (span or 1) * duration)
            fleet.submit(request)
            on_request()
        while fleet.open_requests:
            fleet.step()
    computed = [engine.computed_tokens for engine in fleet.engines.values()]
    return _result(fleet.ttfts, computed, prompt_tokens, fleet.refusals)


def best_case(trace: Sequence[Request], model: EngineModel) -> Result:
    """What no policy can beat: one cache without a limit, and no request ever waits."""
    cache: set[int] = set()
    computed = []
    for request in trace:
        computed.append(request.input_length - cached_tokens(request, cache))
        cache.update(request.whole_blocks)
    ttfts = [tokens / model.prefill_rate for tokens in computed]
    return _result(ttfts, [sum(computed)], sum(request.input_length for request in trace), refusals=0)


def names_conversations(trace: Sequence[Request]) -> bool:
    return all(request.conversation is not None for request in trace)


def _check(
    trace: Sequence[Request], policy: object, load: float | Concurrency, model: EngineModel, routers: int
) -> None:
    if isinstance(load, Concurrency):
        if load.requests < 1:
            raise InvalidInputError(f"concurrency: must be at least 1, got {load.requests}")
    elif not 0 < load < math.inf:
        raise InvalidInputError(f"load: must be a positive number, got {load}")
    if routers < 1:
        raise InvalidInputError(f"routers: must be at least 1, got {routers}")
    if not 0 <= model.failing_workers < model.workers:
        raise InvalidInputError(f"failing_workers: must leave one of the {model.workers} workers working")
    if not 0 <= model.decode_ms < math.inf:
        raise InvalidInputError(f"decode_ms: must be a number from 0 up, got {model.decode_ms}")
    if policy == STICKY and not names_conversations(trace):
        raise InvalidInputError(f"policy: {STICKY} needs a chat_id in every request of the trace")


def _result(ttfts: list[float], computed: list[int], prompt_tokens: int, refusals: int) -> Result:
    ordered = sorted(ttfts)
    return Result(
        1 - sum(computed) / prompt_tokens,
        sum(computed),
        max(computed) / statistics.fmean(computed),
        refusals,
        statistics.fmean(ordered),
        *(ordered[math.ceil(share * len(ordered)) - 1] for share in (0.5, 0.9, 0.99)),
    )
