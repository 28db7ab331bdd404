"""Chooses a worker for a prompt and books it, in one step."""

import contextlib
import logging
import math
import random
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from copy import replace
from typing import TYPE_CHECKING, Any

from kvconductor._common.arguments import Integers, Media, on_host, unpacked
from kvconductor._common.prompt import Prompt
from kvconductor._common.registration import MAX_U32, WorkerKey
from kvconductor._core import Candidates, Load, Matches, pack_tokens
from kvconductor.coordinator import policies
from kvconductor.coordinator.health import States, WorkerHealth
from kvconductor.coordinator.leases import Bookings, Extent, Lease
from kvconductor.coordinator.policies import Policy, Score
from kvconductor.coordinator.stats import RouterStats, WorkerStats
from kvconductor.errors import InvalidInputError, UnavailableError, UnknownModelError

if TYPE_CHECKING:
    from prometheus_client import Metric

    from kvconductor.client import AsyncClient, Client
    from kvconductor.conductor import Conductor

_log = logging.getLogger(__name__)

# A conductor that has just restarted knows no model until the fleet is registered again.
_NO_ANSWER = (UnavailableError, UnknownModelError)
_TOLERATING_NO_ANSWER = contextlib.suppress(*_NO_ANSWER)
_SECS_BETWEEN_WARNINGS = 60
# How old a remote conductor's list of workers may get. An embedded one is asked for every request.
_STATES_SECS = 0.5

# An alias is evaluated on use, so neither the clients nor the conductor are imported for these.
type _Blocking = Conductor | Client
type _Awaited = AsyncClient


class _Request:
    """The arguments of `route`, checked."""

    __slots__ = ("cache_salt", "excluded", "extent", "length", "lora_name", "media", "only", "packed")

    def __init__(
        self,
        token_ids: Integers | None,
        lora_name: str | None,
        cache_salt: str | None,
        media: Media | None,
        exclude: Collection[WorkerKey],
        worker: WorkerKey | None,
        prompt_tokens: int,
    ) -> None:
        self.extent: Extent = "whole"
        if token_ids is None:
            token_ids, self.extent = [], "none"
        elif type(token_ids) is Prompt:
            token_ids, lora_name, cache_salt, is_whole = unpacked(token_ids, lora_name, cache_salt, True)
            self.extent = "whole" if is_whole else "start"
        self.packed = pack_tokens(token_ids if type(token_ids) is list else on_host(token_ids))
        self.length = len(self.packed) // 4
        if self.extent != "whole":
            self.length = max(self.length, _count("prompt_tokens", prompt_tokens))
        self.lora_name, self.cache_salt, self.media = lora_name, cache_salt, media
        self.excluded = _worker_keys("exclude", exclude) if exclude else ()
        self.only = None if worker is None else _worker_keys("worker", [worker])[0]

    def for_core(self) -> tuple[bytes, int, bool, str]:
        identity = ""
        if self.lora_name or self.cache_salt or self.media:
            identity = repr((self.lora_name or None, self.cache_salt or None, self.media or None))
        return self.packed, self.length, self.extent == "whole", identity


