"""Runs a conductor behind uvicorn until a signal stops it."""

import functools
import gc
import logging
import signal
import socket
import sys
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from kvconductor.conductor import Conductor
from kvconductor.errors import InvalidInputError, UnavailableError
from kvconductor.server.access import Guard, is_loopback
from kvconductor.server.app import create_app
from kvconductor.server.fast_path import QueryProtocol, Shortcut
from kvconductor.server.starting import answer_while_starting, standing_in
from kvconductor.settings import Settings

log = logging.getLogger(__name__)

# Above the 60 s of common load balancers, so that they close an idle connection before we do.
KEEP_ALIVE_SECS = 75
# Leaves time to save within the 30 s that Kubernetes grants.
_GRACE_SECS = 15
# The longest that a query waits for a thread that builds /metrics. Python's default is 5 ms.
_SWITCH_INTERVAL_SECS = 0.0002


def run(settings: Settings) -> None:
    """Prints the address on standard output, and returns after SIGTERM or SIGINT."""
    with _listen(settings.host, settings.port) as listener:
        settings = settings.model_copy(update={"port": listener.getsockname()[1]})
        if settings.token is None and not is_loopback(settings.host):
            log.warning(
                "listening on %s without a token: anyone who can reach this port can change the index "
                "and make the conductor open connections; set KVCONDUCTOR_TOKEN",
                settings.host,
            )
        with standing_in(_config(settings, answer_while_starting, lifespan="off"), listener):
            conductor = Conductor(settings)
        with conductor:
            server = create_server(conductor)
            # uvicorn raises its signal again when it has stopped, which must not end us before we save.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, server.handle_exit)
            sys.setswitchinterval(_SWITCH_INTERVAL_SECS)
            gc.freeze()  # or a full collection walks every imported module, in the middle of a query
            print(f"listening on {settings.url_at(settings.host)}", flush=True)
            server.run([listener])


def create_server(conductor: Conductor, keep_alive_secs: int = KEEP_ALIVE_SECS) -> uvicorn.Server:
    settings = conductor.settings
    # The header promises that adapters and salts were taken into account.
    headers = [("x-kv-identity-protocol", "1")] if settings.identity_mode == "v1" else []
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers).encode()
    protocol = functools.partial(
        QueryProtocol, Shortcut(Guard(settings), conductor.index.answer, header_lines)
    )

    async def close_idle_connections() -> None:
        for connection in list(server.server_state.connections):
            assert isinstance(connection, QueryProtocol)
            connection.close_if_idle()

    config = _config(
        settings,
        create_app(conductor),
        http=protocol,
        headers=headers,
        timeout_keep_alive=keep_alive_secs,
        timeout_notify=keep_alive_secs,
        callback_notify=close_idle_connections,
    )
    server = uvicorn.Server(config)
    return server


def _config(settings: Settings, app: ASGIApp, **options: Any) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        loop="uvloop",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_graceful_shutdown=_GRACE_SECS,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        **options,
    )
    try:
        config.load()
    except OSError as error:
        raise InvalidInputError(
            f"ssl_certfile, ssl_keyfile: not a certificate and its key: {error}"
        ) from None
    return config


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        raise UnavailableError(f"cannot listen on {host} port {port}: {error}") from None
