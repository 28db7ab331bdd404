"""One request's way to an engine, and the reply's way back."""

import asyncio
import functools
import logging
import re
import time
from collections.abc import Callable

from starlette.types import Receive, Scope, Send

from kvconductor.coordinator import Lease
from kvconductor.gateway import headers
from kvconductor.gateway.clients import ON_LEAVE
from kvconductor.gateway.connections import Connection
from kvconductor.gateway.engines import Engine
from kvconductor.gateway.fleet import Fleet
from kvconductor.gateway.models import Worker
from kvconductor.gateway.placement import RESPONSES, Placement, place
from kvconductor.gateway.refusals import RefusedError, no_engine
from kvconductor.gateway.stored_responses import StoredResponses
from kvconductor.gateway.traffic import Traffic

_log = logging.getLogger(__name__)

# nginx's status for a request whose client has left. It is counted, and never sent.
CLIENT_LEFT = 499
# A request may itself be what breaks an engine, and must not go on to break them all.
_MAX_DELIVERIES = 3
_NOT_IMPLEMENTED = 501
_UNANSWERED = 0
# How long a request and the engine's closing of an idle connection may take to cross.
_CROSSING_SECS = 1
# An engine says 200 before it starts on a stream, so a failure comes as the first event.
_ERROR_EVENT = re.compile(rb'event: error\r?\n|data: ?\{"error"')
_CLIENTS_FAULT = re.compile(rb'"code": ?4\d\d\b|"invalid_request_error"')


class _ClientLeftError(Exception):
    pass