class _Router[C: _Blocking | _Awaited]:
    """All of a router but the calls to its conductor."""

    def __init__(
        self,
        conductor: C,
        model: str,
        workers: Iterable[WorkerKey] | None = None,
        *,
        policy: str | Policy | Score = policies.DEFAULT,
        block_size: int | None = None,
        tenant_id: str = "default",
        lease_secs: float = 120.0,
        memory_secs: float = 5.0,
        clock: Callable[[], float] = time.monotonic,
        seed: int | None = None,
    ) -> None:
        """`workers` are the (instance id, DP rank) pairs to choose among; by default, the registered ones.

        A lease expires after `lease_secs` without a frame. A choice counts as a hit for `memory_secs`, and
        with `block_size` such a hit is rounded down to whole blocks. `seed` fixes the order of first ties.
        """
        if not lease_secs > 0:
            raise InvalidInputError(f"lease_secs: must be positive, got {lease_secs}")
        if not memory_secs >= 0:
            raise InvalidInputError(f"memory_secs: must not be negative, got {memory_secs}")
        if block_size is not None and not 0 < block_size <= MAX_U32:
            raise InvalidInputError(f"block_size: must be from 1 to {MAX_U32}, got {block_size}")
        self._conductor = conductor
        self._is_embedded = hasattr(conductor, "index")
        self._model = model
        self._policy = policies.resolve(policy)
        self._tenant_id = tenant_id
        starts_as_listed = seed is None and policy != policies.DEFAULT
        candidates = Candidates(
            random.Random(seed).getrandbits(64), starts_as_listed, memory_secs, block_size or 0
        )
        self._bookings = Bookings(candidates, model, lease_secs, clock)
        self._health = self._bookings.health
        self._states_until = self._quiet_until = -math.inf
        self._has_warned = False
        self.set_workers(workers)

    def set_workers(self, workers: Iterable[WorkerKey] | None) -> None:
        """Replaces the candidates; None follows the registered ones. One that returns keeps its bookings."""
        keys = None if workers is None else _worker_keys("workers", workers)
        with self._bookings.lock:
            self._health.name_workers(keys, self._bookings.clock())

    def report_load(self, worker: WorkerKey, *, running: int, waiting: int) -> None:
        """Takes an engine's own count of its requests. What exceeds the bookings counts as load too."""
        [key] = _worker_keys("worker", [worker])
        counts = _count("running", running), _count("waiting", waiting)
        with self._up_to_date() as now:
            self._bookings.candidates.report(key, *counts, now)

    def loads(self) -> dict[WorkerKey, Load]:
        """A copy of each candidate's load, as the policy sees it."""
        with self._up_to_date() as now:
            return self._bookings.candidates.loads(now)

    def health(self) -> dict[WorkerKey, WorkerHealth]:
        """Whether each candidate is up, left out because it is failing, or down by its event stream."""
        with self._up_to_date() as now:
            return {key: worker.health(now) for key, worker in self._health.workers.items()}

    def stats(self) -> RouterStats:
        with self._up_to_date():
            return replace(self._bookings.stats)

    def worker_stats(self) -> dict[WorkerKey, WorkerStats]:
        """Each candidate's totals since it became one."""
        with self._up_to_date():
            return {key: replace(worker.stats) for key, worker in self._health.workers.items()}

    def collect(self) -> Iterator[Metric]:
        """Makes the router a Prometheus collector: `registry.register(router)`."""
        return self.stats().metrics(model=self._model, tenant=self._tenant_id)

    @contextlib.contextmanager
    def _up_to_date(self) -> Iterator[float]:
        """Holds the lock, and gives the time."""
        if self._is_embedded:
            with _TOLERATING_NO_ANSWER:
                self._take_states(self._ask_states())
        with self._bookings.lock:
            yield self._bookings.catch_up()

    def _ask(self, request: _Request) -> Any:
        # The router's own `block_size` stays out of this: a wrong one would round the answer down.
        return self._conductor.query(
            self._model,
            memoryview(request.packed).cast("I"),
            lora_name=request.lora_name,
            cache_salt=request.cache_salt,
            media=request.media,
            tenant_id=self._tenant_id,
            predict=request.extent == "whole",
        )

    def _ask_states(self) -> Any:
        return self._conductor.worker_states(self._model, tenant_id=self._tenant_id)

    def _are_states_due(self) -> bool:
        """If they are, the caller is the one to ask. This goes by real time, not by the router's `clock`."""
        if (now := time.monotonic()) < self._states_until and self._health.workers:
            return False
        self._states_until = now + _STATES_SECS
        return True

    def _take_states(self, states: States) -> None:
        # A server that has just restarted knows no worker until the fleet is registered again.
        if states is not self._health.states and (states or self._is_embedded or not self._health.states):
            with self._bookings.lock:
                self._health.set_states(states, self._bookings.clock())

    def _warn(self, error: Exception) -> None:
        if (now := self._bookings.clock()) >= self._quiet_until:
            self._quiet_until, self._has_warned = now + _SECS_BETWEEN_WARNINGS, True
            _log.warning("routing by load and past choices alone: %s", error)

    def _book(self, request: _Request, matches: Matches | None) -> Lease:
        bookings = self._bookings
        with bookings.lock:
            now = bookings.catch_up()
            choice = bookings.candidates.choose(
                self._policy, request.for_core(), matches, request.only, request.excluded, now
            )
            if choice is None:
                which = "" if request.only is None else f" {request.only}"
                raise UnavailableError(f"there is no worker{which} to choose for {self._model}")
            if matches is None:
                bookings.stats.unanswered_requests += request.extent != "none"
            elif self._has_warned:
                self._has_warned = False
                _log.info("the conductor answers for %s again", self._model)
            return Lease(bookings, choice, matches, request.length, request.extent, now)


class Router(_Router[_Blocking]):
    """Routes one model's requests through a `Conductor` or a `Client`. Thread-safe."""

    def route(
        self,
        token_ids: Integers | Prompt | None,
        *,
        lora_name: str | None = None,
        cache_salt: str | None = None,
        media: Media | None = None,
        exclude: Collection[WorkerKey] = (),
        worker: WorkerKey | None = None,
        prompt_tokens: int = 0,
    ) -> Lease:
        """Takes the whole prompt, or None to go by load. `exclude` names workers that a retry should avoid.

        `worker` leaves no choice. `prompt_tokens` estimates the length of a prompt that is None or partial.
        """
        request = _Request(token_ids, lora_name, cache_salt, media, exclude, worker, prompt_tokens)
        if self._is_embedded or self._are_states_due():
            with _TOLERATING_NO_ANSWER:
                self._take_states(self._ask_states())
        matches = None
        try:
            if token_ids is not None:
                matches = self._ask(request)
        except _NO_ANSWER as error:
            self._warn(error)
        return self._book(request, matches)


class AsyncRouter(_Router[_Awaited]):
    """`Router` over an `AsyncClient`."""

    async def route(
        self,
        token_ids: Integers | Prompt | None,
        *,
        lora_name: str | None = None,
        cache_salt: str | None = None,
        media: Media | None = None,
        exclude: Collection[WorkerKey] = (),
        worker: WorkerKey | None = None,
        prompt_tokens: int = 0,
    ) -> Lease:
        """As `Router.route`. Nothing is booked if it is cancelled."""
        request = _Request(token_ids, lora_name, cache_salt, media, exclude, worker, prompt_tokens)
        if self._are_states_due():
            with _TOLERATING_NO_ANSWER:
                self._take_states(await self._ask_states())
        matches = None
        try:
            if token_ids is not None:
                matches = await self._ask(request)
        except _NO_ANSWER as error:
            self._warn(error)
        return self._book(request, matches)


def _count(field: str, value: float) -> int:
    """Takes floats too, since that is how Prometheus gives an engine's counts."""
    if not (isinstance(value, int | float) and 0 <= value <= MAX_U32):
        raise InvalidInputError(f"{field}: expected a count, got {value!r}")
    return int(value)


def _worker_keys(field: str, workers: Iterable[object]) -> list[WorkerKey]:
    keys = []
    for worker in workers:
        match worker:
            case [str(instance_id), int(dp_rank)] if 0 <= dp_rank <= MAX_U32:
                keys.append((instance_id, dp_rank))
            case _:
                raise InvalidInputError(f"{field}: expected (instance id, DP rank) pairs, got {worker!r}")
    return keys
