"""What the port answers while the conductor restores its state, which can take seconds."""

import contextlib
import threading
from collections.abc import Iterator

from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.types import Receive, Scope, Send

from kvconductor.server.transport.server import HttpServer

# A start that is quicker than this only makes the first requests wait.
_PATIENCE_SECS = 0.1
_CLOSE = {"connection": "close"}


async def answer_while_starting(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] != "http":
        return
    response = (
        PlainTextResponse("OK", 200, _CLOSE)
        if scope["path"] == "/health"
        else JSONResponse({"error": "not ready: still restoring"}, 503, _CLOSE)
    )
    await response(scope, receive, send)


@contextlib.contextmanager
def standing_in(server: HttpServer) -> Iterator[None]:
    thread = threading.Timer(_PATIENCE_SECS, server.run)
    thread.start()
    try:
        yield
    finally:
        thread.cancel()
        server.should_exit = True
        thread.join()
