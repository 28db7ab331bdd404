"""Keeps one replica's registrations equal to those in etcd, and etcd's equal to ours if it loses them."""

import contextlib
import functools
import itertools
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator

from kvconductor._common.periodic import Periodic
from kvconductor._common.registration import Registration, WorkerKey
from kvconductor._core import Index
from kvconductor.conductor import views
from kvconductor.conductor.changes import Change, EtcdVersion, Registered, Unregistered
from kvconductor.conductor.registry import Registry
from kvconductor.conductor.replication.etcd import LEASE_SECS, MOST_CHANGES_A_WRITE, STAMPED, Etcd
from kvconductor.conductor.replication.etcd_client import TIMEOUT_SECS
from kvconductor.conductor.replication.handover import take_over
from kvconductor.conductor.replication.offers import Offer, Span
from kvconductor.conductor.state import State
from kvconductor.errors import InvalidInputError, UnavailableError, UnknownInstanceError
from kvconductor.settings import Settings

_log = logging.getLogger(__name__)

_POLL_SECS = 0.25
_RENEW_SECS = LEASE_SECS / 6
_HANDOVER_PAUSE_SECS = 60  # between attempts of a replica that is answering queries
_ATTEMPTS = 10  # at a write that other replicas get in the way of
_WILDCARD_HOSTS = ("0.0.0.0", "::")


