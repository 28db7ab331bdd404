"""Chooses a worker for a prompt and books it, in one step."""

from __future__ import annotations

import itertools
import logging
import math
import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from kvconductor._core import Matches, pack_tokens
from kvconductor.coordinator import policies
from kvconductor.coordinator.leases import Lease, Ledger
from kvconductor.coordinator.policies import Load, Policy, Score
from kvconductor.coordinator.recent import RecentChoices
from kvconductor.coordinator.stats import RouterStats
from kvconductor.errors import InvalidInputError, UnavailableError, UnknownModelError
from kvconductor.queries import Integers, Media, on_host
from kvconductor.registration import WorkerKey

if TYPE_CHECKING:
    from prometheus_client import Metric

    from kvconductor.client import AsyncClient, Client
    from kvconductor.conductor import Conductor

_log = logging.getLogger(__name__)

_Conductor = TypeVar("_Conductor", bound="Conductor | Client | AsyncClient")

# A conductor that has just restarted knows no model until the fleet is registered again.
_NO_ANSWER = (UnavailableError, UnknownModelError)
_SECS_BETWEEN_WARNINGS = 60


@dataclass(slots=True)
class _Candidate(Load):
    turn: int = 0
    """When it was last chosen."""


_turn_of = attrgetter("turn")


