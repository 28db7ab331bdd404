"""Which replica to ask, and what its reply means. A client carries out the steps."""

import functools
import json
import os
import socket
import ssl
import time
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any, ClassVar, NamedTuple

import msgpack

from kvconductor.client.address import JSON_HEADER, Address, Request
from kvconductor.client.backlog import Backlog
from kvconductor.client.breaker import Breaker
from kvconductor.client.connection_pool import ConnectionPool
from kvconductor.client.connections import Reply
from kvconductor.errors import (
    InvalidInputError,
    LimitExceededError,
    UnavailableError,
    UnknownInstanceError,
    UnknownModelError,
)

# Yields a connection pool, the request and the time-out. It is sent the reply, or thrown an OSError.
type Steps[T] = Generator[tuple[Any, bytes, float], Reply, T]

_MISTAKES: dict[int, type[Exception]] = {
    InvalidInputError.http_status: InvalidInputError,
    LimitExceededError.http_status: LimitExceededError,
    422: InvalidInputError,
}
_LAST_CHANCE_SECS = 2


class _ReplicaError(Exception):
    """A replica gave no answer, and the next may."""

    def __init__(self, address: Address, what: object, *, may_have_acted: bool = False) -> None:
        super().__init__(f"{address.url}: {what}")
        self.may_have_acted = may_have_acted


class _Replica(NamedTuple):
    address: Address
    # Apart, so that slow registrations cannot take the connections that queries need.
    for_queries: ConnectionPool[Any]
    for_other_calls: ConnectionPool[Any]
    breaker: Breaker
    backlog: Backlog


class Failover:
    _pool_type: ClassVar[type[ConnectionPool[Any]]]

    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        token: str | None = None,
        tls: ssl.SSLContext | None = None,
        query_timeout: float = 3,
        timeout: float = 15,
        breaker_failures: int = 3,
        breaker_pause_secs: float = 30,
        max_connections: int = 32,
    ) -> None:
        """`urls` are replicas of one conductor. `token` defaults to $KVCONDUCTOR_TOKEN, and `tls` to the
        system's authorities. A time-out is in seconds, for each replica that is tried.
        """
        token = (os.environ.get("KVCONDUCTOR_TOKEN", "") if token is None else token).strip()
        context = functools.cache(lambda: tls or ssl.create_default_context())
        addresses = [Address(url, token, context) for url in ([urls] if isinstance(urls, str) else urls)]
        if not addresses:
            raise InvalidInputError("urls: needs at least one")
        if max_connections < 1:
            raise InvalidInputError("max_connections: must be at least 1")
        self._replicas = tuple(
            _Replica(
                address,
                self._pool_type(address, max_connections),
                self._pool_type(address, max_connections),
                Breaker(address, breaker_failures, breaker_pause_secs),
                Backlog(address, timeout),
            )
            for address in addresses
        )
        self._query_timeout = query_timeout
        self._timeout = timeout
        self._closed = False
        self._stop_threads = weakref.finalize(self, _stop_threads, self._replicas)

    def _has_backlog(self) -> bool:
        return any(replica.backlog.is_pending() for replica in self._replicas)

    def _wait_for_backlogs(self) -> None:
        deadline = time.monotonic() + _LAST_CHANCE_SECS
        for replica in self._replicas:
            replica.backlog.wait(deadline)

    def _close(self) -> None:
        self._closed = True
        self._stop_threads()
        for replica in self._replicas:
            replica.for_queries.close()
            replica.for_other_calls.close()

    def _ask[T](self, request: Request, decode: Callable[[bytes], T], *, is_query: bool = False) -> Steps[T]:
        """Only queries use the breakers: a replica that cannot reach etcd refuses changes, yet answers."""
        errors: list[Exception] = []
        timeout = self._query_timeout if is_query else self._timeout
        for replica in self._replicas:
            try:
                result = yield from self._ask_one(replica, request, decode, timeout, is_query)
            except (_ReplicaError, LookupError) as error:  # one that is starting may know less than the next
                errors.append(error)
                continue
            if replica is not self._replicas[0]:
                self._replicas = (replica, *(other for other in self._replicas if other is not replica))
            return result
        raise _verdict(errors, is_change=request.method == b"POST" and not is_query)

    def _tell_all(self, events: bytes) -> Steps[dict[str, Any]]:
        """Posts events to every replica. Once one has taken them, those that have not get them later."""
        request, timeout = Request(b"POST", b"/events", JSON_HEADER, events), self._timeout
        replicas, took_them, errors = self._replicas, list[_Replica](), list[Exception]()
        try:
            for replica in replicas:
                try:
                    _check_not_behind(replica)
                    result = yield from self._ask_one(replica, request, json.loads, timeout, False)
                except (_ReplicaError, LookupError, InvalidInputError) as error:
                    if isinstance(error, InvalidInputError) and not took_them:
                        raise
                    errors.append(error)
                else:
                    took_them.append(replica)
                    timeout = self._query_timeout  # the backlog waits longer, and without the caller
        finally:  # also when the caller is cancelled
            for replica in replicas:
                if took_them and replica not in took_them:
                    replica.backlog.add(events)
        if not took_them:
            raise _verdict(errors, is_change=True)
        return dict(result)

    def _ask_one[T](
        self,
        replica: _Replica,
        request: Request,
        decode: Callable[[bytes], T],
        timeout: float,
        is_query: bool,
    ) -> Steps[T]:
        """Raises _ReplicaError, or what `Conductor` would raise."""
        if self._closed:
            raise UnavailableError("the client is closed")
        address, pool, breaker = replica.address, replica.for_other_calls, replica.breaker
        if is_query:
            pool = replica.for_queries
            _check_not_behind(replica)
            if not breaker.allows():
                raise _ReplicaError(address, "not asked until it answers again, after repeated failures")
        try:
            reply = yield pool, address.encode(request), timeout
            mistake = None if reply.status < 300 else _callers_mistake(reply, is_query)
            if mistake is None:
                result = decode(reply.body)
        except (OSError, ValueError, KeyError) as fault:
            what = "timed out" if isinstance(fault, TimeoutError) else fault
            error = _ReplicaError(address, what, may_have_acted=not isinstance(fault, _NOTHING_DONE))
            if is_query:
                breaker.failed(str(error))
            raise error from None
        if is_query:
            breaker.succeeded()
        if mistake:
            raise mistake
        return result


