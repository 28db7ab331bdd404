"""uvicorn's HTTP protocol, with a shortcut for plain queries.

ASGI costs a short query several times what the index does. So a query that is next in line on its
connection, states its length and passes the guard is answered from the parser's callbacks, and those like
it that follow need no parser. Every other request, unusual and refused queries included, takes uvicorn's own
path to the application.
"""

import asyncio
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from kvconductor.server.access import Guard
from kvconductor.server.heads import QueryHead, UsualHead

log = logging.getLogger(__name__)

# httptools has no limit of its own. A packed query's media are in the request line, hence the size.
MAX_HEAD_BYTES = 1 << 20
_QUERY_PATHS = {b"/query": "/query", b"/query_by_hash": "/query_by_hash"}
_LARGEST_SPARE_BYTES = 16 << 20
_TLS_FAREWELL_SECS = 1
_JSON = b"application/json"


@dataclass(frozen=True, slots=True)
class Shortcut:
    guard: Guard
    answer: Callable[[bool, bytes | memoryview, bytes, bytes, bytes], tuple[int, bytes, bytes]]
    reply_headers: bytes
    # Fresh memory for each long body would cost more in page faults than its tokens do.
    spare_buffers: list[bytearray] = field(default_factory=list)


class QueryProtocol(HttpToolsProtocol):
    # What uvicorn's methods read before `_start_asgi` has run.
    cycle: Any = None
    flow: Any = None
    client = None
    timeout_keep_alive_task = None
    logger = logging.getLogger("uvicorn.error")

    def __init__(self, shortcut: Shortcut, **uvicorn_arguments: Any) -> None:
        self._shortcut = shortcut
        self._uvicorn_arguments = uvicorn_arguments
        self._query: QueryHead | None = None
        self._usual: UsualHead | None = None  # unless the application has had a request since
        self._parsing = False  # the parser is in the middle of a request
        self._body = b""  # if it came in one piece
        self._buffer: bytearray | None = None
        self._buffered = 0
        self._missing_bytes = 0
        self._head_bytes: int | None = None
        self._keep_alive = self._heard = True
        self._can_write = True
        self.connections = uvicorn_arguments["server_state"].connections
        self._reset_parser()

    def _reset_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _start_asgi(self) -> None:
        """uvicorn's set-up, which costs more than a query and which most connections never need."""
        parser, transport = self.parser, self.transport
        super().__init__(**self._uvicorn_arguments)
        super().connection_made(transport)
        self.parser = parser
        if not self._can_write:
            self.flow.pause_writing()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport
        self.connections.add(self)

    def data_received(self, data: bytes) -> None:
        self._heard = True
        usual = None if self._query or self._parsing or not self._can_write else self._usual
        if usual and (stripped := usual.strip_from(data)):
            self._query, (self._missing_bytes, data) = usual.head, stripped
        if self._missing_bytes and data:
            # The parser would only copy it.
            body, data = data[: self._missing_bytes], data[self._missing_bytes :]
            self.on_body(body)
            if not self._missing_bytes:
                if self._parsing:
                    self._reset_parser()
                self.on_message_complete()
        if not data:
            return
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._refuse(431, f"the request line and headers are larger than {MAX_HEAD_BYTES} bytes")
                return
        super().data_received(data)

    def on_message_begin(self) -> None:
        self.url = b""
        self.headers = []
        self._head_bytes = 0
        self._parsing = True

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        parser, guard = self.parser, self._shortcut.guard
        raw_path, _, query_string = self.url.partition(b"?")
        path = _QUERY_PATHS.get(raw_path)
        headers = {name.lower(): value.rstrip(b" \t") for name, value in self.headers}
        if (
            path is not None
            and parser.get_method() == b"POST"
            and b"content-length" in headers
            and b"expect" not in headers
            and b"upgrade" not in headers
            and self._can_write
            and (self.cycle is None or self.cycle.response_complete)
            and guard.check(path, headers) is None
        ):
            content_type, accept = headers.get(b"content-type", b""), headers.get(b"accept", b"")
            self._query = QueryHead(path != "/query", content_type, query_string, accept)
            self._missing_bytes = int(headers[b"content-length"])
            self._keep_alive = parser.should_keep_alive() and parser.get_http_version() != "1.0"
            if self._usual is None and self._keep_alive:
                self._usual = UsualHead(self._query, self.url, self.headers, guard.max_body_bytes)
            return
        url, header_list, self._usual = self.url, self.headers, None
        if self.flow is None:
            self._start_asgi()
        super().on_message_begin()
        self.url = url
        for name, value in header_list:
            super().on_header(name, value)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._query is None:
            super().on_body(body)
            return
        self._missing_bytes -= len(body)
        if self._buffer is None:
            if not self._missing_bytes:
                self._body = body
                return
            spares = self._shortcut.spare_buffers
            self._buffer, self._buffered = spares.pop() if spares else bytearray(), 0
        start, self._buffered = self._buffered, self._buffered + len(body)
        if self._buffered > len(self._buffer):
            self._buffer[start:] = body
        else:
            memoryview(self._buffer)[start : self._buffered] = body  # a bytearray would copy it twice

    def on_message_complete(self) -> None:
        self._parsing = False
        if self._query is None:
            super().on_message_complete()
            return
        by_hash, content_type, query_string, accept = self._query
        buffer, spares = self._buffer, self._shortcut.spare_buffers
        body = self._body if buffer is None else memoryview(buffer)[: self._buffered]
        self._query, self._body, self._buffer = None, b"", None
        try:
            self._reply(*self._shortcut.answer(by_hash, body, content_type, query_string, accept))
        except Exception:
            # The parser would report this as the client's mistake.
            log.exception("a query failed")
            self._refuse(500, "internal error; see the server's log")
        else:
            if buffer is not None and not spares and len(buffer) <= _LARGEST_SPARE_BYTES:
                spares.append(buffer)

    def _reply(self, status: int, content_type: bytes, body: bytes) -> None:
        if self.transport.is_closing():
            return
        self.transport.write(
            b"%bcontent-type: %b\r\ncontent-length: %d\r\n%b%b\r\n%b"
            % (
                STATUS_LINE[status],
                content_type,
                len(body),
                self._shortcut.reply_headers,
                b"" if self._keep_alive else b"connection: close\r\n",
                body,
            )
        )
        if not self._keep_alive:
            self.transport.close()

    def _refuse(self, status: int, error: str) -> None:
        self._keep_alive = False
        self._reply(status, _JSON, json.dumps({"error": error}).encode())

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "the request is not valid HTTP/1.1")

    def pause_writing(self) -> None:
        self._can_write = False
        if self.flow is not None:
            super().pause_writing()

    def resume_writing(self) -> None:
        self._can_write = True
        if self.flow is not None:
            super().resume_writing()

    def close_if_idle(self) -> None:
        """Closes a connection that has been silent since the last call. A timer per query costs more."""
        waits_for_us = self.cycle is not None and not (self.cycle.response_complete or self.cycle.more_body)
        if not self._heard and not waits_for_us:
            self.transport.close()
        self._heard = False

    def shutdown(self) -> None:
        self._keep_alive = False
        if self._query is None:
            super().shutdown()
        if self.transport.is_closing() and self.transport.get_extra_info("sslcontext"):
            # Closing TLS waits for the peer's farewell, and an idle client never sends it.
            asyncio.get_running_loop().call_later(_TLS_FAREWELL_SECS, self.transport.abort)
