"""Keeps a conductor's registrations equal to a coordinator's fleet."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from kvconductor._common.periodic import Periodic
from kvconductor._common.registration import Registration, WorkerKey
from kvconductor.config.models import ConductorConfig
from kvconductor.coordinator.instances import Instance, registrations_for
from kvconductor.errors import InvalidInputError, UnavailableError, UnknownInstanceError

if TYPE_CHECKING:
    from kvconductor.client import Client
    from kvconductor.conductor import Conductor

_log = logging.getLogger(__name__)

# A conductor that restores an older snapshot brings back former registrations. So many are remembered.
_MOST_FORMER = 16_384
_REPAIR_SECS = 10


class _Identity(NamedTuple):
    """Enough of a registration to tell it from somebody else's of the same name."""

    key: WorkerKey
    model: str
    tenant_id: str
    urls: frozenset[str]


class _Listing(NamedTuple):
    """A registration as `/workers` shows it."""

    model: str
    tenant_id: str
    block_size: int
    engine_type: str
    urls_by_tier: Mapping[str, str]
    replay_endpoint: str | None

    @classmethod
    def of(cls, registration: Registration) -> Self:
        return cls._make(getattr(registration, name) for name in cls._fields)

    def identity(self, key: WorkerKey) -> _Identity:
        return _Identity(key, self.model, self.tenant_id, frozenset(self.urls_by_tier.values()))


@dataclass
class Reconciliation:
    """What one pass changed, and what it has to try again."""

    registered: list[WorkerKey] = field(default_factory=list)
    unregistered: list[WorkerKey] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


class FleetRegistrar:
    """Registers a fleet and its pools, and repairs them every ten seconds.

    A config that gives `re_register_interval_sec` changes that, and turns it off with 0.
    It never touches a registration that it did not make. Closing it leaves the fleet registered.
    """

    def __init__(
        self, conductor: Conductor | Client, config: ConductorConfig, *, tenant_id: str = "default"
    ) -> None:
        self._conductor = conductor
        self._config = config
        self._tenant_id = tenant_id
        self._lock = threading.RLock()
        self._wanted: dict[WorkerKey, Registration] = {}
        self._owned: dict[WorkerKey, Registration] = {}
        self._acknowledged: dict[WorkerKey, Registration] = {}
        self._former: dict[_Identity, None] = {}
        self._last_failures: list[str] = []
        is_told = "re_register_interval_sec" in config.model_fields_set
        interval_secs = config.re_register_interval_sec if is_told else _REPAIR_SECS
        self._timer = Periodic("fleet", interval_secs, self.reconcile) if interval_secs > 0 else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._timer:
            self._timer.stop()

    def update(self, instances: Iterable[Instance]) -> Reconciliation:
        """Takes the whole fleet as it is now, and reconciles."""
        registrations = registrations_for(self._config, instances, tenant_id=self._tenant_id)
        with self._lock:
            # A central pool outlives the engines, and could not send its blocks again.
            pools = [wanted for wanted in self._wanted.values() if wanted.role == "central_pool"]
            self._wanted = {wanted.key: wanted for wanted in pools + registrations}
            return self.reconcile()

    def reconcile(self) -> Reconciliation:
        """One pass. What the conductor refuses or misses is reported, logged and left to the next pass."""
        outcome = Reconciliation()
        with self._lock:
            try:
                self._repair(outcome)
            except UnavailableError as error:
                outcome.failures.append(str(error))
            is_news, self._last_failures = outcome.failures != self._last_failures, outcome.failures
        if outcome.failures and is_news:
            _log.warning(
                "%d registration changes failed; first: %s", len(outcome.failures), outcome.failures[0]
            )
        return outcome

    def _repair(self, outcome: Reconciliation) -> None:
        def attempt(change: Callable[[WorkerKey], None], key: WorkerKey, done: list[WorkerKey]) -> None:
            try:
                change(key)
            except InvalidInputError as error:
                outcome.failures.append(f"{key[0]} rank {key[1]}: {error}")
            else:
                done.append(key)

        listed = _listed(self._conductor.workers())
        self._keep_pool_models(listed)
        for key in [*self._revived(listed), *self._owned]:
            if key not in self._wanted:
                attempt(self._unregister, key, outcome.unregistered)
        for key, wanted in self._wanted.items():
            if self._acknowledged.get(key) != wanted or listed.get(key) != _Listing.of(wanted):
                attempt(self._register, key, outcome.registered)

    def _keep_pool_models(self, listed: Mapping[WorkerKey, _Listing]) -> None:
        """Under another model a pool would lose its blocks, so it moves only once nobody can use them."""
        serving = {wanted.model for wanted in self._wanted.values() if wanted.role == "worker"}
        for key, pool in self._wanted.items():
            if pool.role == "central_pool" and (present := self._acknowledged.get(key) or listed.get(key)):
                earlier = {each.model for each in self._owned.values()}
                earlier |= {each.model for each in listed.values()}
                if not serving or serving & earlier:
                    self._wanted[key] = pool.model_copy(update={"model": present.model})

    def _revived(self, listed: Mapping[WorkerKey, _Listing]) -> list[WorkerKey]:
        """What this registrar has removed, and a conductor that restored an older snapshot has again."""
        removed = [
            made for made in self._former if made.key not in self._wanted and made.key not in self._owned
        ]
        if not removed:
            return []
        present = {key: listing.identity(key) for key, listing in listed.items()}
        # `/workers` leaves out a restored worker until it connects, which a removed one never will.
        for stream in self._conductor.streams():
            key = stream["instance_id"], stream["dp_rank"]
            urls = present[key].urls if key in present else frozenset()
            present[key] = _Identity(
                key, stream["model_name"], stream["tenant_id"], urls | {stream["endpoint"]}
            )
        return [made.key for made in removed if present.get(made.key) == made]

    def _register(self, key: WorkerKey) -> None:
        if self._owned.get(key) != self._wanted[key]:
            self._disown(key)
        # Owned from before the call, since one that times out may still have been carried out.
        self._owned[key] = registration = self._wanted[key]
        self._conductor.register(**registration.model_dump())
        self._acknowledged[key] = registration

    def _unregister(self, key: WorkerKey) -> None:
        with suppress(UnknownInstanceError):
            self._conductor.unregister(*key)
        self._disown(key)
        self._acknowledged.pop(key, None)

    def _disown(self, key: WorkerKey) -> None:
        if (old := self._owned.pop(key, None)) is not None:
            self._former[_Listing.of(old).identity(key)] = None
            if len(self._former) > _MOST_FORMER:
                del self._former[next(iter(self._former))]


def _listed(body: Mapping[str, Any]) -> dict[WorkerKey, _Listing]:
    return {
        (instance["instance_id"], entry["dp_rank"]): _Listing(
            instance["model_name"],
            instance["tenant_id"],
            instance["block_size"],
            entry["engine_type"],
            entry["medium_endpoints"],
            entry["replay_endpoint"],
        )
        for instance in body["workers"]
        for entry in instance["endpoints"].values()
    }
