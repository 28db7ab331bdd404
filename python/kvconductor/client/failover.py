"""Which replica to ask, and what its reply means. No I/O: a client carries out the steps."""

import functools
import json
import os
import ssl
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import msgpack

from kvconductor.client.address import Breaker, Replica
from kvconductor.client.connection_pool import Pool
from kvconductor.client.connections import Reply
from kvconductor.errors import (
    InvalidInputError,
    LimitExceededError,
    UnavailableError,
    UnknownInstanceError,
    UnknownModelError,
)

# Yields whom to ask, the request and the time-out. It is sent the reply, or thrown an OSError.
type Steps[T] = Generator[tuple[Replica, bytes, float], Reply, T]

_MISTAKES = {400: InvalidInputError, 413: LimitExceededError, 422: InvalidInputError}


class Request(NamedTuple):
    method: bytes
    target: bytes
    headers: bytes = b""
    body: bytes = b""


class Failover:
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
    ) -> None:
        """`urls` are replicas of one conductor. `token` defaults to $KVCONDUCTOR_TOKEN, and `tls` to the
        system's authorities. A time-out is in seconds, for each replica that is tried.
        """
        token = (os.environ.get("KVCONDUCTOR_TOKEN", "") if token is None else token).strip()
        context = functools.cache(lambda: tls or ssl.create_default_context())
        self._replicas = tuple(
            Replica(url, token, context, Breaker(breaker_failures, breaker_pause_secs))
            for url in ([urls] if isinstance(urls, str) else urls)
        )
        if not self._replicas:
            raise InvalidInputError("urls: needs at least one")
        self._query_timeout = query_timeout
        self._timeout = timeout
        self._pool: Pool[Any] = Pool()

    def _ask[T](self, request: Request, decode: Callable[[bytes], T], *, is_query: bool = False) -> Steps[T]:
        """Only queries use the breakers: a replica that cannot reach etcd refuses changes, yet answers."""
        if self._pool.closed:
            raise UnavailableError("the client is closed")
        faults = []
        unknown: LookupError | None = None
        for replica in self._replicas:
            if is_query and not replica.breaker.allows():
                faults.append(f"{replica.url}: not asked for a while, after repeated failures")
                continue
            try:
                timeout = self._query_timeout if is_query else self._timeout
                reply = yield replica, replica.request(*request), timeout
                error = None if reply.status < 300 else _callers_mistake(reply, is_query)
                if error is None:
                    result = decode(reply.body)
            except (OSError, ValueError) as fault:
                faults.append(f"{replica.url}: {'timed out' if isinstance(fault, TimeoutError) else fault}")
                if is_query:
                    replica.breaker.failed()
                continue
            if is_query:
                replica.breaker.succeeded()
            if error is None:
                if replica is not self._replicas[0]:
                    self._replicas = (replica, *(other for other in self._replicas if other is not replica))
                return result
            if not isinstance(error, LookupError):
                raise error
            unknown = error  # a replica that is still starting may know less than the next
        raise unknown or UnavailableError("; ".join(faults))


def _callers_mistake(reply: Reply, is_query: bool) -> Exception:
    """The error that `Conductor` would raise. A refusal of any other kind raises OSError."""
    try:
        message = (msgpack.unpackb if b"msgpack" in reply.content_type else json.loads)(reply.body)["error"]
    except ValueError, KeyError, TypeError:
        raise OSError(f"status {reply.status}") from None
    if reply.status == 404:
        return UnknownModelError(message) if is_query else UnknownInstanceError(message)
    if reply.status in _MISTAKES:
        return _MISTAKES[reply.status](message)
    raise OSError(f"status {reply.status}: {message}")
