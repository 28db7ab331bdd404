"""`kvconductor gateway` beside smg and vllm-router, on the same simulated engines and agent traffic."""

import asyncio
import contextlib
import resource
from collections import defaultdict
from collections.abc import Mapping
from statistics import median

import aiohttp

from kvconductor.demo.chats import Chat, ChatShape, new_session, send_chats

from ..figures import Figure
from ..gateway.arena import Arena, in_arena
from ..gateway.proxies import PEERS, TUNED_PEERS, Proxy
from ..sides.side import OURS
from .options import Case, Options

_AGENTS_AN_ENGINE, _CHATS_AN_AGENT = 8, 2
_HEADERS, _HEADER_TOKENS, _FIRST_TOKENS, _TURN_TOKENS, _TURNS = 2, 4000, 2000, 500, 8
# The agents' chats fill four fifths of the caches if they are spread evenly.
_CHAT_TOKENS = _FIRST_TOKENS + _TURN_TOKENS * _TURNS
_CACHE_TOKENS = 1.25 * (_HEADERS * _HEADER_TOKENS + _AGENTS_AN_ENGINE * _CHAT_TOKENS)
# With every hit that is possible, this keeps the engines about two thirds busy.
_FLEET_PREFILL_RATE, _REQUESTS_A_SECOND = 80_000, 90
_ROUNDS = 3
_MOST_STREAMS = 20_000


def _figure(name: str, unit: str, readings: Mapping[str, float], **targets: float | None) -> Figure:
    peers = {side: value for side, value in readings.items() if side != OURS}
    best = min(peers, key=peers.__getitem__)
    return Figure(name, unit, readings[OURS], peers, **targets, note=f"best peer: {best}")


def _agent_chats(arena: Arena, options: Options, engines: int) -> list[Chat]:
    header, first, turn = map(arena.words, (_HEADER_TOKENS, _FIRST_TOKENS, _TURN_TOKENS))
    count = (2 if options.quick else engines) * _AGENTS_AN_ENGINE * _CHATS_AN_AGENT
    return arena.chats(ChatShape(_HEADERS, header, first, turn, _TURNS), count, seed=1)


async def _serve_agents(arena: Arena, chats: list[Chat], side: str, proxies: int = 1) -> tuple[float, float]:
    """Thousands of tokens computed, and the mean milliseconds to the first token."""
    agents = len(chats) // _CHATS_AN_AGENT
    engines = agents // _AGENTS_AN_ENGINE
    blocks, rate = int(_CACHE_TOKENS / arena.spec.block_size), _FLEET_PREFILL_RATE / engines
    async with arena.set_up(side, engines, proxies, cache_blocks=blocks, prefill_rate=rate) as setup:
        urls, before = [proxy.url for proxy in setup.proxies], sum(arena.host.computed_tokens(setup.engines))
        outcome = await send_chats(chats, urls, at_once=agents, pause_secs=agents / _REQUESTS_A_SECOND)
        computed = sum(arena.host.computed_tokens(setup.engines)) - before
        return computed / 1000, outcome.mean_first_token_secs * 1000


@in_arena
async def prefill(arena: Arena, options: Options) -> list[Figure]:
    chats, computed, first_token = _agent_chats(arena, options, engines=4), {}, {}
    for side in (OURS, *PEERS, *TUNED_PEERS):
        computed[side], first_token[side] = await _serve_agents(arena, chats, side)
    least = arena.least_prefill(chats) / 1000
    # Nobody can be 1.5 times below a peer that is within 1.5 of the least.
    has_room = min(value for side, value in computed.items() if side != OURS) > 1.5 * least
    targets = {"at_least": 1.5, "aim": 2} if has_room else {}
    return [
        _figure("Tokens computed with shared headers", "k", computed, **targets),
        Figure("The least possible", "k", least),
        Figure(
            "Tokens computed over the least", "x", computed[OURS] / least, at_most=None if has_room else 1.1
        ),
        _figure("Mean time to first token", "ms", first_token),
    ]


@in_arena
async def scale_out(arena: Arena, options: Options) -> list[Figure]:
    chats = _agent_chats(arena, options, engines=8)
    one, four = [await _serve_agents(arena, chats, OURS, proxies) for proxies in (1, 4)]
    return [
        Figure("Tokens computed, one gateway", "k", one[0]),
        Figure("Tokens computed, four gateways over one", "x", four[0] / one[0], at_most=1.15),
        Figure("Mean time to first token, one gateway", "ms", one[1]),
        Figure("Mean time to first token, four gateways over one", "x", four[1] / one[1], at_most=1.15),
    ]


