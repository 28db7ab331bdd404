"""One port: uvicorn's server, with our connections and their limits."""

import contextlib
import json
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from kvconductor.errors import InvalidInputError, UnavailableError
from kvconductor.server.transport.connection import Connection, State
from kvconductor.server.transport.limits import Budget, LimitHits, Limits, RefusalError

_TICKS_A_SECOND = 10  # uvicorn's


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        raise UnavailableError(f"cannot listen on {host} port {port}: {error}") from None


def _error_body(status: int, message: str) -> bytes:
    return json.dumps({"error": message}, separators=(",", ":")).encode()


class HttpServer(uvicorn.Server):
    """Serves until `should_exit` is set, then gives open requests `grace_secs` to finish.

    The application is called once a request's body is whole. A client that closes its sending side has left,
    unless `answers_half_closed` is set. `error_body` words the refusals that never reach the application.
    """

    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        limits: Limits,
        *,
        certfile: Path | None = None,
        keyfile: Path | None = None,
        grace_secs: int = 15,  # leaves time to save within the 30 s that Kubernetes grants
        error_body: Callable[[int, str], bytes] = _error_body,
        answers_half_closed: bool = False,
        connection: Callable[[HttpServer], Connection] = Connection,
        limit_hits: LimitHits | None = None,
    ) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=cast(Any, lambda **_: connection(self)),
                loop="uvloop",
                ws="none",
                log_config=None,
                log_level="warning",
                proxy_headers=False,
                timeout_graceful_shutdown=grace_secs,
            )
        )
        self.limits = limits
        self.limit_hits = limit_hits or LimitHits()
        self.budget = Budget(limits.max_buffered_bytes)
        self.connections = cast(set[Connection], self.server_state.connections)
        self.tls = _load_certificate(certfile, keyfile) if certfile else None
        self.error_body = error_body
        self.answers_half_closed = answers_half_closed
        self._listener = listener

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        await super().serve(sockets or [self._listener])

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves them to the caller, who may have several servers to stop in order."""
        yield

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_A_SECOND == 0:
            now = time.monotonic()
            for connection in list(self.connections):
                connection.check_time(now)
        return self.should_exit

    def add(self, newcomer: Connection) -> None:
        """At the limit, the connection that has kept us waiting longest makes room.

        Refusing the newcomer instead would let one client's idle connections fail every health check.
        """
        while len(self.connections) >= (most := self.limits.max_connections):
            refusal = RefusalError(
                503, f"busy: max_connections ({most}) are open; try again", "max_connections"
            )
            waiting = [each for each in self.connections if each.state is not State.ANSWERING]
            if not waiting:
                newcomer.refuse(refusal)
                break
            min(waiting, key=lambda each: each.since).evict(refusal)
        self.connections.add(newcomer)


def _load_certificate(certfile: Path, keyfile: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certfile, keyfile)
    except OSError as error:
        raise InvalidInputError(
            f"ssl_certfile, ssl_keyfile: not a certificate and its key: {error}"
        ) from None
    return context
