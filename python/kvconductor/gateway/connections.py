"""Kept-alive HTTP/1.1 connections to one engine, for the requests that are relayed.

httptools parses the replies. aiohttp's client, which does the polling, costs too much for each request.
"""

import asyncio
import socket
import ssl
from collections import deque
from typing import cast

import httptools

from kvconductor.gateway.addresses import Origin

type Headers = list[tuple[bytes, bytes]]

_CONNECT_SECS = 5
# vLLM and SGLang close a connection that has been idle for five seconds.
_IDLE_SECS = 4
# Beyond this much that the client has not taken, the engine is left to wait.
_MAX_UNREAD_BYTES = 64 * 1024
# A host that vanishes closes nothing. These probes end its streams after a minute of silence.
_KEEPALIVE = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10),
    (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 60_000),
)


class Connection(asyncio.Protocol):
    """Carries one request at a time. `status` and `headers` are set once `read` has returned."""

    def __init__(self, pool: Pool) -> None:
        self.status = 0
        self.headers: Headers = []
        self.is_open = True
        self.idle_since = 0.0
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._unread = b""
        self._reader: asyncio.Future[None] | None = None
        self._is_complete = self._is_reusable = self._is_paused = self._expects_no_body = False

    @property
    def is_exhausted(self) -> bool:
        """Whether the whole reply has been read."""
        return self._is_complete and not self._unread

    def send(self, head: bytes, body: bytes) -> None:
        self.status, self.headers = 0, []
        self._is_complete = self._is_reusable = False
        self._expects_no_body = head.startswith(b"HEAD ")
        if self.is_open:
            self._transport.writelines((head, body))

    async def read(self) -> bytes:
        """What has come of the body since the last call. Raises ConnectionError if the rest never will."""
        while not (self._unread or self._is_complete):
            if not self.is_open:
                raise ConnectionError("the connection ended before the reply did")
            self._reader = self._loop.create_future()
            await self._reader
        piece, self._unread = self._unread, b""
        if self._is_paused and self.is_open:
            self._is_paused = False
            self._transport.resume_reading()
        return piece

    def release(self) -> None:
        """Closing a connection is also how an engine is told to give up its request."""
        if (
            self._is_reusable
            and self.is_open
            and not (self._unread or self._transport.get_write_buffer_size())
        ):
            self.idle_since = self._loop.time()
            self._pool.keep(self)
        else:
            self.abort()

    def abort(self) -> None:
        self.is_open = False
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        for option in _KEEPALIVE:
            transport.get_extra_info("socket").setsockopt(*option)

    def data_received(self, data: bytes) -> None:
        if self._is_complete or self._parser is None:  # nothing was asked
            return self.abort()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            return self.abort()
        if len(self._unread) > _MAX_UNREAD_BYTES and not self._is_paused:
            self._is_paused = True
            self._transport.pause_reading()
        if self._unread or self._is_complete:
            self._wake_reader()
        return None

    def eof_received(self) -> None:
        self.is_open = False
        if self.status and not any(
            name in (b"content-length", b"transfer-encoding") for name, _ in self.headers
        ):
            self._is_complete = True  # such a reply ends with its connection

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        self._parser = None  # it refers back to us, and the cycle would wait for the garbage collector
        self._wake_reader()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # else it is a trailer
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if (status := self._parser.get_status_code()) < 200:
            self.headers = []  # the real reply follows
        elif status > 599:
            raise httptools.HttpParserError("no such status")
        else:
            self.status = status
            self._is_complete = self._expects_no_body

    def on_body(self, body: bytes) -> None:
        self._unread += body

    def on_message_complete(self) -> None:
        assert self._parser is not None
        if self.status:
            self._is_complete = True
            self._is_reusable = self._parser.should_keep_alive()

    def _wake_reader(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)


class Pool:
    def __init__(self, origin: Origin, tls: ssl.SSLContext | None) -> None:
        self._origin = origin
        self._tls = tls
        self._idle: deque[Connection] = deque()  # longest idle first

    def take_idle(self) -> Connection | None:
        while self._idle:
            if (connection := self._idle.pop()).is_open:
                return connection
        return None

    async def connect(self) -> Connection:
        """Raises OSError."""
        origin = self._origin
        async with asyncio.timeout(_CONNECT_SECS):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(self),
                origin.address,
                origin.port,
                ssl=self._tls,
                server_hostname=origin.host if self._tls else None,
            )
        return connection

    def keep(self, connection: Connection) -> None:
        self._idle.append(connection)

    def close_idle(self, longer_than_secs: float = _IDLE_SECS) -> None:
        before = asyncio.get_running_loop().time() - longer_than_secs
        while self._idle and self._idle[0].idle_since <= before:
            self._idle.popleft().abort()
