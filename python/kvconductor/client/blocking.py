"""`Client`: the operations over blocking sockets."""

import functools
from collections.abc import Callable
from typing import Concatenate, Self

from kvconductor.client.connection_pool import BlockingPool
from kvconductor.client.failover import Steps
from kvconductor.client.operations import Operations


def _blocking[**P, T](
    operation: Callable[Concatenate[Operations, P], Steps[T]],
) -> Callable[Concatenate[Client, P], T]:
    @functools.wraps(operation)
    def method(self: Client, /, *args: P.args, **options: P.kwargs) -> T:
        steps = operation(self, *args, **options)
        try:
            pool, request, timeout = next(steps)
            while True:
                try:
                    reply = pool.exchange(request, timeout)
                except OSError as error:
                    pool, request, timeout = steps.throw(error)
                else:
                    pool, request, timeout = steps.send(reply)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            steps.close()

    return method


class Client(Operations):
    """Asks a running conductor. Threads may share it, and a forked child opens its own connections."""

    register = _blocking(Operations._register)
    unregister = _blocking(Operations._unregister)
    query = _blocking(Operations._query)
    query_by_hash = _blocking(Operations._query_by_hash)
    apply_events = _blocking(Operations._apply_events)
    worker_states = _blocking(Operations._worker_states)
    workers = _blocking(Operations._workers)
    streams = _blocking(Operations._streams)
    status = _blocking(Operations._status)
    ready = _blocking(Operations._ready)

    _pool_type = BlockingPool

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._wait_for_backlogs()
        self._close()