class Relay:
    def __init__(self, fleet: Fleet, traffic: Traffic, *, explain: bool) -> None:
        self.fleet = fleet
        self.traffic = traffic
        self.explain = explain
        self.stored = StoredResponses(fleet)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises RefusedError, and then has sent nothing."""
        exchange = _Exchange(self, scope)
        self.traffic.open_requests += 1
        try:
            await exchange.finish(send, await exchange.begin(receive))
        except _ClientLeftError:
            exchange.status = CLIENT_LEFT
        except asyncio.CancelledError:  # the time to drain is over
            has_begun, exchange.status = exchange.status != _UNANSWERED, 503
            if not has_begun:
                raise RefusedError(503, "The gateway is stopping.", "stopping") from None
        except RefusedError as error:
            exchange.status = error.status
            raise
        finally:
            self.traffic.open_requests -= 1
            exchange.close()


class _Exchange:
    """`begin` may try several engines. Once a byte of the reply has come, `finish` is bound to that one."""

    def __init__(self, relay: Relay, scope: Scope) -> None:
        self.status = _UNANSWERED
        self._relay = relay
        self._scope = scope
        self._arrived = time.monotonic()
        self._has_left = False
        self._reached: set[Engine] = set()
        self._placement: Placement | None = None
        self._lease: Lease | None = None
        self._connection: Connection | None = None
        self._check_count: Callable[[int], None] | None = None

    async def begin(self, receive: Receive) -> bytes:
        """Returns the first piece of the reply's body. The request's body is not kept beyond this."""
        relay, scope = self._relay, self._scope
        message = await receive()
        if message["type"] != "http.request":
            raise _ClientLeftError
        body = message.get("body", b"")  # the server has read all of it
        scope["state"][ON_LEAVE] = self._leave
        placement = self._placement = await place(relay.fleet, relay.stored, scope, body)
        if (choice := placement.choose()) is None:
            raise no_engine()

        header_lines = headers.for_engine(scope, body)
        while True:
            worker, self._lease = choice
            self._worker, self._routed = worker, time.monotonic()
            piece = await self._deliver(worker, header_lines, body)
            connection = self._connection
            if (
                piece is not None
                and connection is not None
                and not _is_engines_fault(connection.status, piece)
            ):
                break
            self._lease.fail()
            placement.avoid(worker.engine)
            if len(self._reached) == _MAX_DELIVERIES or (choice := placement.choose()) is None:
                if piece is not None:
                    break  # the engine's own words about its failure
                if not self._reached:
                    raise no_engine()
                raise RefusedError(502, "The engine failed before it replied.", "engine_failed")
            self._disconnect()
            relay.traffic.retries[placement.model.name] += 1

        prompt, renderer = placement.prompt, placement.model.renderer
        if prompt is not None and not prompt.partial and renderer is not None:
            self._check_count = functools.partial(renderer.observe, len(prompt.token_ids))
        placement.prompt = None
        return piece

    async def finish(self, send: Send, piece: bytes) -> None:
        connection, lease, worker = self._connection, self._lease, self._worker
        assert connection is not None
        assert lease is not None
        self.status = connection.status
        is_served = connection.status < 300 and not _ERROR_EVENT.match(piece)
        reply_headers = headers.for_client(connection.headers)
        if not is_served:
            lease.fail(blame=False)
        elif self._relay.explain:
            reply_headers += [
                (b"x-kvconductor-worker", worker.name.encode()),
                (b"x-kvconductor-predicted-tokens", b"%d" % lease.predicted_tokens),
            ]
        if is_served and self._scope["path"] == RESPONSES:
            self._relay.stored.note(piece, worker)

        await send({"type": "http.response.start", "status": connection.status, "headers": reply_headers})
        while not connection.is_exhausted:
            if is_served:
                lease.observe(piece)
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            try:
                piece = await connection.read()
            except ConnectionError:
                if self._has_left:
                    raise _ClientLeftError from None
                # Returning now cuts the client's connection, so it cannot take the reply for whole.
                _log.warning("engine %s broke off a reply", worker.name)
                lease.fail()
                self.status = 502
                return
        if is_served:
            lease.observe(piece)
        await send({"type": "http.response.body", "body": piece})

    def close(self) -> None:
        self._scope["state"].pop(ON_LEAVE, None)
        self._disconnect()
        placement, lease, traffic = self._placement, self._lease, self._relay.traffic
        self.status = self.status or 500
        if placement is None:
            traffic.count("", "load", self.status)
            return
        traffic.count(placement.model.name, placement.by, self.status)
        if lease is None:
            return
        if self.status == CLIENT_LEFT and lease.first_token_secs is None:
            lease.fail(blame=False)  # the prompt may never have been computed
        lease.release()
        if placement.is_streamed and lease.first_token_secs is not None:
            traffic.count_first_token(
                placement.model.name, self._routed - self._arrived + lease.first_token_secs
            )
        if self._check_count is not None and lease.reported_prompt_tokens is not None:
            self._check_count(lease.reported_prompt_tokens)

    async def _deliver(self, worker: Worker, header_lines: bytes, body: bytes) -> bytes | None:
        """The first piece of the reply, or None if the engine failed to send one."""
        engine, scope = worker.engine, self._scope
        target = engine.origin.prefix.encode() + scope["raw_path"]
        if scope["query_string"]:
            target += b"?" + scope["query_string"]
        head = b"%b %b HTTP/1.1\r\n%b%b" % (
            scope["method"].encode(),
            target,
            worker.header_lines,
            header_lines,
        )
        idle = engine.pool.take_idle()
        while True:
            try:
                connection = self._connection = idle or await engine.pool.connect()
            except OSError:
                return None
            if self._has_left:
                raise _ClientLeftError
            self._reached.add(engine)
            engine.unanswered.add(connection)
            try:
                connection.send(head, body)
                return await connection.read()
            except ConnectionError:
                if self._has_left:
                    raise _ClientLeftError from None
                if idle is None or connection.status or time.monotonic() - self._routed > _CROSSING_SECS:
                    return None
                # The engine may just have been closing that connection as idle, so it gets a new one.
                idle = self._connection = None
            finally:
                engine.unanswered.discard(connection)

    def _leave(self) -> None:
        self._has_left = True
        if self._connection is not None:
            self._connection.abort()

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.release()
            self._connection = None


def _is_engines_fault(status: int, first_piece: bytes) -> bool:
    if status == 200:
        return bool(_ERROR_EVENT.match(first_piece)) and not _CLIENTS_FAULT.search(first_piece)
    return status >= 500 and status != _NOT_IMPLEMENTED
