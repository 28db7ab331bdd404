"""The gateway's port, as a plain ASGI application."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.types import Receive, Scope, Send

from kvconductor.gateway import headers
from kvconductor.gateway.catalogue import list_models
from kvconductor.gateway.fleet import Fleet
from kvconductor.gateway.refusals import RefusedError, reply
from kvconductor.gateway.relay import Relay

# No segment is empty or starts with a dot, so an engine or a proxy before it cannot be led out of /v1.
_API_PATH = re.compile(r"/v1(?:/[^/\\.][^/\\]*)+")
# These manage one engine and only happen to be under /v1.
_ENGINE_PATH = re.compile(r"/v1/(?:(?:un)?load_lora_adapter|fault_tolerance|loads)\b")
_MODELS = "/v1/models"


class App:
    def __init__(
        self, fleet: Fleet, relay: Relay, background: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        self._fleet = fleet
        self._relay = relay
        self._background = background

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        path = scope["path"]
        try:
            if path in ("/health", "/ready"):
                if path == "/ready" and not self._fleet.is_ready:
                    raise RefusedError(503, "No engine is ready.", "no_engine")
                await reply(send, 200, b"OK", b"text/plain")
            elif not _API_PATH.fullmatch(path) or _ENGINE_PATH.match(path):
                raise RefusedError(
                    404, "No such route. The gateway serves OpenAI's API under /v1.", "not_found"
                )
            elif scope["method"] == "GET" and (path == _MODELS or path.startswith(_MODELS + "/")):
                name = path[len(_MODELS) + 1 :] or None
                await reply(send, *await list_models(self._fleet, headers.credentials(scope), name))
            else:
                await self._relay(scope, receive, send)
        except RefusedError as error:
            await reply(send, error.status, error.body)
        return None

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        background = asyncio.create_task(self._background())
        await send({"type": "lifespan.startup.complete"})
        await receive()
        background.cancel()
        await asyncio.wait([background])
        await send({"type": "lifespan.shutdown.complete"})