async def _cpu_micros(proxy: Proxy, chats: list[Chat], at_once: int) -> float:
    before = proxy.process.cpu_ns()
    await send_chats(chats, [proxy.url], at_once=at_once, pause_secs=0)
    await asyncio.sleep(0.02)  # the last events are part of the work
    return (proxy.process.cpu_ns() - before) / 1000


@in_arena
async def cpu(arena: Arena, options: Options) -> list[Figure]:
    chunks, streams, follow_ups = options.scaled(120), 64, 12
    template_tokens = arena.tokens(arena.chats(ChatShape(1, 0, 0, 0, 1), 1, seed=0)[0][0])
    short = ChatShape(1, 0, arena.words(1000 - template_tokens), 0, 1, reply_tokens=1, stream=False)
    header, first, turn = map(arena.words, (4000, 7600, 500))  # so the follow-ups average 15,000 tokens
    long = ChatShape(4, header, first, turn, 1 + follow_ups, reply_tokens=1, stream=False)
    streamed = ChatShape(1, 0, 10, 0, 1, reply_tokens=chunks)
    samples: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    async with contextlib.AsyncExitStack() as stack:
        proxies = {}
        for side in (OURS, *PEERS):
            setup = await stack.enter_async_context(
                arena.set_up(side, 4, cache_blocks=16_384, token_secs=0.01)
            )
            proxies[side] = setup.proxies[0]
            await _cpu_micros(proxies[side], arena.chats(short, 200, seed=-1), 8)  # to warm it up
        for seed in range(_ROUNDS):
            requests = arena.chats(short, options.scaled(1000), seed)
            chats = arena.chats(long, options.scaled(16), seed)
            for side, proxy in proxies.items():
                samples["short"][side].append(await _cpu_micros(proxy, requests, 8) / len(requests))
                await _cpu_micros(proxy, [chat[:1] for chat in chats], 8)
                spent = await _cpu_micros(proxy, [chat[1:] for chat in chats], 8)
                samples["follow-up"][side].append(spent / len(chats) / follow_ups)
                spent = await _cpu_micros(proxy, arena.chats(streamed, streams, seed), streams)
                samples["chunk"][side].append(spent / streams / chunks)
    of = {kind: {side: median(each) for side, each in sides.items()} for kind, sides in samples.items()}
    return [
        _figure("CPU for a follow-up of 15,000 tokens", "µs", of["follow-up"], at_least=1, aim=2),
        _figure("CPU for a new request of 1,000 tokens", "µs", of["short"], at_least=0.7, aim=1),
        _figure("CPU for a streamed chunk", "µs", of["chunk"], at_least=0.7, aim=1),
    ]


@in_arena
async def streams(arena: Arena, options: Options) -> list[Figure]:
    """Each stream takes two of a gateway's file descriptors, so their limit may bound the count."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    count = options.scaled(min(_MOST_STREAMS, int(descriptors * 0.45)))
    shape = ChatShape(1, 0, arena.words(750), 0, 1, reply_tokens=10_000)
    bodies = [chat[0] for chat in arena.chats(shape, count, seed=0)]
    async with arena.set_up(OURS, 8, token_secs=2) as setup, new_session() as session:
        [proxy], opening = setup.proxies, asyncio.Semaphore(32)

        async def begin(body: bytes) -> aiohttp.ClientResponse:
            async with opening:
                reply = await session.post(f"{proxy.url}/v1/chat/completions", data=body)
            reply.raise_for_status()
            return reply

        async def next_chunks(reply: aiohttp.ClientResponse) -> bool:
            reply.content.read_nowait()
            return all([await reply.content.readany() for _ in range(2)])

        empty = proxy.process.resident_bytes()
        replies = await asyncio.gather(*map(begin, bodies))
        opened = proxy.process.resident_bytes()
        held = sum(await asyncio.gather(*map(next_chunks, replies)))
        later = proxy.process.resident_bytes()
    return [
        Figure("Open streams held", "", held, note=f"of {count:,} tried; ulimit -n is {descriptors:,}"),
        Figure("Memory for each", "kB", (opened - empty) / count / 1000),
        Figure("Resident memory with all open", "MB", opened / 1e6),
        Figure("Resident memory two chunks later, over that", "x", later / opened, at_most=1.05),
    ]


CASES: dict[str, Case] = {case.__name__: case for case in (prefill, scale_out, cpu, streams)}
