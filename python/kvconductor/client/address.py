"""Where one replica is, and how a request to it is written."""

import ssl
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from kvconductor.errors import InvalidInputError

JSON_HEADER = b"content-type: application/json\r\n"


class Request(NamedTuple):
    method: bytes
    target: bytes
    headers: bytes = b""
    body: bytes = b""


class Address:
    def __init__(self, url: str, token: str, tls: Callable[[], ssl.SSLContext]) -> None:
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
        self._base_path = quote(parts.path.rstrip("/"), safe="/%").encode()
        self._headers = b"host: %b\r\n" % authority
        if token:
            self._headers += b"authorization: Bearer %b\r\n" % token.encode()

    def encode(self, request: Request) -> bytes:
        method, target, headers, body = request
        return b"%b %b%b HTTP/1.1\r\n%b%bcontent-length: %d\r\n\r\n%b" % (
            method,
            self._base_path,
            target,
            self._headers,
            headers,
            len(body),
            body,
        )
