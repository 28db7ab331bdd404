"""Simulated engines behind real routers, on a virtual clock."""

import heapq
import itertools
import random
from collections import deque
from collections.abc import Callable
from functools import partial

from kvconductor._common.registration import WorkerKey
from kvconductor.conductor import Conductor
from kvconductor.coordinator import Lease, Policy, Router
from kvconductor.coordinator.policies import Score
from kvconductor.simulation.engine import Engine, EngineModel, Event, Scale
from kvconductor.simulation.trace import Request

STICKY = "sticky"
"""A baseline that knows the conversations: it deals them out in turn, and never moves one."""

_MODEL = "simulated"
# Several routers learn of each other's requests from the engines' metrics, which they read this often.
_REPORT_SECS = 0.5


class Fleet:
    def __init__(
        self,
        conductor: Conductor,
        policy: str | Policy | Score,
        model: EngineModel,
        scale: Scale,
        routers: int,
    ) -> None:
        self.now = 0.0
        self.ttfts: list[float] = []
        self.refusals = 0
        self.open_requests = 0
        self._conductor = conductor
        self._model = model
        self._scale = scale
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._chance = random.Random(0)
        self._next_report = 0.0
        self._reported: set[WorkerKey] = set()
        self._later_turns: dict[int, deque[Request]] = {}
        self._workers = [(str(number), 0) for number in range(model.workers)]
        for instance_id, _ in self._workers:
            conductor.register(instance_id, model=_MODEL, block_size=scale.block_size)
        self.engines = {worker: Engine(model, scale) for worker in self._workers[model.failing_workers :]}
        self._homes: dict[int | None, WorkerKey] | None = {} if policy == STICKY else None
        self._deal = itertools.cycle(self.engines)
        self._routers = [
            Router(
                conductor,
                _MODEL,
                policy="round_robin" if policy == STICKY else policy,
                block_size=scale.block_size,
                clock=lambda: self.now,
                seed=seed,
            )
            for seed in range(routers)
        ]

    def run_until(self, moment: float) -> None:
        while self._agenda and self._agenda[0][0] <= moment:
            self.step()
        self._advance(moment)

    def step(self) -> None:
        """Goes on to whatever happens next."""
        moment, _, action = heapq.heappop(self._agenda)
        self._advance(moment)
        action()

    def submit(self, request: Request) -> None:
        """A turn of a conversation is sent only once the turn before it has been answered."""
        self.open_requests += 1
        if request.conversation in self._later_turns:
            self._later_turns[request.conversation].append(request)
            return
        if request.conversation is not None:
            self._later_turns[request.conversation] = deque()
        self._send(request)

    def _send(self, request: Request) -> None:
        router, prompt = self._chance.choice(self._routers), self._scale.prompt(request)
        refused: list[WorkerKey] = []
        lease = router.route(prompt, worker=self._home_of(request))
        while lease.worker not in self.engines:
            lease.fail()
            refused.append(lease.worker)
            lease = router.route(prompt, exclude=refused)
        self.refusals += len(refused)
        engine = self.engines[lease.worker]
        engine.queue.append((self.now, request, lease))
        if len(engine.queue) == 1:
            self._start(engine)

    def _home_of(self, request: Request) -> WorkerKey | None:
        if self._homes is None:
            return None
        if request.conversation not in self._homes:
            self._homes[request.conversation] = next(self._deal)
        return self._homes[request.conversation]

    def _advance(self, moment: float) -> None:
        if len(self._routers) > 1 and moment >= self._next_report:
            self.now = moment - moment % _REPORT_SECS
            self._next_report = self.now + _REPORT_SECS
            self._report_loads()
        self.now = moment

    def _report_loads(self) -> None:
        busy = {worker for worker, engine in self.engines.items() if engine.queue or engine.decoding}
        for worker in busy | self._reported:
            engine = self.engines[worker]
            prefilling = min(1, len(engine.queue))
            for router in self._routers:
                router.report_load(
                    worker, running=engine.decoding + prefilling, waiting=len(engine.queue) - prefilling
                )
        self._reported = busy

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action))

    def _start(self, engine: Engine) -> None:
        seconds, events = engine.prefill(engine.queue[0][1])
        self._after(seconds, partial(self._first_token, engine, events))

    def _first_token(self, engine: Engine, events: list[Event]) -> None:
        sent, request, lease = engine.queue.popleft()
        if events:
            self._conductor.apply_events(lease.worker[0], events)
        lease.observe({})
        self.ttfts.append(self.now - sent)
        if engine.queue:
            self._start(engine)
        engine.decoding += 1
        decode_secs = request.output_length * self._model.decode_ms / 1000
        self._after(decode_secs, partial(self._finish, engine, request, lease))

    def _finish(self, engine: Engine, request: Request, lease: Lease) -> None:
        engine.decoding -= 1
        self.open_requests -= 1
        lease.release()
        if request.conversation is not None:
            if later := self._later_turns[request.conversation]:
                self._send(later.popleft())
            else:
                del self._later_turns[request.conversation]
