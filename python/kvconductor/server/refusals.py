"""Turns the guard's verdict and every expected error into `{"error": ...}`."""

from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from kvconductor.errors import (
    InvalidInputError,
    UnavailableError,
    UnknownInstanceError,
    UnknownModelError,
    describe_faults,
)
from kvconductor.server.access import OPEN_PATHS, Guard
from kvconductor.server.status import pages

_OUR_ERRORS = (InvalidInputError, UnavailableError, UnknownInstanceError, UnknownModelError)


def install_refusals(app: FastAPI, guard: Guard) -> None:
    app.add_middleware(_Guarded, guard)
    for kind in (*_OUR_ERRORS, ValidationError, HTTPException):
        app.add_exception_handler(kind, _explain)


def _refuse(status: int, error: str, headers: Mapping[str, str] | None = None) -> Response:
    return JSONResponse({"error": error}, status, headers)


async def _explain(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _refuse(error.status_code, error.detail, error.headers)
    if isinstance(error, ValidationError):
        faults = error.errors()
        return _refuse(400 if faults[0]["type"] == "json_invalid" else 422, describe_faults(faults))
    assert isinstance(error, _OUR_ERRORS)
    return _refuse(error.http_status, str(error))


class _Guarded:
    def __init__(self, app: ASGIApp, guard: Guard) -> None:
        self._app = app
        self._guard = guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = (scope["type"] == "http" and self._refusal(scope["path"], dict(scope["headers"]))) or self._app
        await app(scope, receive, send)

    def _refusal(self, path: str, headers: Mapping[bytes, bytes]) -> Response | None:
        refusal = self._guard.check(headers, needs_token=path not in OPEN_PATHS)
        if refusal is None:
            return None
        if refusal.status == 401 and path in pages.NAMES and b"text/html" in headers.get(b"accept", b""):
            # An address bar cannot send a token. The page holds no data, and asks for one.
            return pages.response(path, 401, refusal.headers)
        return _refuse(refusal.status, str(refusal), refusal.headers)
