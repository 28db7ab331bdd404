"""Which headers cross the gateway: all but those that describe one connection."""

from starlette.types import Scope

from kvconductor.gateway.connections import Headers

_PER_CONNECTION = frozenset(
    [
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    ]
)
# The gateway sets these itself. Without Accept-Encoding the reply is plain, so its usage can be read.
_NOT_FOR_ENGINES = _PER_CONNECTION | {
    b"accept-encoding",
    b"content-length",
    b"expect",
    b"host",
    b"x-data-parallel-rank",
}


def for_engine(scope: Scope, body: bytes) -> bytes:
    """The header lines that are the same for every engine, and the blank line after them."""
    lines = [b"%b: %b\r\n" % header for header in _without(scope["headers"], _NOT_FOR_ENGINES)]
    if body or scope["method"] not in ("GET", "HEAD"):
        lines.append(b"content-length: %d\r\n" % len(body))
    lines.append(b"\r\n")
    return b"".join(lines)


def for_client(headers: Headers) -> Headers:
    return _without(headers, _PER_CONNECTION)


def credentials(scope: Scope) -> dict[str, str]:
    """For what the gateway asks the engines on a client's behalf."""
    return {
        name.decode(): value.decode(errors="replace")
        for name, value in scope["headers"]
        if name in (b"authorization", b"x-api-key")
    }


def _without(headers: Headers, dropped: frozenset[bytes]) -> Headers:
    for name, value in headers:
        if name == b"connection" and value != b"keep-alive":  # it may name more of them
            dropped |= {token.strip() for token in value.lower().split(b",")}
    return [header for header in headers if header[0] not in dropped]
