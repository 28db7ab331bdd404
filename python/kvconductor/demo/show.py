"""Runs the demo, and says what happens."""

import asyncio
import contextlib
import itertools
import signal
import tempfile
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvconductor.demo.chats import ChatShape, Outcome, send_chats
from kvconductor.demo.engine import EngineSpec, SimulatedEngine
from kvconductor.demo.model import write_model
from kvconductor.demo.process import GatewayProcess, running_gateway
from kvconductor.rendering import Renderer

_WORDS = ("the", "a", "of", "to", "and", "in", "is", "it", "run", "test", "file", "read", "fix", "add")
_SHAPE = ChatShape(headers=2, header_words=600, first_words=400, turn_words=100, turns=6)
# For each engine: the chats of the comparison, and how many of them go on at a time.
_CHATS, _AT_ONCE = 10, 5
_CACHE_BLOCKS = 2048
_PREFILL_RATE = 40_000
_PAUSE_SECS = 0.1
_LATER_PAUSE_SECS = 1.0

_console = Console(highlight=False, markup=False, soft_wrap=True)


def run(port: int, gateway_port: int, engines: int, seconds: float | None) -> None:
    """Returns `seconds` after the comparison, or at SIGINT or SIGTERM."""
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(asyncio.CancelledError):
        write_model(Path(folder))
        spec = EngineSpec(folder, cache_blocks=_CACHE_BLOCKS, prefill_rate=_PREFILL_RATE)
        asyncio.run(
            _demonstrate(spec, engines, [f"--port={gateway_port}", f"--conductor-port={port}"], seconds)
        )


async def _demonstrate(spec: EngineSpec, size: int, flags: list[str], seconds: float | None) -> None:
    this_task = asyncio.current_task()
    assert this_task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, this_task.cancel)

    renderer = Renderer(spec.folder)
    async with contextlib.AsyncExitStack() as stack:
        # Two fleets alike, so that both ways of routing start with empty caches.
        plain, routed = ([SimulatedEngine(spec, renderer) for _ in range(size)] for _ in range(2))
        for engine in (*plain, *routed):
            await engine.start()
            stack.push_async_callback(engine.kill)
        gateway = await stack.enter_async_context(running_gateway(*flags, "--explain", *_urls(routed)))

        all_chats = _SHAPE.chats(spec.model, _WORDS, seed=0)
        chats = list(itertools.islice(all_chats, _CHATS * size))
        _console.print(
            f"Sending {len(chats)} agent chats of {_SHAPE.turns} turns to {size} simulated engines, "
            "in turn and through the gateway."
        )
        in_turn, by_cache = await asyncio.gather(
            *(
                send_chats(chats, urls, at_once=_AT_ONCE * size, pause_secs=_PAUSE_SECS)
                for urls in (_urls(plain), [gateway.url])
            )
        )
        prompt_tokens = sum(len(renderer.render(body).token_ids) for chat in chats for body in chat)
        _compare(prompt_tokens, (_computed(plain), in_turn), (_computed(routed), by_cache))
        _invite(gateway, spec.model)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await send_chats(
                    all_chats, [gateway.url], at_once=_AT_ONCE * size, pause_secs=_LATER_PAUSE_SECS
                )


def _urls(engines: list[SimulatedEngine]) -> list[str]:
    return [engine.url for engine in engines]


def _computed(engines: list[SimulatedEngine]) -> int:
    return sum(rank.computed_tokens for engine in engines for rank in engine.ranks)


def _compare(prompt_tokens: int, in_turn: tuple[int, Outcome], by_cache: tuple[int, Outcome]) -> None:
    headings = ("Tokens computed", "Cache hits", "Mean time to first token")
    table = Table("", *(Column(heading, justify="right") for heading in headings), box=box.SIMPLE)
    for name, (computed, outcome) in (("Round-robin", in_turn), ("kvconductor", by_cache)):
        hits = 1 - computed / prompt_tokens
        table.add_row(name, f"{computed:,}", f"{hits:.0%}", f"{outcome.mean_first_token_secs * 1000:,.0f} ms")
    _console.print(table)
    _console.print(f"The gateway saved {1 - by_cache[0] / in_turn[0]:.0%} of the prefill.\n", style="bold")


def _invite(gateway: GatewayProcess, model: str) -> None:
    _console.print("Ask it twice, and see x-kvconductor-predicted-tokens rise:", style="bold")
    _console.print(
        f"""  curl -i {gateway.url}/v1/chat/completions -H 'Content-Type: application/json' """
        f"""-d '{{"model": "{model}", "messages": [{{"role": "user", "content": "Who has me cached?"}}]}}'"""
    )
    _console.print("\nThe chats go on. Watch them:", style="bold")
    _console.print(
        f"  {gateway.status_url}/\n  kvconductor status {gateway.status_url}\n\nCtrl-C stops the demo."
    )
