"""Simulated engines in a process of their own, so that they do not slow the client that times them."""

import asyncio
import hashlib
import itertools
import resource
import threading
from collections.abc import Coroutine
from typing import Any

import cbor2
import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler

from kvconductor import Prompt
from kvconductor.demo.cache import BlockHash, Hashing
from kvconductor.demo.engine import EngineSpec, SimulatedEngine
from kvconductor.rendering import Renderer

_KEPT_RENDERINGS = 128


def _sha256_cbor(value: object) -> bytes:
    return hashlib.sha256(cbor2.dumps(value)).digest()


def _sha256_cbor_chain(prompt: Prompt, block_size: int) -> list[BlockHash]:
    """For prompts without an adapter or a salt."""
    parent, hashes = _sha256_cbor("vllm-none-hash"), list[BlockHash]()
    for block in itertools.batched(prompt.token_ids.tolist(), block_size, strict=False):
        if len(block) == block_size:
            hashes.append(parent := _sha256_cbor((parent, block, None)))
    return hashes


# vllm-router's kv_aware computes the engines' hashes itself, and follows only engines that hash this way
# and have a topic of their own.
SHA256_CBOR = Hashing("sha256_cbor", _sha256_cbor_chain)


class EngineHost:
    def __init__(self, folder: str) -> None:
        _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
        self._renderer = Renderer(folder)
        self._engines: dict[str, SimulatedEngine] = {}
        self._rendered: dict[bytes, Any] = {}
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def start(self, spec: EngineSpec, count: int) -> list[str]:
        """Returns their URLs."""
        engines = [SimulatedEngine(spec, self._renderer, [self._render_once]) for _ in range(count)]
        for engine in engines:
            self._call(engine.start())
            self._engines[engine.url] = engine
        return [engine.url for engine in engines]

    def stop(self, urls: list[str]) -> None:
        for url in urls:
            self._call(self._engines.pop(url).kill())

    def computed_tokens(self, urls: list[str]) -> list[int]:
        return [self._engines[url].ranks[0].computed_tokens for url in urls]

    @web.middleware
    async def _render_once(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """vllm-router asks every engine for a request's tokens. Real engines would not share one core."""
        if not request.path.endswith("/render"):
            return await handler(request)
        if (body := await request.read()) not in self._rendered:
            reply = await handler(request)
            assert isinstance(reply, web.Response)
            self._rendered[body] = reply.body
            if len(self._rendered) > _KEPT_RENDERINGS:
                del self._rendered[next(iter(self._rendered))]
        return web.Response(body=self._rendered[body], content_type="application/json")

    def _call(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()
