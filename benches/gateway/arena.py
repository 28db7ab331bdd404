"""What the gateway cases work with: a real tokenizer, text, and fresh engines for each side."""

import contextlib
import functools
import itertools
import re
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import replace
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import uvloop
from huggingface_hub import snapshot_download

from kvconductor.demo.cache import PrefixCache
from kvconductor.demo.chats import Chat, ChatShape, send_chats
from kvconductor.demo.engine import EngineSpec
from kvconductor.rendering import Renderer

from ..figures import Figure
from ..sides.process import in_child
from ..suites.options import Case, Options
from .engines import SHA256_CBOR, EngineHost
from .proxies import Proxy, running

TOKENIZER = "HuggingFaceTB/SmolLM3-3B"
# Python's language reference: prose and code, with its line ends.
_WORDS = re.findall(r"\S+\n*", "".join(topics.values()))


class Setup(NamedTuple):
    engines: list[str]
    proxies: list[Proxy]


class Arena:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        # The run has no network, so `make bench` has downloaded it.
        folder = snapshot_download(TOKENIZER, local_files_only=True, allow_patterns=["*.json", "*.jinja"])
        self.spec = EngineSpec(folder, hashing=SHA256_CBOR)
        self.host = in_child(stack, functools.partial(EngineHost, folder))
        self._renderer = Renderer(folder)
        [[sample]] = itertools.islice(ChatShape(1, 0, 50_000, 0, 1).chats("", _WORDS, seed=0), 1)
        self._words_a_token = 50_000 / self.tokens(sample)

    def tokens(self, body: bytes) -> int:
        return len(self._renderer.render(body).token_ids)

    def words(self, tokens: int) -> int:
        return round(tokens * self._words_a_token)

    def chats(self, shape: ChatShape, count: int, seed: int) -> list[Chat]:
        return list(itertools.islice(shape.chats(self.spec.model, _WORDS, seed), count))

    def least_prefill(self, chats: list[Chat]) -> int:
        """What one cache of any size would compute."""
        cache, computed = PrefixCache(self.spec.block_size, 2**62), 0
        for body in itertools.chain.from_iterable(chats):
            prompt = self._renderer.render(body)
            hashes = cache.hashes(prompt)
            computed += len(prompt.token_ids) - cache.cached_tokens(prompt, hashes)
            cache.store(prompt, hashes)
        return computed

    @contextlib.asynccontextmanager
    async def set_up(self, side: str, engines: int, proxies: int = 1, **spec: Any) -> AsyncIterator[Setup]:
        own_spec = replace(self.spec, **spec)
        async with contextlib.AsyncExitStack() as stack:
            started = self.host.start(own_spec, engines)
            stack.callback(self.host.stop, started)
            own = [await stack.enter_async_context(running(side, started)) for _ in range(proxies)]
            await self._check_affinity(side, started, own[0])
            yield Setup(started, own)

    async def _check_affinity(self, side: str, engines: list[str], proxy: Proxy) -> None:
        """A peer that cannot use the engines' events quietly goes by load, and would lose unfairly."""
        chats = self.chats(ChatShape(1, 0, 300, 10, 8, reply_tokens=1), 1, seed=-2)
        await send_chats(chats, [proxy.url], at_once=1, pause_secs=0.03)
        if sum(map(bool, self.host.computed_tokens(engines))) != 1:
            raise RuntimeError(
                f"{side} does not keep a lone chat on one engine, so it is not routing by cache"
            )


def in_arena(measure: Callable[[Arena, Options], Coroutine[Any, Any, list[Figure]]]) -> Case:
    @functools.wraps(measure)
    def case(options: Options) -> Iterator[Figure]:
        with contextlib.ExitStack() as stack:
            yield from uvloop.run(measure(Arena(stack), options))

    return case
