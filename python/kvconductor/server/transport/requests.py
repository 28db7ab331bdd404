"""The head and the body of one request. httptools does the parsing."""

import re

import httptools

from kvconductor.server.transport.limits import FREE_BYTES, MAX_HEAD_BYTES, MAX_HEADERS, RefusalError

_PARSER_ERRORS = (httptools.HttpParserError, httptools.HttpParserInvalidURLError)
_CHECKED_BEGINNING_BYTES = 1024
# A chunked body ends with an empty line. The line before may have ended in the previous read.
_EMPTY_LINE = re.compile(rb"\A\r?\n|\n\r\n")
# Each chunk costs a call, and a client may make them one byte long.
_CHUNKED_BYTES_A_TURN = 16 << 10
_LARGEST_SPARE_BYTES = 16 << 20
# One buffer is kept for the next long body: fresh memory costs more in page faults than a query's tokens do.
_spare_buffers: list[bytearray] = []


def _not_http() -> RefusalError:
    return RefusalError(400, "the request is not valid HTTP/1.1")


def _head_too_large() -> RefusalError:
    return RefusalError(431, f"the request has over {MAX_HEADERS} headers or {MAX_HEAD_BYTES} bytes of them")


class Head:
    """A request line and its headers, whose names are in lower case."""

    __slots__ = ("header_list", "headers", "keep_alive", "length", "method", "url", "version")

    def __init__(self, data: bytes) -> None:
        """`data` ends with the empty line. Raises RefusalError."""
        if len(data) > MAX_HEAD_BYTES or data.count(b"\n") > MAX_HEADERS + 2:
            raise _head_too_large()
        self.header_list: list[tuple[bytes, bytes]] = []
        parser = httptools.HttpRequestParser(self)
        try:
            parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            pass  # an offer of another protocol, such as `curl --http2` makes, which a server may ignore
        except _PARSER_ERRORS:
            raise _not_http() from None
        self.method, self.version = parser.get_method(), parser.get_http_version()
        self.headers = headers = dict(self.header_list)
        self.keep_alive = self.version == "1.1" and b"close" not in headers.get(b"connection", b"").lower()
        # None for a chunked body. The parser has refused a request that has both headers, or two lengths.
        self.length = None if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
        if not self._is_valid():
            raise _not_http()

    def on_url(self, url: bytes) -> None:
        self.url = httptools.parse_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.header_list.append((name.lower(), value.rstrip(b" \t")))

    def _is_valid(self) -> bool:
        """What RFC 9112 asks for and httptools does not check."""
        headers = self.headers
        if len(headers) < len(self.header_list) and sum(name == b"host" for name, _ in self.header_list) > 1:
            return False
        if self.length is None and headers[b"transfer-encoding"].lower() != b"chunked":
            return False
        return self.version == "1.0" or (self.version == "1.1" and b"host" in headers)


def check_unfinished_head(data: bytes) -> None:
    """Refuses what can no longer become a head, such as a TLS greeting on a plain port."""
    if len(data) > MAX_HEAD_BYTES:
        raise _head_too_large()
    try:
        httptools.HttpRequestParser(None).feed_data(data[:_CHECKED_BEGINNING_BYTES])
    except _PARSER_ERRORS:
        raise _not_http() from None


class Body:
    """A body of a stated length that arrives in several reads."""

    def __init__(self, length: int) -> None:
        self.length = length  # as far as it is known
        self.is_whole = False
        self._filled = 0
        # The budget counts the length, so the buffer may not be much larger.
        fits = _spare_buffers and len(_spare_buffers[0]) <= 4 * length
        self._buffer = _spare_buffers.pop() if fits else bytearray()

    def feed(self, data: bytes) -> bytes:
        """Returns what follows the body."""
        missing = self.length - self._filled
        self._append(data[:missing])
        self.is_whole = self._filled == self.length
        return data[missing:]

    def view(self) -> memoryview:
        return memoryview(self._buffer)[: self._filled]

    def recycle(self) -> None:
        """Gives up the memory. No view of it may be in use."""
        buffer, self._buffer = self._buffer, bytearray()
        if FREE_BYTES < len(buffer) <= _LARGEST_SPARE_BYTES:
            _spare_buffers[:] = [buffer]

    def _append(self, data: bytes) -> None:
        start, self._filled = self._filled, self._filled + len(data)
        if self._filled > len(self._buffer):
            self._buffer[start:] = data
        else:
            memoryview(self._buffer)[start : self._filled] = data  # a bytearray would copy it twice


class ChunkedBody(Body):
    def __init__(self) -> None:
        super().__init__(0)
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n")

    def feed(self, data: bytes) -> bytes:
        """Returns what it has not read, which may be more of the body."""
        # The parser cannot say where a request ended, so it gets no more than one possible end at a time.
        rest = memoryview(data)[:_CHUNKED_BYTES_A_TURN]
        while rest and not self.is_whole:
            end = found.end() if (found := _EMPTY_LINE.search(rest)) else len(rest)
            try:
                self._parser.feed_data(rest[:end])
            except _PARSER_ERRORS:
                raise _not_http() from None
            rest = rest[end:]
        return bytes(rest) + data[_CHUNKED_BYTES_A_TURN:]

    def on_body(self, data: bytes) -> None:
        self._append(data)
        self.length = self._filled

    def on_message_complete(self) -> None:
        self.is_whole = True
