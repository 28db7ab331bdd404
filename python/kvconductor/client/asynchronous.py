"""`AsyncClient`: the operations on asyncio."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Self

from kvconductor.client.address import Replica
from kvconductor.client.connection_pool import Pool
from kvconductor.client.connections import CLOSED_BY_SERVER, AsyncConnection, Reply
from kvconductor.client.failover import Steps
from kvconductor.client.operations import Operations


def _awaitable[**P, T](
    operation: Callable[Concatenate[Operations, P], Steps[T]],
) -> Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]]:
    @functools.wraps(operation)
    async def method(self: AsyncClient, /, *args: P.args, **options: P.kwargs) -> T:
        steps = operation(self, *args, **options)
        try:
            step = next(steps)
            while True:
                try:
                    reply = await self._exchange(*step)
                except OSError as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(reply)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]

    return method


class AsyncClient(Operations):
    """`Client` for asyncio. The tasks of one event loop at a time may share it."""

    register = _awaitable(Operations._register)
    unregister = _awaitable(Operations._unregister)
    query = _awaitable(Operations._query)
    query_by_hash = _awaitable(Operations._query_by_hash)
    apply_events = _awaitable(Operations._apply_events)
    workers = _awaitable(Operations._workers)
    streams = _awaitable(Operations._streams)
    status = _awaitable(Operations._status)
    ready = _awaitable(Operations._ready)

    _pool: Pool[AsyncConnection]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._pool.close()

    async def _exchange(self, replica: Replica, request: bytes, timeout: float) -> Reply:
        async with asyncio.timeout(timeout):
            if kept := self._pool.take(replica, asyncio.get_running_loop()):
                try:
                    return await self._use(replica, kept, request)
                except CLOSED_BY_SERVER:
                    pass
            return await self._use(replica, await AsyncConnection.open(replica), request)

    async def _use(self, replica: Replica, connection: AsyncConnection, request: bytes) -> Reply:
        try:
            return await connection.exchange(request)
        finally:
            self._pool.give_back(replica, connection)
