"""One client's connection. It reads one whole request at a time, within the port's limits.

It stands in for uvicorn's own protocol class, which queues pipelined requests without a bound, loses the
body of a request that offers HTTP/2, and gives no reply to a client that has closed its sending side.
"""

import asyncio
import enum
import logging
import ssl
import time
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import unquote

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle

from kvconductor.server.transport.limits import FREE_BYTES, RefusalError
from kvconductor.server.transport.requests import Body, ChunkedBody, Head, check_unfinished_head

if TYPE_CHECKING:
    from kvconductor.server.transport.server import HttpServer

log = logging.getLogger(__name__)

# Long enough for the event loop to pass what was written to the kernel.
_FLUSH_SECS = 0.001
_TLS_FAREWELL_SECS = 1


class State(enum.Enum):
    """What a connection is waiting for."""

    HANDSHAKE = "the end of the TLS handshake"
    NEW = "its first request"
    IDLE = "another request"
    HEAD = "the rest of a request's head"
    BODY = "the rest of a request's body"
    ANSWERING = "the application"
    SENDING = "the client to read its replies"
    CLOSING = "the end; what the client still sends is discarded"


_BEFORE_BODY = (State.IDLE, State.NEW, State.HEAD)
_READING = (*_BEFORE_BODY, State.BODY)
_OWED_A_REPLY = (State.NEW, State.HEAD, State.BODY)


