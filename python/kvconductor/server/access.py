"""Who may ask, and how much: the one check that every request passes before its body is read."""

import hmac
import ipaddress
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from kvconductor.settings import Settings

OPEN_PATHS = frozenset({"/health", "/ready"})


class Refusal(NamedTuple):
    status: int
    error: str


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._token = settings.token.get_secret_value().encode() if settings.token else None
        self._trusts_loopback = not settings.token and is_loopback(settings.host)
        self.max_body_bytes = settings.max_body_bytes
        self.too_large = Refusal(413, f"body: larger than max_body_bytes ({settings.max_body_bytes})")

    def check(self, path: str, headers: Mapping[bytes, bytes]) -> Refusal | None:
        """Header names are in lower case."""
        if b"origin" in headers and not self._is_own_origin(headers):
            return Refusal(403, "Origin: names another site")
        if self._token is not None and path not in OPEN_PATHS:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.lstrip(), self._token):
                return Refusal(401, "Authorization: must be 'Bearer' and the server's token")
        if int(headers.get(b"content-length", 0)) > self.max_body_bytes:
            return self.too_large
        return None

    def _is_own_origin(self, headers: Mapping[bytes, bytes]) -> bool:
        try:
            origin = urlsplit(headers[b"origin"].decode().lower())
        except ValueError:
            return False
        # Any site can point its own name at 127.0.0.1, and its Origin then equals its Host.
        if self._trusts_loopback and not is_loopback(origin.hostname):
            return False
        return bool(origin.netloc) and origin.netloc.encode() == headers.get(b"host", b"").lower()
