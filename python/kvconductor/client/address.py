"""One server's address, and its circuit breaker."""

import ssl
import time
from collections.abc import Callable
from urllib.parse import quote, urlsplit

from kvconductor.errors import InvalidInputError


class Breaker:
    """Opens after some failures in a row. One attempt after each pause decides whether it closes again."""

    def __init__(self, failures: int, pause_secs: float) -> None:
        self._limit = failures
        self._pause_secs = pause_secs
        self._failures = 0
        self._open_until = 0.0

    def allows(self) -> bool:
        if self._failures < self._limit:
            return True
        now = time.monotonic()
        if now < self._open_until:
            return False
        self._open_until = now + self._pause_secs
        return True

    def succeeded(self) -> None:
        self._failures = 0

    def failed(self) -> None:
        self._failures += 1
        self._open_until = time.monotonic() + self._pause_secs


class Replica:
    def __init__(self, url: str, token: str, tls: Callable[[], ssl.SSLContext], breaker: Breaker) -> None:
        try:
            parts = urlsplit(url)
            if (
                parts.scheme not in ("http", "https")
                or not parts.hostname
                or parts.query
                or "@" in parts.netloc
            ):
                raise ValueError("must be http://HOST:PORT or https://HOST:PORT")
            self.port = parts.port or (443 if parts.scheme == "https" else 80)
            authority = parts.netloc.encode("idna")
        except ValueError as error:
            raise InvalidInputError(f"url: {error}") from None
        if not (token.isascii() and token.isprintable()):
            raise InvalidInputError("token: must be printable ASCII characters")
        self.url = url
        self.host = parts.hostname
        self.tls = tls() if parts.scheme == "https" else None
        self.breaker = breaker
        self._base_path = quote(parts.path.rstrip("/"), safe="/%").encode()
        self._headers = b"host: %b\r\n" % authority
        if token:
            self._headers += b"authorization: Bearer %b\r\n" % token.encode()

    def request(self, method: bytes, target: bytes, headers: bytes, body: bytes) -> bytes:
        return b"%b %b%b HTTP/1.1\r\n%b%bcontent-length: %d\r\n\r\n%b" % (
            method,
            self._base_path,
            target,
            self._headers,
            headers,
            len(body),
            body,
        )
