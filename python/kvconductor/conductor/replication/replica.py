"""Keeps one replica's registrations equal to those in etcd."""

import contextlib
import functools
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator

from kvconductor._common.periodic import Periodic
from kvconductor._common.registration import Registration, WorkerKey
from kvconductor.conductor.registry import Registry
from kvconductor.conductor.replication.etcd import LEASE_SECS, TIMEOUT_SECS, Etcd, Version
from kvconductor.conductor.replication.handover import take_over
from kvconductor.errors import InvalidInputError, UnavailableError
from kvconductor.settings import Settings

_log = logging.getLogger(__name__)

_POLL_SECS = 0.25
_WILDCARD_HOSTS = ("0.0.0.0", "::")


class Group:
    """It tries to join before it returns, so that no query is answered from an empty index."""

    def __init__(self, settings: Settings, registry: Registry, load_saved: Callable[[], bool]) -> None:
        self._settings = settings
        self._registry = registry
        self._etcd = Etcd(settings)
        self._lock = threading.Lock()  # over etcd and the registry together, so both see one order
        self._joined = False
        self.reachable = True
        self._followed: Version | None = None
        self._parsed: dict[bytes, Registration | None] = {}
        self._announce_at = 0.0
        for registration in settings.registrations:
            self._check(registration)
        self._load_saved = functools.cache(load_saved)
        self._keep_up()
        if not self._joined and self._load_saved():
            registry.readiness.start()
        self._poller = Periodic("etcd", _POLL_SECS, self._keep_up)

    def close(self) -> None:
        self._poller.stop()
        with self._lock, contextlib.suppress(UnavailableError):
            self._etcd.withdraw()
        self._etcd.close()

    def add(self, registration: Registration) -> None:
        self._check(registration)
        with self._turn():
            self._etcd.write({registration.key: registration})
            self._registry.loop.call(lambda: self._registry.add(registration))

    def remove(self, key: WorkerKey) -> None:
        with self._turn():
            if not self._registry.members.of(key[0]):  # another replica may have just taken it
                self._follow()
            if self._registry.members.of(key[0]):
                self._etcd.write({key: None})
            self._registry.loop.call(lambda: self._registry.remove(*key))

    @functools.cached_property
    def _url(self) -> str:
        settings = self._settings
        if settings.advertise_url:
            return settings.advertise_url.rstrip("/")
        host = self._etcd.local_address() if settings.host in _WILDCARD_HOSTS else settings.host
        return settings.url_at(host)

    def _check(self, registration: Registration) -> None:
        if registration.bind:
            raise InvalidInputError("bind: a publisher connects to one address, so replicas cannot share it")
        self._registry.loop.call(lambda: self._registry.check(registration))

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        # Or requests would queue up, each to wait for a time-out of its own.
        while not self._lock.acquire(timeout=TIMEOUT_SECS):
            if not self.reachable:
                raise UnavailableError("etcd is unavailable")
        try:
            if not self._joined:
                self._join()
            yield
        except UnavailableError as error:
            if self.reachable:
                _log.warning("%s; queries go on, and registration changes are refused", error)
            self.reachable = False
            raise
        else:
            if not self.reachable:
                _log.info("etcd is back")
            self.reachable = True
        finally:
            self._lock.release()

    def _keep_up(self) -> None:
        with contextlib.suppress(UnavailableError), self._turn():
            self._follow()
            if time.monotonic() >= self._announce_at and self._registry.readiness.reached():
                self._etcd.announce(self._url)
                self._announce_at = time.monotonic() + LEASE_SECS / 3

    def _join(self) -> None:
        peers = [url for url in self._etcd.replicas() if url != self._url]
        random.shuffle(peers)
        if not (peers and take_over(self._settings, self._registry, peers, list(self._read().values()))):
            self._load_saved()
        self._followed = None
        self._follow()
        for registration in self._settings.registrations:
            self._etcd.write({registration.key: registration})
        self._follow()
        self._joined = True
        self._registry.readiness.start()

    def _follow(self) -> None:
        version = self._etcd.version()
        if version == self._followed:
            return
        # A new etcd, or one that has lost its data, must not empty the fleet, whoever wrote to it first.
        if version.generation is None or version.generation != (self._followed or version).generation:
            version = self._refill()
        wanted, local = self._read(), self._local()
        if version.generation is None or self._etcd.version().generation != version.generation:
            raise UnavailableError("etcd is unavailable (it has just lost its data)")
        for key, registration in wanted.items():
            member = self._registry.members.registered(registration)
            if member is None or member.restored or member.registration != registration:
                try:
                    self._registry.loop.call(functools.partial(self._registry.add, registration))
                except InvalidInputError as error:
                    _log.error("%r rank %d is in etcd, but is not followed here: %s", *key, error)
        for key in local.keys() - wanted.keys():
            self._registry.loop.call(functools.partial(self._registry.remove, *key))
        self._followed = version

    def _refill(self) -> Version:
        self._etcd.found()
        version, present = self._etcd.version(), self._read()
        for key, registration in self._local().items():
            if key not in present:
                self._etcd.write({key: registration})
        return version

    def _local(self) -> dict[WorkerKey, Registration]:
        members = self._registry.members.all()
        return {member.registration.key: member.registration for member in members if not member.implicit}

    def _read(self) -> dict[WorkerKey, Registration]:
        known = self._parsed
        self._parsed = {
            text: known[text] if text in known else _parse(text) for text in self._etcd.registrations()
        }
        return {registration.key: registration for registration in self._parsed.values() if registration}


def _parse(text: bytes) -> Registration | None:
    try:
        return Registration.parse(text)
    except InvalidInputError as error:
        _log.error("a registration in etcd is unreadable: %s", error)
        return None