class Replica:
    """It tries to join before it returns, so that no query is answered from an empty index."""

    def __init__(self, settings: Settings, index: Index, registry: Registry, state: State) -> None:
        self.reachable = True
        self._settings = settings
        self._index = index
        self._registry = registry
        self._state = state
        self._etcd = Etcd(settings)
        self._lock = threading.Lock()  # over etcd and the registry together, so both see one order
        self._joined = False
        self._is_behind = True  # the copy of etcd has news that has not been applied
        self._renew_at = self._next_handover_at = 0.0
        with registry.standing_by():
            has_saved_state = state.load()
            self._missed: Span = (state.loaded_from, time.time())
            for registration in settings.registrations:
                self._check(registration)
            with contextlib.suppress(UnavailableError), self._turn():
                pass
        if has_saved_state:
            registry.readiness.start()
        if self._joined:
            self._keep_up()
        self._poller = Periodic("etcd", _POLL_SECS, self._keep_up)

    def close(self) -> None:
        self._poller.stop()
        with self._lock, contextlib.suppress(UnavailableError):
            self._etcd.withdraw()
        self._etcd.client.close()

    def add(self, registration: Registration) -> None:
        self._check(registration)
        with self._turn():
            self._check(registration)  # again, since others may have taken the room meanwhile
            is_saved = self._register(registration)
        self._refuse_unless(is_saved)

    def remove(self, key: WorkerKey) -> None:
        with self._turn():
            try:
                self._registry.check_known(key[0])
            except UnknownInstanceError:  # another replica may have just taken it
                self._follow()
                self._registry.check_known(key[0])
            is_saved = self._write(key, lambda stamp: _removal(key, stamp))
        self._refuse_unless(is_saved)

    def post_events(self, body: bytes) -> int:
        try:
            return self._state.post_events(body)
        except UnknownInstanceError:  # another replica may have just taken it
            if not self.reachable:
                raise
        with contextlib.suppress(UnavailableError), self._turn():
            self._follow()
        return self._state.post_events(body)

    @functools.cached_property
    def _url(self) -> str:
        settings = self._settings
        if settings.advertise_url:
            return settings.advertise_url.rstrip("/")
        host = self._etcd.client.local_address() if settings.host in _WILDCARD_HOSTS else settings.host
        return settings.url_at(host)

    def _check(self, registration: Registration) -> None:
        if registration.bind:
            raise InvalidInputError("bind: a publisher connects to one address, so replicas cannot share it")
        self._registry.check(registration)

    def _refuse_unless(self, is_saved: bool) -> None:
        if not is_saved:
            why = self._state.health()["saving_error"]
            raise UnavailableError(f"{why}; the change is made, but may be lost if etcd loses its data")

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        # Waiting ends with etcd's first failure, or each queued request would wait for a time-out of its own.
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
            if not self._registry.readiness.reached():
                return
            own = Offer.of(self._index, self._registry.members, self._missed)
            renew = time.monotonic() >= self._renew_at
            self._etcd.announce(self._url, own, renew=renew)
            if renew:
                self._renew_at = time.monotonic() + _RENEW_SECS
                self._take_over_if_better(own)

    def _take_over_if_better(self, own: Offer) -> None:
        """For a replica that started without the peer that had the blocks, as happens on a new etcd."""
        better = {url: offer for url, offer in self._peers().items() if offer.beats(own)}
        if better and time.monotonic() >= self._next_handover_at:
            self._next_handover_at = time.monotonic() + _HANDOVER_PAUSE_SECS
            if max(offer.least_blocks for offer in better.values()) > self._blocks() and self._take_over(
                better
            ):
                self._next_handover_at = 0

    def _blocks(self) -> int:
        """With those that are not reported now."""
        rows = views.members(self._index, self._registry.members.all())
        return sum(sum(row["blocks"].values()) + row["unconfirmed_blocks"] for row in rows)

    def _join(self) -> None:
        self._follow()
        if peers := self._peers():
            saved_at, blocks = self._state.loaded_from, self._blocks()
            better = {url: offer for url, offer in peers.items() if offer.beats_saved_state(saved_at, blocks)}
            if not (better and self._take_over(better)):
                for url in peers.keys() - better.keys():
                    self._registry.forget_fed_blocks(peers[url].fed)  # we have missed those events
        for registration in self._settings.registrations:
            self._register(registration)
        self._joined = True
        self._registry.readiness.start()

    def _peers(self) -> dict[str, Offer]:
        return {url: offer for url, offer in self._etcd.replicas().items() if url != self._url}

    def _take_over(self, peers: dict[str, Offer]) -> bool:
        shuffled = random.sample(list(peers), len(peers))
        fullest_first = sorted(shuffled, key=lambda url: -peers[url].least_blocks)
        if url := take_over(self._settings, self._registry, self._state, fullest_first):
            self._missed = peers[url].missed
        self._etcd.forget()  # the peer may have been behind etcd
        self._follow()
        return url is not None

    def _register(self, registration: Registration) -> bool:
        return self._write(registration.key, lambda stamp: Registered(registration=registration, stamp=stamp))

    def _write(self, key: WorkerKey, change_at: Callable[[int], Registered | Unregistered]) -> bool:
        """Makes a change in etcd and here. Says whether the state directory has it too."""
        for attempt in range(_ATTEMPTS):
            if attempt or self._is_behind or not self.reachable:
                self._follow()
            change = change_at(self._state.stamps.next_for(key))
            try:
                revision = self._etcd.write([change])
            except UnavailableError as error:
                raise UnavailableError(f"{error}; the change may yet apply") from None
            if revision is not None:
                # It never falls here, or an etcd that was just restored from a backup would go unnoticed.
                revision = max(revision, self._state.stamps.etcd.revision)
                version = EtcdVersion(generation=self._etcd.version.generation, revision=revision)
                return self._state.accept([change, version])
        raise UnavailableError("other replicas keep changing this worker")

    def _follow(self) -> None:
        self._is_behind |= self._etcd.refresh()
        if self._etcd_has_lost_data():
            self._is_behind = True
            self._refill()
        if not self._is_behind:
            return
        etcd, stamps, own = self._etcd, self._state.stamps, self._registry.registrations()
        # A worker that was unregistered and registered again since the last look loses its blocks too.
        removals = {key: each for key, each in etcd.removals.items() if each.stamp > stamps.of(key)}
        for key in own.keys() - etcd.registrations.keys() - removals.keys():
            removals[key] = _removal(key, stamps.of(key) + 1)
        changes: list[Change] = [*removals.values()]
        for key, wanted in etcd.registrations.items():
            if key in removals or wanted.stamp != stamps.of(key) or wanted.registration != own.get(key):
                changes.append(wanted)
        if changes or etcd.version != stamps.etcd:
            self._state.accept([*changes, etcd.version])
        for member in self._registry.members.all():
            member.restored = False  # etcd has confirmed it
        etcd.removals.clear()
        self._is_behind = False

    def _etcd_has_lost_data(self) -> bool:
        """It is new, or was wiped, or was restored from a backup."""
        followed, current = self._state.stamps.etcd, self._etcd.version
        if current.generation is None:
            return True
        if followed.generation is None:
            # An earlier release did not save the generation, and takes etcd's own for the one it followed.
            return current.generation.startswith(STAMPED)
        return current.generation != followed.generation or current.revision < followed.revision

    def _refill(self) -> None:
        """Gives etcd each of our registrations and removals, unless it has a later change of that worker."""
        etcd = self._etcd
        if etcd.version.generation in (None, self._state.stamps.etcd.generation):
            etcd.begin_generation()
        etcd.forget()
        for _ in range(_ATTEMPTS):
            etcd.refresh()
            batches = itertools.batched(self._later_than_etcds(), MOST_CHANGES_A_WRITE, strict=False)
            if etcd.version.generation is not None and all(etcd.write(batch) for batch in batches):
                self._renew_at = 0  # the lease has gone too
                return
        raise UnavailableError("etcd is unavailable (it is being filled again)")

    def _later_than_etcds(self) -> list[Registered | Unregistered]:
        etcd, stamps = self._etcd, self._state.stamps
        ours: list[Registered | Unregistered] = [
            *(
                Registered(registration=each, stamp=stamps.of(key))
                for key, each in self._registry.registrations().items()
            ),
            *(_removal(key, stamp) for key, stamp in stamps.removed.items()),
        ]
        theirs = etcd.removals | etcd.registrations
        return [each for each in ours if each.key not in theirs or each.stamp > theirs[each.key].stamp]


def _removal(key: WorkerKey, stamp: int) -> Unregistered:
    return Unregistered(instance_id=key[0], dp_rank=key[1], stamp=stamp)
