"""Who may ask: the one check that every request passes."""

import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from kvconductor.server.transport.limits import RefusalError
from kvconductor.settings import Settings

OPEN_PATHS = frozenset({"/health", "/ready"})


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._token = settings.token.get_secret_value().encode() if settings.token else None
        self._trusts_loopback = not settings.token and is_loopback(settings.host)

    def check(self, headers: Mapping[bytes, bytes], *, needs_token: bool = True) -> RefusalError | None:
        """Header names are in lower case."""
        if b"origin" in headers and not self._is_own_origin(headers):
            return RefusalError(403, "Origin: names another site")
        if self._token is not None and needs_token:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.lstrip(), self._token):
                return RefusalError(401, "Authorization: must be 'Bearer' and the server's token")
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