class _Router(Generic[_Conductor]):
    """All of a router but the call to its conductor."""

    def __init__(
        self,
        conductor: _Conductor,
        model: str,
        workers: Iterable[WorkerKey] = (),
        *,
        policy: str | Policy | Score = policies.DEFAULT,
        block_size: int | None = None,
        tenant_id: str = "default",
        lease_secs: float = 120.0,
        memory_secs: float = 5.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`workers` are the (instance id, DP rank) pairs to choose among, whether or not they match.

        A lease expires after `lease_secs` without a frame. A choice is remembered for `memory_secs`, and with
        `block_size` what is predicted from it is rounded down to whole blocks.
        """
        if not lease_secs > 0:
            raise InvalidInputError(f"lease_secs: must be positive, got {lease_secs}")
        if not memory_secs >= 0:
            raise InvalidInputError(f"memory_secs: must not be negative, got {memory_secs}")
        if block_size is not None and block_size < 1:
            raise InvalidInputError(f"block_size: must be positive, got {block_size}")
        self._conductor = conductor
        self._model = model
        self._policy = policies.resolve(policy)
        self._block_size = block_size
        self._tenant_id = tenant_id
        self._ledger = Ledger(lease_secs, clock)
        self._recent = RecentChoices(memory_secs)
        self._quiet_until = -math.inf
        self._turns = itertools.count()
        self._candidates: dict[WorkerKey, _Candidate] = {}
        # Two columns in the order of turns, so that the first of equal scores has waited longest.
        self._workers: list[WorkerKey] = []
        self._loads: list[_Candidate] = []
        self._departed: dict[WorkerKey, _Candidate] = {}
        self.set_workers(workers)

    def set_workers(self, workers: Iterable[WorkerKey]) -> None:
        """Replaces the candidates. A worker keeps its bookings, even if it is away for a while."""
        keys = dict.fromkeys(map(_worker_key, workers))
        with self._ledger.lock:
            known = self._departed | self._candidates
            self._candidates = {
                key: known.pop(key) if key in known else _Candidate(turn=next(self._turns)) for key in keys
            }
            self._departed = {key: load for key, load in known.items() if load.requests}
            self._workers = sorted(keys, key=lambda key: self._candidates[key].turn)
            self._loads = [self._candidates[key] for key in self._workers]

    def loads(self) -> dict[WorkerKey, Load]:
        """A copy of what is booked on each candidate."""
        with self._ledger.lock:
            self._ledger.expire(self._ledger.clock())
            return {
                key: Load(load.requests, load.active_tokens, load.queued_tokens)
                for key, load in self._candidates.items()
            }

    def stats(self) -> RouterStats:
        with self._ledger.lock:
            self._ledger.expire(self._ledger.clock())
            return replace(self._ledger.stats)

    def collect(self) -> Iterator[Metric]:
        """Makes the router a Prometheus collector: `registry.register(router)`."""
        return self.stats().metrics(model=self._model, tenant=self._tenant_id)

    def _query(self, prompt: bytes, identity: dict[str, Any]) -> Any:
        # An engine always computes the last token, so its hit is the match of the others.
        return self._conductor.query(
            self._model,
            memoryview(prompt).cast("I")[:-1],
            block_size=self._block_size,
            tenant_id=self._tenant_id,
            **identity,
        )

    def _warn(self, error: Exception) -> None:
        if (now := self._ledger.clock()) >= self._quiet_until:
            self._quiet_until = now + _SECS_BETWEEN_WARNINGS
            _log.warning("routing by load alone: %s", error)

    def _book(
        self, prompt: bytes, identity: str, matches: Matches | None, exclude: Collection[WorkerKey]
    ) -> Lease:
        length = len(prompt) // 4
        ledger = self._ledger
        with ledger.lock:
            now = ledger.clock()
            ledger.expire(now)
            workers, loads = self._workers, self._loads
            if exclude:
                workers = [worker for worker in workers if worker not in exclude]
                loads = [self._candidates[worker] for worker in workers]
            if not workers:
                raise UnavailableError(f"there is no worker to choose for {self._model}")

            remembered: dict[WorkerKey, int] = {}
            if matches is None:
                hits = [0] * len(workers)
            else:
                hits = matches.credited_tokens(workers, *self._policy.credits)
                for worker, shared in self._recent.shared_tokens(identity, prompt, now).items():
                    if worker in self._candidates and worker not in exclude:
                        usable = min(shared, length - 1)
                        remembered[worker] = usable = usable - usable % (self._block_size or 1)
                        at = bisect_left(loads, self._candidates[worker].turn, key=_turn_of)
                        hits[at] = max(hits[at], round(usable * self._policy.credits[0]))

            scores = self._policy.score(length, hits, loads)
            chosen = scores.index(min(scores))
            worker, load = workers[chosen], loads[chosen]
            self._move_last(load)
            if length:
                self._recent.add(identity, prompt, worker, now)
            ledger.stats.requests += 1
            ledger.stats.unanswered_requests += matches is None
            return Lease(
                ledger,
                worker,
                load,
                matches,
                prompt_tokens=length,
                queued_tokens=max(0, length - hits[chosen]),
                remembered_tokens=remembered.get(worker, 0),
            )

    def _move_last(self, load: _Candidate) -> None:
        at = bisect_left(self._loads, load.turn, key=_turn_of)
        self._workers.append(self._workers.pop(at))
        self._loads.append(self._loads.pop(at))
        load.turn = next(self._turns)


class Router(_Router["Conductor | Client"]):
    """Routes one model's requests through a `Conductor` or a `Client`. Thread-safe."""

    def route(
        self,
        token_ids: Integers,
        *,
        lora_name: str | None = None,
        cache_salt: str | None = None,
        media: Media | None = None,
        exclude: Collection[WorkerKey] = (),
    ) -> Lease:
        """Takes the whole prompt. `exclude` names workers that a retry should avoid."""
        prompt = pack_tokens(on_host(token_ids))
        identity = {"lora_name": lora_name, "cache_salt": cache_salt, "media": media}
        try:
            matches = self._query(prompt, identity)
        except _NO_ANSWER as error:
            matches = None
            self._warn(error)
        return self._book(prompt, repr(identity), matches, exclude)


class AsyncRouter(_Router["AsyncClient"]):
    """`Router` over an `AsyncClient`."""

    async def route(
        self,
        token_ids: Integers,
        *,
        lora_name: str | None = None,
        cache_salt: str | None = None,
        media: Media | None = None,
        exclude: Collection[WorkerKey] = (),
    ) -> Lease:
        """As `Router.route`. Nothing is booked if it is cancelled."""
        prompt = pack_tokens(on_host(token_ids))
        identity = {"lora_name": lora_name, "cache_salt": cache_salt, "media": media}
        try:
            matches = await self._query(prompt, identity)
        except _NO_ANSWER as error:
            matches = None
            self._warn(error)
        return self._book(prompt, repr(identity), matches, exclude)


def _worker_key(worker: object) -> WorkerKey:
    match worker:
        case [str(instance_id), int(dp_rank)]:
            return instance_id, dp_rank
    raise InvalidInputError(f"workers: expected (instance id, DP rank) pairs, got {worker!r}")
