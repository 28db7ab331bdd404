"""Answers queries without the ASGI application, which costs a short query several times what the index does.

A query that the guard refuses, and every other request, goes to the application.
"""

import logging

from kvconductor._core import Index
from kvconductor.server.access import Guard
from kvconductor.server.transport.connection import Connection
from kvconductor.server.transport.limits import RefusalError
from kvconductor.server.transport.requests import Head
from kvconductor.server.transport.server import HttpServer
from kvconductor.settings import Settings

log = logging.getLogger(__name__)

_BY_HASH = {b"/query": False, b"/query_by_hash": True}


def answer_headers(settings: Settings) -> dict[str, str]:
    """For a query that succeeds. It promises MindIE-Motor's client that adapters and salts count."""
    return {"x-kv-identity-protocol": "1"} if settings.identity_mode == "v1" else {}


class FastPath:
    """Makes the connections of a conductor's port, and holds what they share."""

    def __init__(self, index: Index, settings: Settings) -> None:
        self.index = index
        self.guard = Guard(settings)
        self.header_lines = "".join(
            f"{name}: {value}\r\n" for name, value in answer_headers(settings).items()
        ).encode()

    def __call__(self, server: HttpServer) -> Connection:
        return _QueryConnection(server, self)


class _QueryConnection(Connection):
    def __init__(self, server: HttpServer, shared: FastPath) -> None:
        super().__init__(server)
        self._shared = shared

    def admit(self, head: Head) -> None:
        if refusal := self._shared.guard.check(head.headers):
            raise refusal

    def answer(self, head: Head, body: bytes | memoryview) -> None:
        shared, headers, by_hash = self._shared, head.headers, _BY_HASH.get(head.url.path)
        if by_hash is None or head.method != b"POST" or shared.guard.check(headers):
            super().answer(head, body)
            return
        try:
            status, content_type, content = shared.index.answer(
                by_hash,
                body,
                headers.get(b"content-type", b""),
                head.url.query or b"",
                headers.get(b"accept", b""),
            )
        except Exception:
            log.exception("a query failed")
            raise RefusalError(500, "internal error; see the server's log") from None
        lines = b"content-type: %b\r\n%b" % (content_type, shared.header_lines if status == 200 else b"")
        self.reply(head, status, lines, content)