class _RefusedError(OSError):
    """The conductor itself has said that it did nothing."""


_NOTHING_DONE = (_RefusedError, ConnectionRefusedError, socket.gaierror, ssl.SSLCertVerificationError)


def _check_not_behind(replica: _Replica) -> None:
    if replica.backlog.is_pending():
        raise _ReplicaError(replica.address, "not asked until it has the events that it missed")


def _callers_mistake(reply: Reply, is_query: bool) -> Exception:
    """The error that `Conductor` would raise. A refusal of any other kind raises OSError."""
    try:
        message = (msgpack.unpackb if b"msgpack" in reply.content_type else json.loads)(reply.body)["error"]
    except ValueError, KeyError, TypeError:
        raise OSError(f"status {reply.status}") from None
    if reply.status == UnknownModelError.http_status:
        return UnknownModelError(message) if is_query else UnknownInstanceError(message)
    if reply.status in _MISTAKES:
        return _MISTAKES[reply.status](message)
    # A 503 has the word "may" in it unless nothing has changed.
    is_final = reply.status == UnavailableError.http_status and "may" not in str(message).split()
    raise (_RefusedError if is_final or reply.status < 500 else OSError)(f"status {reply.status}: {message}")


def _verdict(errors: list[Exception], *, is_change: bool) -> Exception:
    """What to raise when no replica has answered."""
    faults = [error for error in errors if isinstance(error, _ReplicaError)]
    summary = "; ".join(map(str, faults))
    if is_change and any(fault.may_have_acted for fault in faults):
        return UnavailableError(f"the change may yet apply, and is safe to repeat: {summary}")
    return next((error for error in errors if isinstance(error, LookupError)), UnavailableError(summary))


def _stop_threads(replicas: Sequence[_Replica]) -> None:
    for replica in replicas:
        replica.breaker.close()
        replica.backlog.close()
