"""One policy on one trace at one load, on a virtual clock."""

import heapq
import itertools
import math
import statistics
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from kvconductor.conductor import Conductor
from kvconductor.coordinator import Lease, Policy, Router
from kvconductor.coordinator.policies import Score
from kvconductor.errors import InvalidInputError
from kvconductor.simulation.engine import (
    SCALE,
    SCALED_BLOCK,
    Engine,
    EngineModel,
    cached_tokens,
    scaled_tokens,
)
from kvconductor.simulation.trace import BLOCK_TOKENS, Request

_MODEL = "simulated"


@dataclass(frozen=True)
class Result:
    hit_rate: float
    """Cached prompt tokens over all prompt tokens."""
    imbalance: float
    """The busiest worker's computed tokens over the mean."""
    mean_ttft: float
    """Seconds from arrival to the first token, like the percentiles."""
    p50_ttft: float
    p90_ttft: float
    p99_ttft: float


def replay(
    trace: Sequence[Request],
    policy: str | Policy | Score,
    load: float,
    model: EngineModel,
    on_request: Callable[[], object] = lambda: None,
) -> Result:
    """Stretches the trace's time so that, without a cache, the prompts would fill `load` of the fleet."""
    if not 0 < load < math.inf:
        raise InvalidInputError(f"load: must be a positive number, got {load}")
    prompt_tokens = sum(request.input_length for request in trace)
    duration = prompt_tokens / (model.workers * model.prefill_rate * load)
    start, span = trace[0].timestamp, trace[-1].timestamp - trace[0].timestamp
    with Conductor() as conductor:
        fleet = _Fleet(conductor, policy, model)
        for request in trace:
            fleet.run_until((request.timestamp - start) / (span or 1) * duration)
            fleet.submit(request)
            on_request()
        fleet.run_until(math.inf)
    computed = [engine.computed_tokens for engine in fleet.engines.values()]
    return _result(fleet.ttfts, computed, prompt_tokens)


def best_case(trace: Sequence[Request], model: EngineModel) -> Result:
    """What no policy can beat: one cache without a limit, and no request ever waits."""
    cache: OrderedDict[int, None] = OrderedDict()
    computed = []
    for request in trace:
        computed.append(request.input_length - cached_tokens(request, cache))
        cache.update(dict.fromkeys(request.hash_ids[: request.input_length // BLOCK_TOKENS]))
    ttfts = [tokens / model.prefill_rate for tokens in computed]
    return _result(ttfts, [sum(computed)], sum(request.input_length for request in trace))


def _result(ttfts: list[float], computed: list[int], prompt_tokens: int) -> Result:
    ordered = sorted(ttfts)
    return Result(
        1 - sum(computed) / prompt_tokens,
        max(computed) / statistics.fmean(computed),
        statistics.fmean(ordered),
        *(ordered[math.ceil(share * len(ordered)) - 1] for share in (0.5, 0.9, 0.99)),
    )


class _Fleet:
    """The engines, the router in front of them, and what is due to happen next."""

    def __init__(self, conductor: Conductor, policy: str | Policy | Score, model: EngineModel) -> None:
        self._index = conductor.index
        self._model = model
        self._now = 0.0
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self.ttfts: list[float] = []
        self.engines = {
            ("engine", rank): Engine(model, self._add_feed(rank)) for rank in range(model.workers)
        }
        self._router = Router(
            conductor,
            _MODEL,
            self.engines,
            policy=policy,
            block_size=SCALED_BLOCK,
            clock=lambda: self._now,
            seed=0,
        )

    def _add_feed(self, rank: int) -> int:
        member = self._index.add_member(
            "engine", rank, model=_MODEL, tenant_id="default", block_size=SCALED_BLOCK, role="worker"
        )
        return self._index.add_stream(member, f"ipc://engine-{rank}", "npu")

    def run_until(self, moment: float) -> None:
        while self._agenda and self._agenda[0][0] <= moment:
            self._now, _, action = heapq.heappop(self._agenda)
            action()
        self._now = moment

    def submit(self, request: Request) -> None:
        # A trace may leave out the id of a last partial block.
        lease = self._router.route(scaled_tokens([*request.hash_ids, 0])[: -(-request.input_length // SCALE)])
        engine = self.engines[lease.worker]
        engine.queue.append((self._now, request, lease))
        if len(engine.queue) == 1:
            self._start(engine)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self._now + seconds, next(self._order), action))

    def _start(self, engine: Engine) -> None:
        cached, seconds, events = engine.prefill(engine.queue[0][1])
        self._after(seconds, partial(self._first_token, engine, cached, events))

    def _first_token(self, engine: Engine, cached: int, events: bytes) -> None:
        arrival, request, lease = engine.queue.popleft()
        self._index.ingest([(engine.stream, events)])
        lease.observe({"cached_tokens": cached // SCALE})
        self.ttfts.append(self._now - arrival)
        if engine.queue:
            self._start(engine)
        engine.decoding += 1
        self._after(
            request.output_length * self._model.decode_ms / 1000, partial(self._finish, engine, lease)
        )

    def _finish(self, engine: Engine, lease: Lease) -> None:
        engine.decoding -= 1
        lease.release()
