"""`AsyncClient`: the operations on asyncio."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Self

from kvconductor.client.connection_pool import AsyncPool
from kvconductor.client.failover import Steps
from kvconductor.client.operations import Operations


def _awaitable[**P, T](
    operation: Callable[Concatenate[Operations, P], Steps[T]],
) -> Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]]:
    @functools.wraps(operation)
    async def method(self: AsyncClient, /, *args: P.args, **options: P.kwargs) -> T:
        steps = operation(self, *args, **options)
        try:
            pool, request, timeout = next(steps)
            while True:
                try:
                    reply = await pool.exchange(request, timeout)
                except OSError as error:
                    pool, request, timeout = steps.throw(error)
                else:
                    pool, request, timeout = steps.send(reply)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            steps.close()

    return method


class AsyncClient(Operations):
    """`Client` for asyncio. The tasks of one event loop at a time may share it."""

    register = _awaitable(Operations._register)
    unregister = _awaitable(Operations._unregister)
    query = _awaitable(Operations._query)
    query_by_hash = _awaitable(Operations._query_by_hash)
    apply_events = _awaitable(Operations._apply_events)
    worker_states = _awaitable(Operations._worker_states)
    workers = _awaitable(Operations._workers)
    streams = _awaitable(Operations._streams)
    status = _awaitable(Operations._status)
    ready = _awaitable(Operations._ready)

    _pool_type = AsyncPool

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if self._has_backlog():
            await asyncio.to_thread(self._wait_for_backlogs)
        self._close()
