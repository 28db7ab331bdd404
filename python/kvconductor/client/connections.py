"""One kept-alive HTTP/1.1 connection, blocking or on asyncio. Every fault is an OSError.

General HTTP libraries spend several times a query's whole round trip on their own bookkeeping.
"""

import asyncio
import contextlib
import socket
import ssl
import time
from typing import NamedTuple, Self

import httptools

from kvconductor.client.address import Address, Request

_READ_BYTES = 65536
# On a kept-alive connection these are no failure, and every request is safe to send again.
CLOSED_BY_SERVER = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError)


class Reply(NamedTuple):
    status: int
    content_type: bytes
    body: bytes


class _ReplyReader:
    def __init__(self) -> None:
        self.reusable = False
        self._parser = httptools.HttpResponseParser(self)
        self._chunks: list[bytes] = []
        self._content_type = b""
        self._reply: Reply | None = None

    def feed(self, data: bytes) -> Reply | None:
        """Returns the reply once it is whole."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            raise OSError("the reply is not HTTP") from None
        reply, self._reply = self._reply, None
        return reply

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-type":
            self._content_type = value

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)

    def on_message_complete(self) -> None:
        self._reply = Reply(self._parser.get_status_code(), self._content_type, b"".join(self._chunks))
        self._chunks.clear()
        self.reusable = self._parser.should_keep_alive()


def _closed_early() -> ConnectionError:
    return ConnectionResetError("the connection closed before the reply was complete")


class Connection:
    def __init__(self, address: Address, deadline: float) -> None:
        self.reader = _ReplyReader()
        self._socket = socket.create_connection((address.host, address.port), _time_left(deadline))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if address.tls is not None:
            self._socket = address.tls.wrap_socket(self._socket, server_hostname=address.host)

    def exchange(self, request: bytes, deadline: float) -> Reply:
        self.reader.reusable = False
        self._socket.settimeout(_time_left(deadline))
        self._socket.sendall(request)
        while True:
            self._socket.settimeout(_time_left(deadline))
            if not (data := self._socket.recv(_READ_BYTES)):
                raise _closed_early()
            if reply := self.reader.feed(data):
                return reply

    def close(self) -> None:
        self._socket.close()


def exchange_once(address: Address, request: Request, timeout: float) -> Reply:
    deadline = time.monotonic() + timeout
    with contextlib.closing(Connection(address, deadline)) as connection:
        return connection.exchange(address.encode(request), deadline)


def _time_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


class AsyncConnection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.reader = _ReplyReader()
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[Reply] | None = None

    @classmethod
    async def open(cls, address: Address) -> Self:
        loop = asyncio.get_running_loop()
        transport, connection = await loop.create_connection(cls, address.host, address.port, ssl=address.tls)
        connection._transport = transport
        return connection

    def exchange(self, request: bytes) -> asyncio.Future[Reply]:
        self.reader.reusable = False
        if self._transport.is_closing():
            raise _closed_early()
        self._waiter = self._loop.create_future()
        self._transport.write(request)
        return self._waiter

    def data_received(self, data: bytes) -> None:
        if self._waiter is None or self._waiter.done():
            self.close()  # what nobody waits for must not pass for the next request's reply
            return
        try:
            if reply := self.reader.feed(data):
                self._waiter.set_result(reply)
        except OSError as error:
            self._waiter.set_exception(error)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_exception(_closed_early())

    def close(self) -> None:
        if not self._loop.is_closed():
            self._transport.abort()
