"""Runs a conductor behind its port until a signal stops it."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

import uvloop

from kvconductor.conductor import Conductor
from kvconductor.server.access import is_loopback
from kvconductor.server.app import create_app
from kvconductor.server.extension import Extension
from kvconductor.server.fast_path import FastPath
from kvconductor.server.starting import answer_while_starting, standing_in
from kvconductor.server.transport.limits import LimitHits, Limits
from kvconductor.server.transport.server import HttpServer, listen
from kvconductor.settings import Settings
from kvconductor.streams.transport import descriptors

log = logging.getLogger(__name__)

# How long a query waits for Python's lock while another thread builds /metrics. The default is 5 ms.
_SWITCH_INTERVAL_SECS = 0.0002


def run(settings: Settings, extend: Callable[[Conductor], Extension] | None = None) -> None:
    """Prints the address on standard output, and returns after SIGTERM or SIGINT."""
    limits = _claim_limits(settings)
    with listen(settings.host, settings.port) as listener:
        settings = settings.model_copy(update={"port": listener.getsockname()[1]})
        if settings.token is None and not is_loopback(settings.host):
            log.warning(
                "listening on %s without a token: anyone who can reach this port can change the index "
                "and make the conductor open connections; set KVCONDUCTOR_TOKEN",
                settings.host,
            )
        with listener.dup() as copy, standing_in(_server(settings, answer_while_starting, copy, limits)):
            conductor = Conductor(settings)
        with conductor:
            extension = extend(conductor) if extend else None
            server = create_server(conductor, listener, limits, extension)
            first_to_stop = extension.server if extension else server
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, first_to_stop.handle_exit)
            sys.setswitchinterval(_SWITCH_INTERVAL_SECS)
            gc.freeze()  # or a full collection walks every imported module, in the middle of a query
            if limits.max_connections < settings.max_connections:
                log.info(
                    "max_connections is %d here; a higher ulimit -Hn would allow more", limits.max_connections
                )
            print(f"listening on {settings.url_at(settings.host)}", flush=True)
            uvloop.run(_serve_both(extension.server, server) if extension else server.serve())


def create_server(
    conductor: Conductor, listener: socket.socket, limits: Limits, extension: Extension | None = None
) -> HttpServer:
    settings, limit_hits = conductor.settings, LimitHits()
    app, fast_path = create_app(conductor, extension, limit_hits), FastPath(conductor.index, settings)
    return _server(settings, app, listener, limits, connection=fast_path, limit_hits=limit_hits)


def _server(settings: Settings, *arguments: Any, **options: Any) -> HttpServer:
    options |= {"certfile": settings.ssl_certfile, "keyfile": settings.ssl_keyfile}
    return HttpServer(*arguments, answers_half_closed=True, **options)


async def _serve_both(first_to_stop: HttpServer, last_to_stop: HttpServer) -> None:
    last = asyncio.create_task(last_to_stop.serve())
    try:
        await first_to_stop.serve()
    finally:
        last_to_stop.should_exit = True
        await last


def _claim_limits(settings: Settings) -> Limits:
    """Raises the limit on file descriptors, and keeps connections off those that the conductor needs."""
    affordable = descriptors.for_connections(settings.max_streams)
    return Limits(
        max_connections=min(settings.max_connections, affordable),
        max_body_bytes=settings.max_body_bytes,
        max_buffered_bytes=settings.max_buffered_bytes,
        client_timeout_secs=settings.client_timeout_secs,
    )
