"""A client's connection to the gateway. It spares each request one write and one task."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from kvconductor.server.transport.connection import Connection
from kvconductor.server.transport.requests import Head

# The key in a request's `scope["state"]` of a function to call if its client leaves.
ON_LEAVE = "on_leave"


class ClientConnection(Connection):
    def answer(self, head: Head, body: bytes | memoryview) -> None:
        super().answer(head, body)
        if self._cycle is not None and head.method != b"HEAD":  # whose reply has no second write
            self._cycle.transport = cast(asyncio.Transport, _HeadersWithBody(self._cycle))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._cycle is not None and (on_leave := self._cycle.scope["state"].get(ON_LEAVE)):
            on_leave()


class _HeadersWithBody:
    """Stands in for the transport until the body's first piece, which the gateway always has at hand."""

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle = cycle
        self._transport = cycle.transport
        self._headers = b""

    def write(self, data: bytes) -> None:
        if self._headers:
            self._cycle.transport = self._transport
            self._transport.write(self._headers + data)
        else:
            self._headers = data

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
