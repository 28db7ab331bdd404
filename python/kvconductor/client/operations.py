"""`Conductor`'s methods as HTTP exchanges, written once for both clients."""

import contextlib
import functools
import json
import operator
import time
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Unpack
from urllib.parse import quote, urlencode

from kvconductor._common.arguments import Integers, Media, events_body, hashed_on_device, on_host, unpacked
from kvconductor._common.prompt import Prompt
from kvconductor._common.registration import RegisterOptions, Registration, WorkerKey, WorkerName
from kvconductor._core import Matches, decode_matches, pack_hashes, pack_tokens
from kvconductor.client.address import JSON_HEADER, Request
from kvconductor.client.failover import Failover, Steps
from kvconductor.errors import InvalidInputError, UnavailableError
from kvconductor.offload import is_tensor

_PACKED = b"content-type: application/octet-stream\r\naccept: application/msgpack\r\n"
_BLOCK_SIZES_SECS = 60
_QUERY_FIELDS = ("model", "tenant_id", "block_size", "lora_name", "cache_salt")


class Operations(Failover):
    _block_sizes_until = 0.0

    def _register(self, instance_id: str, **options: Unpack[RegisterOptions]) -> Steps[None]:
        """See `Conductor.register`."""
        yield from self._post(b"/register", Registration.from_options(instance_id, options).body())

    def _unregister(self, instance_id: str, dp_rank: int = 0) -> Steps[None]:
        """See `Conductor.unregister`."""
        worker = WorkerName.parse({"instance_id": instance_id, "dp_rank": dp_rank})
        yield from self._post(b"/unregister", worker.model_dump())
        for replica in self._replicas:
            replica.backlog.forget(instance_id, dp_rank)

    def _query(
        self,
        model: str,
        token_ids: Integers,
        *,
        lora_name: str | None = None,
        cache_salt: str | None = None,
        media: Media | None = None,
        block_size: int | None = None,
        tenant_id: str = "default",
        predict: bool = False,
    ) -> Steps[Matches]:
        """See `Conductor.query`."""
        if type(token_ids) is Prompt:
            token_ids, lora_name, cache_salt, predict = unpacked(token_ids, lora_name, cache_salt, predict)
        elif type(token_ids) is not list and is_tensor(token_ids):
            size = block_size or (yield from self._registered_block_size(model, tenant_id))
            if not predict and (hashes := hashed_on_device(token_ids, size)) is not None:
                fields = _fields(model, tenant_id, size, lora_name, cache_salt) + _media(media)
                with contextlib.suppress(InvalidInputError):
                    return (
                        yield from self._match(
                            b"/query_by_hash?in_tokens=true&" + fields, pack_hashes(hashes)
                        )
                    )
                self._block_sizes[model, tenant_id] = None
            token_ids = on_host(token_ids)
        fields = _fields(model, tenant_id, block_size, lora_name, cache_salt) + _media(media)
        target = b"/query?predict=true&" if predict else b"/query?"
        return (yield from self._match(target + fields, pack_tokens(token_ids)))

    def _query_by_hash(
        self,
        model: str,
        block_hashes: Integers,
        *,
        lora_name: str | None = None,
        cache_salt: str | None = None,
        media: Media | None = None,
        block_size: int | None = None,
        tenant_id: str = "default",
    ) -> Steps[Matches]:
        """See `Conductor.query_by_hash`."""
        fields = _fields(model, tenant_id, block_size, lora_name, cache_salt) + _media(media)
        return self._match(b"/query_by_hash?" + fields, pack_hashes(on_host(block_hashes)))

    def _apply_events(
        self,
        instance_id: str,
        events: Iterable[Mapping[str, Any]],
        *,
        model: str | None = None,
        tenant_id: str | None = None,
    ) -> Steps[int]:
        """See `Conductor.apply_events`. Every replica gets them, now or when it is back."""
        reply = yield from self._tell_all(events_body(instance_id, events, model, tenant_id))
        return int(reply["events_applied"])

    def _worker_states(
        self, model: str, *, tenant_id: str = "default"
    ) -> Steps[Mapping[WorkerKey, tuple[Literal["up", "connecting", "down"], int]]]:
        """See `Conductor.worker_states`."""
        request = Request(b"GET", b"/worker_states?" + _fields(model, tenant_id, None, None, None))
        rows = yield from self._ask(request, lambda body: json.loads(body)["workers"], is_query=True)
        return {(instance_id, rank): (state, block_size) for instance_id, rank, state, block_size in rows}

    def _workers(self) -> Steps[dict[str, Any]]:
        """The body of `GET /workers`."""
        return self._ask(Request(b"GET", b"/workers"), json.loads)

    def _streams(self) -> Steps[list[dict[str, Any]]]:
        """The list in `GET /streams`."""
        return self._ask(Request(b"GET", b"/streams"), lambda body: json.loads(body)["streams"])

    def _status(self) -> Steps[dict[str, Any]]:
        """The body of `GET /status`."""
        return self._ask(Request(b"GET", b"/status"), json.loads)

    def _ready(self) -> Steps[bool]:
        """Whether any replica answers and is ready."""
        try:
            return (yield from self._ask(Request(b"GET", b"/ready"), lambda _: True))
        except UnavailableError:
            return False

    def _post(self, target: bytes, body: Mapping[str, Any]) -> Steps[object]:
        return self._ask(Request(b"POST", target, JSON_HEADER, json.dumps(body).encode()), json.loads)

    def _match(self, target: bytes, words: bytes) -> Steps[Matches]:
        return self._ask(Request(b"POST", target, _PACKED, words), decode_matches, is_query=True)

    @functools.cached_property
    def _block_sizes(self) -> dict[tuple[str, str], int | None]:
        return {}

    def _registered_block_size(self, model: str, tenant_id: str) -> Steps[int | None]:
        """A guess is safe: the server refuses hashes that would not give the tokens' answer."""
        if time.monotonic() > self._block_sizes_until:
            listing = yield from self._ask(Request(b"GET", b"/workers"), json.loads, is_query=True)
            self._block_sizes = {
                (worker["model_name"], worker["tenant_id"]): worker["block_size"]
                for worker in listing["workers"]
            }
            self._block_sizes_until = time.monotonic() + _BLOCK_SIZES_SECS
        return self._block_sizes.get((model, tenant_id))


@functools.lru_cache(maxsize=1024, typed=True)
def _fields(*values: str | int | None) -> bytes:
    given = {name: value for name, value in zip(_QUERY_FIELDS, values, strict=True) if value is not None}
    return urlencode(given, quote_via=quote).encode()


def _media(media: Media | None) -> bytes:
    if media is None:
        return b""
    return b"&media=" + quote(json.dumps([dict(item) for item in media], default=operator.index)).encode()
