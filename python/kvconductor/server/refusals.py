"""Turns the guard's verdict and every expected error into `{"error": ...}`."""

from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvconductor.errors import (
    InvalidInputError,
    LimitExceededError,
    UnavailableError,
    UnknownInstanceError,
    UnknownModelError,
    describe_faults,
)
from kvconductor.server.access import Guard, Refusal
from kvconductor.server.status import pages

_STATUSES: dict[type[Exception], int] = {
    LimitExceededError: 413,
    InvalidInputError: 400,
    ClientDisconnect: 400,
    UnknownInstanceError: 404,
    UnknownModelError: 404,
    UnavailableError: 503,
}
_CHALLENGE = {"www-authenticate": "Bearer"}


def install_refusals(app: FastAPI, guard: Guard) -> None:
    app.add_middleware(_Guarded, guard)
    for kind in (*_STATUSES, ValidationError, HTTPException):
        app.add_exception_handler(kind, _explain)


def _refuse(status: int, error: str, headers: Mapping[str, str] | None = None) -> Response:
    return JSONResponse({"error": error}, status, headers)


async def _explain(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _refuse(error.status_code, error.detail, error.headers)
    if isinstance(error, ValidationError):
        faults = error.errors()
        return _refuse(400 if faults[0]["type"] == "json_invalid" else 422, describe_faults(faults))
    return _refuse(next(status for kind, status in _STATUSES.items() if isinstance(error, kind)), str(error))


class _Guarded:
    def __init__(self, app: ASGIApp, guard: Guard) -> None:
        self._app = app
        self._guard = guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = dict(scope["headers"])
            if refusal := self._guard.check(scope["path"], headers):
                await _response(refusal, scope["path"], headers)(scope, receive, send)
                return
            receive = self._counting(receive)
        await self._app(scope, receive, send)

    def _counting(self, receive: Receive) -> Receive:
        """A chunked body does not state its length beforehand."""
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > self._guard.max_body_bytes:
                raise HTTPException(*self._guard.too_large)
            return message

        return counted


def _response(refusal: Refusal, path: str, headers: Mapping[bytes, bytes]) -> Response:
    if refusal.status != 401:
        return _refuse(*refusal)
    if path in pages.NAMES and b"text/html" in headers.get(b"accept", b""):
        # An address bar cannot send a token. The page holds no data, and asks for one.
        return pages.response(path, 401, _CHALLENGE)
    return _refuse(*refusal, _CHALLENGE)
