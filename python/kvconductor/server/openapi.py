"""The OpenAPI description. The routes read their own bodies, so FastAPI cannot work those out."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from kvconductor._common.registration import Registration, WorkerName
from kvconductor.server import schemas
from kvconductor.server.access import OPEN_PATHS

_JSON, _MSGPACK, _PACKED, _TEXT = (
    "application/json",
    "application/msgpack",
    "application/octet-stream",
    "text/plain",
)
_Answer = dict[str, dict[str, schemas.InstanceMatch]]

# What each route takes, what it gives, and its own refusals.
_ROUTES: dict[str, tuple[Any, Any, tuple[int, ...]]] = {
    "/query": (schemas.Query, _Answer, (400, 404, 413)),
    "/query_by_hash": (schemas.HashQuery, _Answer, (400, 404, 413)),
    "/register": (Registration, schemas.Done, (400, 413, 415, 422)),
    "/unregister": (WorkerName, schemas.Done, (400, 404, 413, 415, 422)),
    "/events": (schemas.EventBatch, schemas.Applied, (400, 404, 413, 415)),
    "/health": (None, str, ()),
    "/ready": (None, str, ()),
    "/workers": (None, schemas.Workers, ()),
    "/worker_states": (None, schemas.WorkerStates, (400,)),
    "/streams": (None, schemas.Streams, ()),
    "/status": (None, schemas.Status, ()),
    "/metrics": (None, str, ()),
    "/snapshot": (None, bytes, ()),
}
_PACKED_WORDS = {"/query": 32, "/query_by_hash": 64}
_REFUSALS = {
    400: "The body cannot be read, or a field is wrong",
    401: "The server has a token, and the request lacks it",
    403: "`Origin` names another site",
    404: "Nothing of that name is registered",
    408: "The request took longer than `client_timeout_secs` to arrive",
    413: "A limit is exceeded; the message names its setting",
    415: "The body is not sent as JSON",
    422: "A field is missing or wrong",
    503: "Not now: the conductor is starting or busy, or cannot record a change",
}


def describe(app: FastAPI) -> dict[str, Any]:
    kinds = {
        schemas.Error,
        *(kind for takes, gives, _ in _ROUTES.values() for kind in (takes, gives) if kind),
    }
    by_key, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
    )
    schema_of = {kind: schema for (kind, _), schema in by_key.items()}
    components = definitions["$defs"]

    def content(kind: Any, path: str) -> dict[str, Any]:
        media_types = (
            [_JSON, _MSGPACK] if path in _PACKED_WORDS else [{str: _TEXT, bytes: _PACKED}.get(kind, _JSON)]
        )
        return {media_type: {"schema": schema_of[kind]} for media_type in media_types}

    document = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    document["components"] = {
        "schemas": components,
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
    }
    for path, methods in document["paths"].items():
        (operation,) = methods.values()
        (success,) = operation["responses"]
        takes, gives, refusals = _ROUTES[path]
        if path not in OPEN_PATHS:
            operation["security"] = [{}, {"token": []}]
            refusals += (401,)
        operation["responses"] = {
            success: {
                "description": "By tenant and instance" if gives is _Answer else "Success",
                "content": content(gives, path),
            }
        } | {
            str(status): {"description": _REFUSALS[status], "content": content(schemas.Error, path)}
            for status in sorted((*refusals, 403, 408, 503))
        }
        if takes:
            operation["requestBody"] = {"required": True, "content": content(takes, path)}
        if path in _PACKED_WORDS:
            operation["description"] += (
                f" A packed body is little-endian {_PACKED_WORDS[path]}-bit words, with the other fields in"
                " the query string; its reply is JSON unless `Accept` names MessagePack."
            )
            operation["requestBody"]["content"][_PACKED] = {"schema": schema_of[bytes]}
            operation["parameters"] = _parameters(components[takes.__name__]["properties"])
    document["paths"]["/worker_states"]["get"]["parameters"] = [
        {"name": name, "in": "query", "required": name == "model", "schema": {"type": "string"}}
        for name in ("model", "tenant_id")
    ]
    return document


def _parameters(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """The fields of a packed query."""
    as_json = {"type": "string", "description": "As JSON."}
    return [
        {
            "name": name,
            "in": "query",
            "schema": as_json if name == "media" else field.get("anyOf", [field])[0],
        }
        for name, field in fields.items()
        if name not in ("token_ids", "block_hashes", "cache_identity")
    ]
