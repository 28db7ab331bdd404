"""Puts a gateway together, and runs it beside a conductor whose port shows its status and metrics."""

import asyncio
import logging
import resource
import signal
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prometheus_client import Metric

from kvconductor import server
from kvconductor._common.urls import url_host
from kvconductor.conductor import Conductor
from kvconductor.errors import InvalidInputError
from kvconductor.gateway import findings, metrics
from kvconductor.gateway.addresses import Origin
from kvconductor.gateway.app import App
from kvconductor.gateway.clients import ClientConnection
from kvconductor.gateway.fleet import Fleet
from kvconductor.gateway.options import Options
from kvconductor.gateway.refusals import error_body
from kvconductor.gateway.relay import Relay
from kvconductor.gateway.traffic import History, Traffic, ratio
from kvconductor.gateway.workers import MARK_SECS, WorkerFigures, Workers
from kvconductor.rendering import Renderer
from kvconductor.server import Check, HttpServer, Limits
from kvconductor.settings import Settings

_log = logging.getLogger(__name__)

# For the event sockets, the polls and the conductor's own port.
_SPARE_DESCRIPTOR_SHARE = 0.05
# Most of them only wait, for an engine that has been asked to render a prompt.
_THREADS = 64


def run(options: Options, settings: Settings) -> None:
    """Prints its two addresses on standard output, and returns after SIGTERM or SIGINT."""
    _check(options, settings)
    with server.listen(options.host, options.port) as listener:
        server.run(settings, extend=lambda conductor: Gateway(conductor, options, listener))


class Gateway:
    """The conductor's `Extension`."""

    name = "gateway"

    def __init__(self, conductor: Conductor, options: Options, listener: socket.socket) -> None:
        self._fleet = Fleet(conductor, options)
        self._traffic = Traffic()
        self._history = History(self._fleet, self._traffic)
        self._workers = Workers(self._fleet, conductor)
        relay = Relay(self._fleet, self._traffic, explain=options.explain)
        self.server = HttpServer(
            App(self._fleet, relay, self._work),
            listener,
            _limits(options, conductor.settings),
            certfile=options.ssl_certfile,
            keyfile=options.ssl_keyfile,
            grace_secs=options.drain_secs,
            error_body=error_body,
            connection=ClientConnection,
        )
        scheme = "https" if options.ssl_certfile else "http"
        print(
            f"OpenAI endpoint on {scheme}://{url_host(options.host)}:{listener.getsockname()[1]}/v1",
            flush=True,
        )

    def section(self) -> dict[str, Any]:
        engines, rows = self._fleet.engines.values(), map(_row, self._workers.figures())
        return {
            "engines": len(engines),
            "engines_up": sum(engine.is_up for engine in engines),
            "open_requests": self._traffic.open_requests,
            "recent": self._history.recent(),
            "history": self._history.samples(),
            "workers": sorted(rows, key=lambda row: (row["state"] == "up", row["events"] == "followed")),
        }

    def findings(self) -> Iterator[tuple[Check, str]]:
        return findings.examine(self._fleet, self._workers.figures())

    def collect(self) -> Iterator[Metric]:
        return metrics.collect(self._fleet, self._traffic, self._workers.figures())

    async def _work(self) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._fleet.follow())
                tasks.create_task(self._history.record())
                while True:
                    await asyncio.sleep(MARK_SECS)
                    await asyncio.to_thread(self._workers.mark)
        except Exception:
            _log.exception("the engines can no longer be followed, so the gateway stops")
            signal.raise_signal(signal.SIGTERM)


def _check(options: Options, settings: Settings) -> None:
    """What would otherwise go wrong only once an engine has answered."""
    for url in options.urls:
        Origin.parse(url)
    if settings.etcd:
        raise InvalidInputError("etcd: gateways share nothing, so remove this setting")
    if options.ssl_keyfile and not options.ssl_certfile:
        raise InvalidInputError("--ssl-keyfile: needs --ssl-certfile too")
    for model, tokenizer in options.tokenizers.items():
        Renderer(tokenizer, chat_template=options.chat_template_of(model))


def _limits(options: Options, settings: Settings) -> Limits:
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    room = int(descriptors * (1 - _SPARE_DESCRIPTOR_SHARE)) // 2  # one to the client, one to the engine
    if room < options.max_connections:
        _log.info("the limit of %d open files allows %d connections", descriptors, room)
    return Limits(
        max_connections=min(options.max_connections, room),
        max_body_bytes=options.max_body_bytes,
        max_buffered_bytes=max(settings.max_buffered_bytes, options.max_body_bytes),
        client_timeout_secs=settings.client_timeout_secs,
    )


def _row(figures: WorkerFigures) -> dict[str, Any]:
    worker, totals = figures.worker, figures.totals
    return {
        "name": worker.name,
        "url": worker.engine.origin.given_url,
        "model_name": figures.model,
        "state": figures.state,
        "events": worker.events,
        "open_requests": figures.open_requests,
        "requests": totals["requests"],
        "failures": totals["failures"],
        "first_token_seconds": ratio(totals["first_token_secs"], totals["first_tokens"]),
        "predicted_hit_rate": ratio(totals["predicted_hit_tokens"], totals["prompt_tokens"]),
        "actual_hit_rate": ratio(totals["actual_hit_tokens"], totals["prompt_tokens"]),
        "cached_tokens": figures.cached_tokens,
        "cache_tokens": worker.description.cache_tokens,
    }
