"""A vLLM server without a model: its routes, its queue, its prefix cache and its events."""

import asyncio
import contextlib
import json
import math
import ssl
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import zmq.asyncio
from aiohttp import web
from aiohttp.typedefs import Middleware

from kvconductor._common.prompt import Prompt
from kvconductor.demo.cache import BUILTIN, Hashing, PrefixCache
from kvconductor.demo.publisher import Publisher
from kvconductor.demo.replies import Reply
from kvconductor.errors import InvalidInputError, NotRenderableError
from kvconductor.rendering import Renderer

_CHAT = "/v1/chat/completions"
_GENERATING = (_CHAT, "/v1/completions", "/v1/responses", "/v1/messages")
_DEFAULT_NEW_TOKENS = 4


@dataclass(frozen=True)
class EngineSpec:
    folder: str  # has the tokenizer and the chat template
    model: str = "demo"
    adapters: tuple[str, ...] = ()
    ranks: int = 1
    block_size: int = 16
    cache_blocks: int = 4096  # of each rank
    prefill_rate: float = math.inf  # tokens a second
    token_secs: float = 0
    events: bool = True
    hashing: Hashing = BUILTIN


class Rank:
    """Prefills one request at a time, in order of arrival, and skips what it has cached."""

    def __init__(self, spec: EngineSpec, publisher: Publisher | None) -> None:
        self.publisher = publisher
        self.requests = self.computed_tokens = 0
        self.open_requests = self.waiting = 0
        self._rate = spec.prefill_rate
        self._cache = PrefixCache(spec.block_size, spec.cache_blocks, spec.hashing)
        self._turn = asyncio.Lock()

    async def prefill(self, prompt: Prompt) -> int:
        """Returns the cached tokens."""
        self.requests += 1
        self.waiting += 1
        try:
            await self._turn.acquire()
        finally:
            self.waiting -= 1
        try:
            hashes = self._cache.hashes(prompt)
            cached = self._cache.cached_tokens(prompt, hashes)
            computed = len(prompt.token_ids) - cached
            self.computed_tokens += computed
            await asyncio.sleep(computed / self._rate)
            if (events := self._cache.store(prompt, hashes)) and self.publisher:
                self.publisher.publish(events)
            return cached
        finally:
            self._turn.release()


