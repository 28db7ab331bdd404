"""`Client`: the operations over blocking sockets."""

import functools
import os
import time
from collections.abc import Callable
from typing import Concatenate, Self

from kvconductor.client.address import Replica
from kvconductor.client.connection_pool import Pool
from kvconductor.client.connections import CLOSED_BY_SERVER, Connection, Reply
from kvconductor.client.failover import Steps
from kvconductor.client.operations import Operations


def _blocking[**P, T](
    operation: Callable[Concatenate[Operations, P], Steps[T]],
) -> Callable[Concatenate[Client, P], T]:
    @functools.wraps(operation)
    def method(self: Client, /, *args: P.args, **options: P.kwargs) -> T:
        steps = operation(self, *args, **options)
        try:
            step = next(steps)
            while True:
                try:
                    reply = self._exchange(*step)
                except OSError as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(reply)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]

    return method


class Client(Operations):
    """Asks a running conductor. Threads may share it, and a forked child opens its own connections."""

    register = _blocking(Operations._register)
    unregister = _blocking(Operations._unregister)
    query = _blocking(Operations._query)
    query_by_hash = _blocking(Operations._query_by_hash)
    apply_events = _blocking(Operations._apply_events)
    workers = _blocking(Operations._workers)
    streams = _blocking(Operations._streams)
    status = _blocking(Operations._status)
    ready = _blocking(Operations._ready)

    _pool: Pool[Connection]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.close()

    def _exchange(self, replica: Replica, request: bytes, timeout: float) -> Reply:
        deadline = time.monotonic() + timeout
        if kept := self._pool.take(replica, os.getpid()):
            try:
                return self._use(replica, kept, request, deadline)
            except CLOSED_BY_SERVER:
                pass
        return self._use(replica, Connection(replica, deadline), request, deadline)

    def _use(self, replica: Replica, connection: Connection, request: bytes, deadline: float) -> Reply:
        try:
            return connection.exchange(request, deadline)
        finally:
            self._pool.give_back(replica, connection)
