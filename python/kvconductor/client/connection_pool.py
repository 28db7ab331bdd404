"""The connections to one replica: kept alive between calls, and never more than a limit at once."""

import asyncio
import os
import queue
import time

from kvconductor.client.address import Address
from kvconductor.client.connections import CLOSED_BY_SERVER, AsyncConnection, Connection, Reply


class ConnectionPool[C: (Connection, AsyncConnection)]:
    """Needs no lock: `list.pop` and `list.append` are atomic."""

    def __init__(self, address: Address, limit: int) -> None:
        self._address = address
        self._limit = limit
        self._owner: object = None  # a process or an event loop; an earlier one's connections are of no use
        self._idle: list[C] = []
        self._closed = False

    def close(self) -> None:
        self._closed = True
        while connection := self._take():
            connection.close()

    def _take(self) -> C | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _give_back(self, connection: C) -> None:
        """Keeps it only if its last exchange ended cleanly."""
        if connection.reader.reusable and not self._closed:
            self._idle.append(connection)
        else:
            connection.close()


class BlockingPool(ConnectionPool[Connection]):
    def __init__(self, address: Address, limit: int) -> None:
        super().__init__(address, limit)
        self._adopt()

    def exchange(self, request: bytes, timeout: float) -> Reply:
        deadline = time.monotonic() + timeout
        if self._owner != os.getpid():
            self._adopt()
        permits = self._permits
        try:
            permits.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError from None
        try:
            if kept := self._take():
                try:
                    return self._use(kept, request, deadline)
                except CLOSED_BY_SERVER:
                    pass
            return self._use(Connection(self._address, deadline), request, deadline)
        finally:
            permits.put(None)

    def _adopt(self) -> None:
        permits = queue.SimpleQueue[None]()  # a semaphore, several times quicker than threading's
        for _ in range(self._limit):
            permits.put(None)
        self._permits, self._idle, self._owner = permits, [], os.getpid()

    def _use(self, connection: Connection, request: bytes, deadline: float) -> Reply:
        try:
            return connection.exchange(request, deadline)
        finally:
            self._give_back(connection)


class AsyncPool(ConnectionPool[AsyncConnection]):
    _permits: asyncio.Semaphore

    async def exchange(self, request: bytes, timeout: float) -> Reply:
        if self._owner is not (loop := asyncio.get_running_loop()):
            self._permits, self._idle, self._owner = asyncio.Semaphore(self._limit), [], loop
        async with asyncio.timeout(timeout), self._permits:
            if kept := self._take():
                try:
                    return await self._use(kept, request)
                except CLOSED_BY_SERVER:
                    pass
            return await self._use(await AsyncConnection.open(self._address), request)

    async def _use(self, connection: AsyncConnection, request: bytes) -> Reply:
        try:
            return await connection.exchange(request)
        finally:
            self._give_back(connection)
