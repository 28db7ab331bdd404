"""Spares queries the wait for a replica that keeps failing."""

import contextlib
import logging
import threading
import time

from kvconductor.client.address import Address, Request
from kvconductor.client.connections import exchange_once

log = logging.getLogger(__name__)

_PROBE_EVERY_SECS = 0.25
_PROBE_TIMEOUT_SECS = 0.5
# Refused whenever a query would be, and no part of the statistics. A server without the route answers 404.
_PROBE = Request(b"GET", b"/worker_states?model=")


class Breaker:
    """Opens after some failures in a row. One query after each pause decides whether it closes again.

    A thread probes the replica meanwhile, and ends the pause as soon as it gets an answer.
    """

    def __init__(self, address: Address, failures: int, pause_secs: float) -> None:
        self._address = address
        self._limit = failures
        self._pause_secs = pause_secs
        self._failures = 0
        self._open_until = 0.0
        self._has_answered_probe = False
        self._prober: threading.Thread | None = None

    def allows(self) -> bool:
        if self._failures < self._limit or self._has_answered_probe:
            return True
        if time.monotonic() < self._open_until:
            return False
        self._pause()
        return True

    def succeeded(self) -> None:
        if self._failures >= self._limit:
            log.warning("%s answers queries again", self._address.url)
        self._failures, self._open_until = 0, 0

    def failed(self, fault: str) -> None:
        self._failures += 1
        self._has_answered_probe = False
        if self._failures == self._limit:
            log.warning("%s; it gets no queries until it answers again", fault)
        if self._failures >= self._limit:
            self._pause()

    def close(self) -> None:
        self._open_until = 0

    def _pause(self) -> None:
        self._open_until = time.monotonic() + self._pause_secs
        if not (self._prober and self._prober.is_alive()):
            self._prober = threading.Thread(target=self._probe, name="kvconductor-probe", daemon=True)
            self._prober.start()

    def _probe(self) -> None:
        while True:
            time.sleep(_PROBE_EVERY_SECS)
            if time.monotonic() >= self._open_until:
                return
            if not self._has_answered_probe:
                with contextlib.suppress(OSError):
                    reply = exchange_once(self._address, _PROBE, _PROBE_TIMEOUT_SECS)
                    self._has_answered_probe = reply.status in (200, 404)