class Connection(asyncio.Protocol):
    _socket: asyncio.Transport
    _transport: asyncio.Transport  # the socket, or TLS on top of it
    _flow: FlowControl  # for writing only, since uvicorn resumes reading through it at will

    def __init__(self, server: HttpServer) -> None:
        self._server = server
        self.state = State.HANDSHAKE if server.tls else State.NEW
        self.since = time.monotonic()
        self._unread = b""  # an unfinished head, or what waits for its turn
        self._incoming: tuple[Head, Body] | None = None  # in the state BODY
        self._cycle: RequestResponseCycle | None = None  # in the state ANSWERING
        self._request_bytes = 0  # of the request in either of those states
        self._last_unsent = 0

    # What a subclass may change.

    def admit(self, head: Head) -> None:
        """May raise RefusalError, to spare the memory for a long body."""

    def answer(self, head: Head, body: bytes | memoryview) -> None:
        """Starts the application on a whole request. `body` is valid until this returns."""
        server, path = self._server, head.url.path or b"/"
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": head.version,
            "method": head.method.decode(),
            "scheme": "https" if server.tls else "http",
            "path": unquote(path),
            "raw_path": path,
            "root_path": "",
            "query_string": head.url.query or b"",
            "headers": head.header_list,
            "client": (self._socket.get_extra_info("peername") or ())[:2] or None,
            "server": (self._socket.get_extra_info("sockname") or ())[:2] or None,
            "state": server.lifespan.state.copy(),
        }
        self._cycle = cycle = RequestResponseCycle(
            scope=cast(Any, scope),
            transport=self._transport,
            flow=self._flow,
            logger=log,
            access_logger=log,
            access_log=False,
            default_headers=[],
            message_event=asyncio.Event(),
            expect_100_continue=False,
            keep_alive=head.keep_alive and not server.should_exit,
            on_response=lambda: None,
        )
        cycle.body, cycle.more_body = cast(Any, bytes(body)), False
        cycle.message_event.set()
        self.state = State.ANSWERING
        self._start(cycle.run_asgi(server.config.loaded_app)).add_done_callback(self._application_ended)

    def reply(self, head: Head, status: int, header_lines: bytes, body: bytes) -> None:
        """Answers without the application."""
        if head.keep_alive and not self._server.should_exit:
            self._write(status, header_lines, body)
            if self._request_bytes > FREE_BYTES or self._flow.write_paused:
                self._request_ended()
            else:
                self.state = State.IDLE  # the same, for a request that the budget never saw
        else:
            self._write(status, header_lines + b"connection: close\r\n", body)
            self._close()

    # asyncio's callbacks.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = self._transport = cast(asyncio.Transport, transport)
        self._flow = FlowControl(self._transport)
        self._server.add(self)
        if self._server.tls:
            # Begun here and not by the listener, so that an unfinished handshake counts as a connection.
            # Eagerly, or a greeting that is already waiting would come to `data_received`.
            self._start(self._shake_hands(self._server.tls), eager=True)

    def data_received(self, data: bytes) -> None:
        if self.state is not State.CLOSING:
            self._unread += data
            self._read_request()

    def eof_received(self) -> bool:
        """Whether to stay open. Reading pauses while requests wait, so at most one is unanswered here."""
        if self._cycle is None or self._server.tls or not self._server.answers_half_closed:
            return False
        self._cycle.keep_alive = False
        return True

    def pause_writing(self) -> None:
        self._flow.pause_writing()

    def resume_writing(self) -> None:
        self._flow.resume_writing()
        self._last_unsent = 0
        if self.state is State.SENDING:
            self._request_ended()
            asyncio.get_running_loop().call_soon(self._take_turn)

    def connection_lost(self, exc: Exception | None) -> None:
        self._flow.resume_writing()
        if self._cycle is None:
            self._forget()
        else:
            # It counts against the limits until the application has ended, or leaving would evade them.
            self._cycle.disconnected = True
            self._cycle.message_event.set()

    # The server's calls.

    def waits_for_client(self) -> bool:
        return self.state is not State.ANSWERING or self._flow.write_paused

    def refuse(self, refusal: RefusalError) -> None:
        """Ends the connection, and says why if the client is at a point where it can be told."""
        owed_a_reply = self.state in _OWED_A_REPLY
        if refusal.limit and (self.state is not State.CLOSING or self._unsent_bytes()):
            self._server.limit_hits.add(refusal.limit)
        self._discard_input()
        if not owed_a_reply:
            self._socket.abort()
            return
        headers = {"content-type": "application/json", "connection": "close", **refusal.headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
        self._write(refusal.status, lines, self._server.error_body(refusal.status, str(refusal)))
        # Closing would reset a client that is still sending, before it has read the refusal.
        if not self._transport.is_closing():
            self._transport.resume_reading()
            if self._transport.can_write_eof():
                self._transport.write_eof()

    def evict(self, refusal: RefusalError) -> None:
        """`refuse`, without waiting for the client to finish sending."""
        self.refuse(refusal)
        self._forget()
        asyncio.get_running_loop().call_later(_FLUSH_SECS, self._socket.abort)

    def check_time(self, now: float) -> None:
        """Called once a second, which costs less than a timer for each query."""
        limits, unsent = self._server.limits, self._unsent_bytes()
        if unsent != self._last_unsent:
            self._last_unsent, self.since = unsent, now
        if self._cycle and self._cycle.response_started:
            self._request_bytes = 0
        timeout = limits.client_timeout_secs
        if self.state is State.ANSWERING and not unsent:
            self._update_budget()
        elif self.state in (State.NEW, State.IDLE) and not unsent:
            if now - self.since > limits.keep_alive_secs:
                self._close()
        elif now - self.since > timeout:
            message = f"the request took longer than client_timeout_secs ({timeout:g})"
            self.refuse(RefusalError(408, message, "client_timeout_secs"))
        else:
            self._update_budget()

    def shutdown(self) -> None:
        """A request that has begun is still answered."""
        if self._cycle:
            self._cycle.keep_alive = False
        elif self.state not in (State.HEAD, State.BODY):
            self._close()
            if self._server.tls and not self._unsent_bytes():
                # Closing TLS waits for the peer's farewell, and an idle client never sends it.
                asyncio.get_running_loop().call_later(_TLS_FAREWELL_SECS, self._socket.abort)

    # Reading.

    def _read_request(self) -> None:
        """Reads as far as the end of one request."""
        try:
            if self.state in _BEFORE_BODY:
                self._read_head()
            if self._incoming:
                self._read_body(*self._incoming)
        except RefusalError as refusal:
            self.refuse(refusal)
        if not self._unread or self._transport.is_closing():
            return
        if self.state is not State.HEAD:
            # More has come than one turn may read. Every other connection gets a turn first.
            self._transport.pause_reading()
            if self.state in _READING:
                asyncio.get_running_loop().call_soon(self._take_turn)
        self._update_budget()

    def _take_turn(self) -> None:
        if self.state in _READING and not self._transport.is_closing():
            self._transport.resume_reading()
            self._read_request()

    def _read_head(self) -> None:
        data = self._unread = self._unread.lstrip(b"\r\n")
        if self.state is not State.HEAD:
            if not data:
                return
            self.state, self.since = State.HEAD, time.monotonic()
        start = data.find(b"\r\n\r\n") + 4
        if start < 4:
            check_unfinished_head(data)
            return
        head = Head(data[:start])
        length = head.length
        self._set_request_size(head, start, length or 0)
        if length is not None and (end := start + length) <= len(data):
            self._unread = data[end:]
            self.answer(head, memoryview(data)[start:end])
            return
        self._unread = data[start:]
        self.state, self._incoming = State.BODY, (head, ChunkedBody() if length is None else Body(length))
        if head.headers.get(b"expect", b"").lower() == b"100-continue":
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _read_body(self, head: Head, body: Body) -> None:
        known_length = body.length
        self._unread = body.feed(self._unread)
        if body.length != known_length:
            self._set_request_size(head, self._request_bytes - known_length, body.length)
        if body.is_whole:
            self._incoming = None
            with body.view() as view:
                self.answer(head, view)
            body.recycle()

    def _set_request_size(self, head: Head, head_bytes: int, body_bytes: int) -> None:
        if body_bytes > FREE_BYTES:
            self.admit(head)
        if body_bytes > (most := self._server.limits.max_body_bytes):
            raise RefusalError(413, f"body: larger than max_body_bytes ({most})", "max_body_bytes")
        self._request_bytes = head_bytes + body_bytes
        if self._request_bytes > FREE_BYTES:
            self._server.budget.hold(self, self._request_bytes)

    # The rest.

    async def _shake_hands(self, tls: ssl.SSLContext) -> None:
        transport = None
        try:
            if not self._socket.is_closing():
                transport = await asyncio.get_running_loop().start_tls(
                    self._socket, self, tls, server_side=True
                )
        except OSError as error:
            log.debug("a TLS handshake failed: %s", error)
        if transport is None or self.state is not State.HANDSHAKE:
            self._socket.abort()
            self._forget()
            return
        self._socket.resume_reading()  # the first request may have come with the handshake's end
        self._transport, self._flow, self.state = transport, FlowControl(transport), State.NEW
        self._read_request()

    def _start(self, work: Any, *, eager: bool = False) -> asyncio.Task[None]:
        """uvicorn waits for these tasks when it stops."""
        task = asyncio.Task(work, loop=asyncio.get_running_loop(), eager_start=eager)
        tasks = self._server.server_state.tasks
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        return task

    def _application_ended(self, _: asyncio.Task[None]) -> None:
        cycle, self._cycle = self._cycle, None
        assert cycle is not None
        if cycle.disconnected:
            self._forget()
        elif self._transport.is_closing() or not cycle.keep_alive:
            self._close()
        else:
            self._request_ended()
            self._take_turn()

    def _request_ended(self) -> None:
        self.state = State.SENDING if self._flow.write_paused else State.IDLE
        self.since, self._request_bytes = time.monotonic(), 0
        self._update_budget()

    def _write(self, status: int, header_lines: bytes, body: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(
                b"%b%bcontent-length: %d\r\n\r\n%b" % (STATUS_LINE[status], header_lines, len(body), body)
            )

    def _unsent_bytes(self) -> int:
        if self._transport is self._socket or self._transport.is_closing():
            return self._socket.get_write_buffer_size()
        return self._socket.get_write_buffer_size() + self._transport.get_write_buffer_size()

    def _update_budget(self) -> None:
        budget = self._server.budget
        # A snapshot may be larger than the whole budget, and must not shut out all else while it is sent.
        unsent = min(self._unsent_bytes(), budget.max_bytes // 4)
        try:
            budget.hold(self, self._request_bytes + len(self._unread) + unsent)
        except RefusalError as refusal:
            self.refuse(refusal)

    def _discard_input(self) -> None:
        if self._incoming:
            self._incoming[1].recycle()
        self._unread, self._incoming = b"", None
        if self._cycle is None:
            self.state, self.since, self._request_bytes = State.CLOSING, time.monotonic(), 0
        self._server.budget.hold(self, 0)

    def _close(self) -> None:
        """What has been written is still sent."""
        self._discard_input()
        self._transport.close()
        self._update_budget()

    def _forget(self) -> None:
        self._discard_input()
        self._server.connections.discard(self)
