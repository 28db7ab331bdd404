"""Chooses a worker for a prompt and books it, in one step."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kvconductor._common.arguments import Integers, Media, on_host
from kvconductor._common.registration import MAX_U32, WorkerKey
from kvconductor._core import Load, Matches, pack_tokens
from kvconductor.coordinator import policies
from kvconductor.coordinator.leases import Lease, Ledger
from kvconductor.coordinator.policies import Policy, Score
from kvconductor.coordinator.recent import RecentChoices
from kvconductor.coordinator.stats import RouterStats
from kvconductor.errors import InvalidInputError, UnavailableError, UnknownModelError

if TYPE_CHECKING:
    from prometheus_client import Metric

    from kvconductor.client import AsyncClient, Client
    from kvconductor.conductor import Conductor

_log = logging.getLogger(__name__)


# A conductor that has just restarted knows no model until the fleet is registered again.
_NO_ANSWER = (UnavailableError, UnknownModelError)
_SECS_BETWEEN_WARNINGS = 60


# An alias is evaluated on use, so neither the clients nor the conductor are imported for these.
type _Blocking = Conductor | Client
type _Awaited = AsyncClient


class _Router[C: _Blocking | _Awaited]:
    """All of a router but the call to its conductor."""

    def __init__(
        self,
        conductor: C,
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
        self.set_workers(workers)

    def set_workers(self, workers: Iterable[WorkerKey]) -> None:
        """Replaces the candidates. A worker keeps its bookings, even if it is away for a while."""
        keys = _worker_keys("workers", workers)
        with self._ledger.lock:
            self._ledger.candidates.replace(keys)

    def loads(self) -> dict[WorkerKey, Load]:
        """A copy of what is booked on each candidate."""
        with self._ledger.lock:
            self._ledger.expire(self._ledger.clock())
            return self._ledger.candidates.loads()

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
        length, ledger, excluded = len(prompt) // 4, self._ledger, _worker_keys("exclude", exclude)
        with ledger.lock:
            now = ledger.clock()
            ledger.expire(now)
            remembered: dict[WorkerKey, int] = {}
            if matches is not None:
                for worker, shared in self._recent.shared_tokens(identity, prompt, now).items():
                    usable = min(shared, length - 1)
                    remembered[worker] = usable - usable % (self._block_size or 1)
            choice = ledger.candidates.choose(self._policy, length, matches, [*remembered.items()], excluded)
            if choice is None:
                raise UnavailableError(f"there is no worker to choose for {self._model}")
            worker, hit = choice
            if length:
                self._recent.add(identity, prompt, worker, now)
            ledger.stats.requests += 1
            ledger.stats.unanswered_requests += matches is None
            return Lease(
                ledger,
                worker,
                matches,
                prompt_tokens=length,
                queued_tokens=max(0, length - hit),
                remembered_tokens=remembered.get(worker, 0),
            )


class Router(_Router[_Blocking]):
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


class AsyncRouter(_Router[_Awaited]):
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


def _worker_keys(field: str, workers: Iterable[object]) -> list[WorkerKey]:
    keys = []
    for worker in workers:
        match worker:
            case [str(instance_id), int(dp_rank)] if 0 <= dp_rank <= MAX_U32:
                keys.append((instance_id, dp_rank))
            case _:
                raise InvalidInputError(f"{field}: expected (instance id, DP rank) pairs, got {worker!r}")
    return keys
