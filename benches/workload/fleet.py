"""Simulated engines with LRU caches: the source of every event, and of the true answers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from random import Random
from typing import Literal

from .prompts import Prompt

Answer = dict[int, int]  # matched tokens of each worker that has any
Tier = Literal["device", "cpu"]

_STRAY_SHARE = 0.2  # of requests go to a random worker, as under a router that also weighs load


@dataclass(frozen=True, slots=True)
class Store:
    """Blocks `first` to `last` of a prompt, and the device blocks that were evicted for them."""

    worker: int
    prompt: Prompt
    hashes: list[int]  # of the whole prompt
    first: int
    last: int
    evicted: Sequence[int] = ()
    tier: Tier = "device"
    lookahead: bool = False  # as the fleet has them
    placeholders: int | None = None


@dataclass(frozen=True, slots=True)
class Clear:
    worker: int


Step = Store | Clear


@dataclass
class _Engine:
    cache: dict[int, None] = field(default_factory=dict)  # the next victim comes first
    kept: set[int] = field(default_factory=set)  # pinned or offloaded: never evicted

    def held_prefix(self, hashes: list[int], chunk: int = 1) -> int:
        held = next(
            (i for i, h in enumerate(hashes) if h not in self.cache and h not in self.kept), len(hashes)
        )
        if chunk == 1:
            return held
        on_device = next((i for i, h in enumerate(hashes) if h not in self.cache), len(hashes))
        offloaded = held - held % chunk
        return offloaded if offloaded - on_device >= chunk else on_device


@dataclass
class Fleet:
    workers: int
    block_size: int
    capacity: int  # device blocks per worker
    chunk: int | None = 8192  # tokens per prefill step; None stores a request, output included, at once
    scattered: bool = False  # evicts at random, so needs prompts without a common prefix
    hybrid: bool = False  # a sliding-window group stores and evicts along with full attention
    offload: Literal["own", "pool"] | None = None  # where a copy of each new block goes
    placeholders: int | None = None  # its own tier announces chunks of so many blocks by their last hash
    lookahead: bool = False  # a block's hash covers the next token, as with MTP

    def __post_init__(self) -> None:
        self._engines = [_Engine() for _ in range(self.workers)]
        self._random = Random(6)

    @property
    def device_blocks(self) -> int:
        return sum(len(engine.cache) for engine in self._engines)

    @property
    def kept_blocks(self) -> int:
        return sum(len(engine.kept) for engine in self._engines)

    def hashes(self, prompt: Prompt, tokens: int) -> list[int]:
        return prompt.engine_hashes(self.block_size, tokens, self.lookahead)

    def truth(self, prompt: Prompt) -> Answer:
        hashes = self.hashes(prompt, prompt.length)
        held = (engine.held_prefix(hashes, self.placeholders or 1) for engine in self._engines)
        return {worker: blocks * self.block_size for worker, blocks in enumerate(held) if blocks}

    def run(self, prompts: Iterator[Prompt], blocks: int) -> Iterator[Store]:
        """Serves prompts until that many blocks have been stored on the devices."""
        while blocks > 0:
            for step in self.serve(next(prompts)):
                if step.tier == "device":
                    blocks -= step.last - step.first
                yield step

    def fill(self, prompts: Iterator[Prompt], blocks: int) -> Iterator[Store]:
        """Serves prompts until the devices hold that many blocks."""
        while (missing := blocks - self.device_blocks) > 0:
            yield from self.run(prompts, missing)

    def pin(self, prompts: Iterable[Prompt], workers: int, tier: Tier = "device") -> Iterator[Store]:
        """Gives new prompts to the first workers for good, outside their capacity."""
        for prompt in prompts:
            hashes = self.hashes(prompt, prompt.length)
            for worker in range(workers):
                self._engines[worker].kept.update(hashes)
                for first, last in pairwise(self._boundaries(prompt, 0, len(hashes))):
                    yield Store(worker, prompt, hashes, first, last, tier=tier, lookahead=self.lookahead)

    def clear(self, workers: Iterable[int]) -> Iterator[Clear]:
        for worker in workers:
            self._engines[worker] = _Engine()
            yield Clear(worker)

    def serve(self, prompt: Prompt) -> Iterator[Store]:
        worker = self._route(prompt)
        engine = self._engines[worker]
        cache = engine.cache
        hashes = self.hashes(prompt, prompt.length + prompt.generated)[: self.capacity]
        hit = next((i for i, h in enumerate(hashes) if h not in cache), len(hashes))
        for block in hashes[:hit]:
            del cache[block]
        room = self.capacity - len(cache)
        count = max(len(hashes) - room, 0)
        victims = self._random.sample(list(cache), count) if self.scattered else list(islice(cache, count))
        for block in victims:
            del cache[block]
        cache.update(dict.fromkeys(reversed(hashes)))  # as vLLM frees them: the tail is evicted first
        for first, last in pairwise(self._boundaries(prompt, hit, len(hashes))):
            evicted = victims[max(first - room, 0) : max(last - room, 0)]
            yield Store(worker, prompt, hashes, first, last, evicted, lookahead=self.lookahead)
        chunk = self.placeholders or 1
        whole = hashes[: len(hashes) - len(hashes) % chunk]
        if self.offload and (new := [i for i, h in enumerate(whole) if h not in engine.kept]):
            engine.kept.update(whole)
            first = new[0] - new[0] % chunk
            yield Store(
                worker, prompt, hashes, first, len(whole), (), "cpu", self.lookahead, self.placeholders
            )

    def _route(self, prompt: Prompt) -> int:
        if self._random.random() < _STRAY_SHARE:
            return self._random.randrange(self.workers)
        return sum(prompt.starts[:2]) % self.workers  # the turns of a conversation begin alike

    def _boundaries(self, prompt: Prompt, hit: int, end: int) -> list[int]:
        """Where the engine's steps end, in blocks: chunks of the prompt, then each decoded block."""
        if self.chunk is None:
            return sorted({hit, end})
        prefilled = min(max(prompt.length // self.block_size, hit), end)
        return [*range(hit, prefilled, self.chunk // self.block_size), *range(prefilled, end + 1)]
