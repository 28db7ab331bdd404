"""Which workers a router chooses among, and which of them it avoids."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from kvconductor._common.registration import WorkerKey
from kvconductor._core import Candidates
from kvconductor.coordinator.stats import WorkerStats

_log = logging.getLogger(__name__)

type WorkerHealth = Literal["up", "failing", "down"]
type States = Mapping[WorkerKey, tuple[str, int]]
"""The conductor's `worker_states`: each worker's stream, and its block size."""

# A worker is chosen only while none that comes earlier here is left.
_AVOIDANCE: dict[WorkerHealth, int] = {"up": 0, "failing": 1, "down": 2}
# A stream that was just registered has this long to connect before its worker counts as down.
_CONNECT_SECS = 0.5
_FAILURES_IN_A_ROW = 3
_FIRST_PAUSE_SECS = 1.0
_LONGEST_PAUSE_SECS = 30.0


@dataclass(slots=True, eq=False)
class Worker:
    key: WorkerKey
    stats: WorkerStats = field(default_factory=WorkerStats)
    is_known: bool = True
    """To the conductor. It is taken to be until the conductor has answered."""
    down_from: float = math.inf
    failures_in_a_row: int = 0
    paused_until: float = -math.inf
    first_telling_ticket: int = 0
    """Requests from before a pause say nothing about the worker's health since."""

    def health(self, now: float) -> WorkerHealth:
        return "down" if now >= self.down_from else "failing" if now < self.paused_until else "up"


class Health:
    """Keeps the core's candidates in step with the fleet. The router's lock guards it."""

    def __init__(self, candidates: Candidates, model: str) -> None:
        self.workers: dict[WorkerKey, Worker] = {}
        self.states: States | None = None
        self.next_change = math.inf
        """When `advance` next has something to do."""
        self._candidates = candidates
        self._model = model
        self._named: list[WorkerKey] | None = None
        self._changing: set[Worker] = set()
        self._next_ticket = 0

    def name_workers(self, keys: list[WorkerKey] | None, now: float) -> None:
        """With None, the workers are those that the conductor knows."""
        self._named = keys
        self._replace(now)

    def set_states(self, states: States, now: float) -> None:
        previous, self.states = self.states, states
        if states != previous:
            self._replace(now)

    def advance(self, now: float) -> None:
        """Ends the pauses, and the waits for a connection, whose time is up."""
        changing, self._changing, self.next_change = self._changing, set(), math.inf
        for worker in changing:
            self._update(worker, now)

    def note_choice(self, worker: Worker, ticket: int, now: float) -> None:
        self._next_ticket = ticket + 1
        if worker.failures_in_a_row >= _FAILURES_IN_A_ROW and now >= worker.paused_until:
            self._pause(worker, now)  # This request is the probe, and others wait for its outcome.

    def note_success(self, worker: Worker, ticket: int, now: float) -> None:
        if ticket < worker.first_telling_ticket:
            return
        if worker.failures_in_a_row >= _FAILURES_IN_A_ROW:
            _log.info("%s of %s works again", worker.key, self._model)
            # If all failed, the cause was common. The first to recover must not get all the traffic.
            all_failed = all(other.health(now) != "up" for other in self.workers.values())
            for each in self.workers.values() if all_failed else [worker]:
                each.paused_until = -math.inf
                self._update(each, now)
        worker.failures_in_a_row = 0

    def note_failure(self, worker: Worker, ticket: int, now: float, *, earlier_failures: int) -> None:
        """`earlier_failures` are those that this same request wiped out when it seemed to succeed."""
        if ticket < worker.first_telling_ticket:
            return
        worker.failures_in_a_row = max(worker.failures_in_a_row, earlier_failures) + 1
        if worker.failures_in_a_row == _FAILURES_IN_A_ROW:
            _log.warning("%s of %s keeps failing, and is left out for now", worker.key, self._model)
        if worker.failures_in_a_row >= _FAILURES_IN_A_ROW:
            worker.first_telling_ticket = self._next_ticket
            self._pause(worker, now)

    def _pause(self, worker: Worker, now: float) -> None:
        doublings = min(worker.failures_in_a_row - _FAILURES_IN_A_ROW, 10)
        worker.paused_until = now + min(_FIRST_PAUSE_SECS * 2**doublings, _LONGEST_PAUSE_SECS)
        self._update(worker, now)

    def _update(self, worker: Worker, now: float) -> None:
        if self.workers.get(worker.key) is worker:
            self._candidates.set_avoidance(worker.key, _AVOIDANCE[worker.health(now)])
            self._watch(worker, now)

    def _watch(self, worker: Worker, now: float) -> None:
        for moment in (worker.paused_until, worker.down_from):
            if now < moment < math.inf:
                self._changing.add(worker)
                self.next_change = min(self.next_change, moment)

    def _replace(self, now: float) -> None:
        states = self.states or {}
        keys = states if self._named is None else self._named
        self.workers = {key: self.workers.get(key) or Worker(key) for key in keys}
        entries, strangers = [], []
        for key, worker in self.workers.items():
            stream, block_size = states.get(key, ("up", 0))
            if stream == "up":
                worker.down_from = math.inf
            else:
                wait = _CONNECT_SECS if stream == "connecting" else 0
                worker.down_from = min(worker.down_from, now + wait)
            was_known, worker.is_known = worker.is_known, self.states is None or key in states
            if was_known and not worker.is_known:
                strangers.append(key)
            self._watch(worker, now)
            entries.append((key, _AVOIDANCE[worker.health(now)], block_size, not worker.is_known))
        self._candidates.replace(entries)
        if strangers:
            _log.warning(
                "the conductor does not know these workers of %s, so only past choices show their caches: %s",
                self._model,
                ", ".join(map(str, strangers)),
            )
