"""Keeps a conductor's registrations equal to a coordinator's fleet."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from kvconductor._common.registration import Registration, WorkerKey
from kvconductor.config.models import ConductorConfig
from kvconductor.coordinator.instances import Instance, registrations_for
from kvconductor.errors import InvalidInputError, UnavailableError, UnknownInstanceError

if TYPE_CHECKING:
    from kvconductor.client import Client
    from kvconductor.conductor import Conductor

_log = logging.getLogger(__name__)

# A conductor that restores an older snapshot brings back what has been unregistered since.
_REMEMBERED_REMOVALS = 16_384


@dataclass
class Reconciliation:
    """What one pass changed, and what it has to try again."""

    registered: list[WorkerKey] = field(default_factory=list)
    unregistered: list[WorkerKey] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


class FleetRegistrar:
    """Registers a fleet and its pools, and repairs them every `config.re_register_interval_sec`.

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
        self._removed: dict[WorkerKey, Registration] = {}
        self._closing = threading.Event()
        self._timer = threading.Thread(
            target=self._repair_periodically, name="kvconductor-fleet", daemon=True
        )
        if config.re_register_interval_sec > 0:
            self._timer.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closing.set()
        if self._timer.is_alive():
            self._timer.join()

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
                self._repair(_listed(self._conductor.workers()), outcome)
            except UnavailableError as error:
                outcome.failures.append(str(error))
        if outcome.failures:
            _log.warning(
                "%d registration changes failed; first: %s", len(outcome.failures), outcome.failures[0]
            )
        return outcome

    def _repair(self, listed: Mapping[WorkerKey, tuple[object, ...]], outcome: Reconciliation) -> None:
        def attempt(
            change: Callable[[Registration], None], what: Registration, done: list[WorkerKey]
        ) -> None:
            try:
                change(what)
            except InvalidInputError as error:
                outcome.failures.append(f"{what.instance_id} rank {what.dp_rank}: {error}")
            else:
                done.append(what.key)

        revived = {key: old for key, old in self._removed.items() if listed.get(key) == _as_listed(old)}
        for key, surplus in (revived | self._owned).items():
            if key not in self._wanted:
                attempt(self._unregister, surplus, outcome.unregistered)
        for key, wanted in self._wanted.items():
            if self._acknowledged.get(key) != wanted or listed.get(key) != _as_listed(wanted):
                attempt(self._register, wanted, outcome.registered)

    def _register(self, registration: Registration) -> None:
        key = registration.key
        # Owned from before the call, since one that times out may still have been carried out.
        self._owned[key] = registration
        self._conductor.register(**registration.model_dump())
        self._acknowledged[key] = registration

    def _unregister(self, registration: Registration) -> None:
        key = registration.key
        with suppress(UnknownInstanceError):
            self._conductor.unregister(*key)
        self._owned.pop(key, None)
        self._acknowledged.pop(key, None)
        self._removed[key] = registration
        if len(self._removed) > _REMEMBERED_REMOVALS:
            del self._removed[next(iter(self._removed))]

    def _repair_periodically(self) -> None:
        while not self._closing.wait(self._config.re_register_interval_sec):
            try:
                self.reconcile()
            except Exception:
                _log.exception("reconciling the fleet failed; it will be tried again")


def _listed(body: Mapping[str, Any]) -> dict[WorkerKey, tuple[object, ...]]:
    return {
        (instance["instance_id"], entry["dp_rank"]): (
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


def _as_listed(registration: Registration) -> tuple[object, ...]:
    return (
        registration.model,
        registration.tenant_id,
        registration.block_size,
        registration.engine_type,
        registration.urls_by_tier,
        registration.replay_endpoint,
    )