class SimulatedEngine:
    """`renderer` stands in for the engine's own tokenizer, and engines may share one."""

    def __init__(self, spec: EngineSpec, renderer: Renderer, middlewares: Iterable[Middleware] = ()) -> None:
        self.spec = spec
        self.url = ""
        self.ranks: list[Rank] = []
        self._renderer = renderer
        self._middlewares = list(middlewares)
        self._stored: dict[str, tuple[dict[str, Any], Prompt]] = {}

    async def start(self, host: str = "127.0.0.1", port: int = 0, tls: ssl.SSLContext | None = None) -> None:
        """Starts with empty caches, also after `kill`."""
        spec = self.spec
        self._context = zmq.asyncio.Context()
        self._stored = {}
        self.ranks = [
            Rank(spec, Publisher(self._context, host, number) if spec.events else None)
            for number in range(spec.ranks)
        ]
        app = web.Application(middlewares=self._middlewares, client_max_size=1 << 30)
        app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
                web.get("/kv_event_sources", self._event_sources),
                web.get("/v1/models", self._models),
                web.get("/v1/responses/{id}", self._stored_response),
                web.post("/tokenize", self._tokenize),
                *(web.post(f"{route}/render", self._tokenize) for route in _GENERATING),
                *(web.post(route, self._generate) for route in _GENERATING),
            ]
        )
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port, ssl_context=tls, backlog=4096).start()
        self.url = f"{'https' if tls else 'http'}://{host}:{self._runner.addresses[0][1]}"

    async def kill(self) -> None:
        """Cuts every connection, as the end of its process would."""
        if (server := self._runner.server) is None:
            return
        for connection in server.connections:
            if connection.transport:
                connection.transport.abort()
        for rank in self.ranks:
            if rank.publisher:
                rank.publisher.close()
        await self._runner.cleanup()
        self._context.term()

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        spec, lines = self.spec, ["# As vLLM names them"]
        tokens = spec.cache_blocks * spec.block_size
        caching = f'enable_prefix_caching="True",prefix_caching_hash_algo="{spec.hashing.name}"'
        for number, rank in enumerate(self.ranks):
            labels = f'engine="{number}",model_name={json.dumps(spec.model)}'
            sizes = f'block_size="{spec.block_size}",engine="{number}",kv_cache_size_tokens="{tokens}"'
            lines += [
                f"vllm:num_requests_running{{{labels}}} {rank.open_requests - rank.waiting:.1f}",
                f"vllm:num_requests_waiting{{{labels}}} {rank.waiting:.1f}",
                f"vllm:cache_config_info{{{sizes},{caching}}} 1.0",
            ]
        return web.Response(text="\n".join(lines) + "\n")

    async def _event_sources(self, _: web.Request) -> web.Response:
        sources = {
            number: {
                "enable_kv_cache_events": True,
                "publisher": "zmq",
                "endpoint": rank.publisher.endpoint,
                "replay_endpoint": rank.publisher.replay_endpoint,
                "topic": rank.publisher.topic,
            }
            for number, rank in enumerate(self.ranks)
            if rank.publisher
        }
        return web.json_response(sources)

    async def _models(self, _: web.Request) -> web.Response:
        spec = self.spec
        card = {"object": "model", "owned_by": "vllm", "root": spec.folder, "max_model_len": 1 << 20}
        cards = [card | {"id": spec.model, "parent": None}]
        cards += [card | {"id": adapter, "parent": spec.model} for adapter in spec.adapters]
        return web.json_response({"object": "list", "data": cards})

    async def _stored_response(self, request: web.Request) -> web.Response:
        return web.json_response(self._recall(request.match_info["id"])[0])

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await _read(request)
        route = request.path.removesuffix("/render")
        if route not in _GENERATING:
            route = _CHAT if "messages" in body else "/v1/completions"
        ids = self._prompt(route, body).token_ids.tolist()
        if request.path == "/tokenize":
            return web.json_response({"count": len(ids), "tokens": ids, "max_model_len": 1 << 20})
        rendered: dict[str, Any] = {
            "request_id": "render",
            "token_ids": ids,
            "sampling_params": {},
            "model": body.get("model"),
        }
        return web.json_response([rendered] if route == "/v1/completions" else rendered)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = await _read(request)
        prompt = self._prompt(request.path, body)
        new_tokens = body.get("max_tokens") or body.get("max_output_tokens") or _DEFAULT_NEW_TOKENS
        kind = "resp_" if request.path == "/v1/responses" else "chatcmpl-"
        model = body.get("model") or self.spec.model
        reply = Reply(request.path, kind + uuid.uuid4().hex[:16], model, len(prompt.token_ids), new_tokens)
        chosen = request.headers.get("x-data-parallel-rank")
        rank = self.ranks[int(chosen)] if chosen else min(self.ranks, key=lambda each: each.open_requests)
        rank.open_requests += 1
        try:
            if body.get("stream"):
                return await self._stream(request, body, rank, prompt, reply)
            cached = await rank.prefill(prompt)
            await asyncio.sleep(self.spec.token_secs * (new_tokens - 1))
            self._store(reply, cached, prompt)
            return web.json_response(reply.whole(cached))
        finally:
            rank.open_requests -= 1

    async def _stream(
        self, request: web.Request, body: dict[str, Any], rank: Rank, prompt: Prompt, reply: Reply
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):  # the client has left
            await response.write(reply.streamed(0, include_usage=False).before_prefill)
            cached = await rank.prefill(prompt)
            include_usage = bool((body.get("stream_options") or {}).get("include_usage"))
            stream = reply.streamed(cached, include_usage=include_usage)
            await response.write(stream.opening + stream.each_token)
            for _ in range(reply.new_tokens - 1):
                await asyncio.sleep(self.spec.token_secs)
                await response.write(stream.each_token)
            self._store(reply, cached, prompt)
            await response.write_eof(stream.ending)
        return response

    def _prompt(self, route: str, body: dict[str, Any]) -> Prompt:
        name = body.get("model") or self.spec.model
        if name != self.spec.model and name not in self.spec.adapters:
            raise _error(web.HTTPNotFound, f"The model `{name}` does not exist.")
        previous = body.get("previous_response_id")
        try:
            prompt = self._renderer.render(body | {"previous_response_id": None} if previous else body, route)
        except (InvalidInputError, NotRenderableError) as error:
            raise _error(web.HTTPBadRequest, str(error)) from None
        ids = prompt.token_ids
        if previous:
            ids = memoryview(self._recall(previous)[1].token_ids.tobytes() + ids.tobytes()).cast("I")
        return replace(prompt, token_ids=ids, lora_name=name if name in self.spec.adapters else None)

    def _store(self, reply: Reply, cached: int, prompt: Prompt) -> None:
        if reply.route == "/v1/responses":
            self._stored[reply.id] = reply.whole(cached), prompt

    def _recall(self, response_id: str) -> tuple[dict[str, Any], Prompt]:
        if response_id not in self._stored:
            raise _error(web.HTTPNotFound, f"Response with id '{response_id}' not found.")
        return self._stored[response_id]


async def _read(request: web.Request) -> dict[str, Any]:
    try:
        return dict(json.loads(await request.read()))
    except ValueError, TypeError:
        raise _error(web.HTTPBadRequest, "The body is no JSON object.") from None


def _error(kind: type[web.HTTPClientError], message: str) -> web.HTTPClientError:
    error = {"message": message, "type": kind.__name__, "param": None, "code": kind.status_code}
    return kind(text=json.dumps({"error": error}), content_type="application/json")
