"""Sixty-four workers replay a trace: ingest, memory, queries through every interface, and the tail."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import chain, cycle, islice

import numpy as np

from ..arena import Arena, Readings, embedded, servers
from ..figures import Figure
from ..sides.http import Prober, build_request, exchange_once
from ..sides.process import in_child
from ..sides.servers import OurServer, Server
from ..sides.side import OURS, Asking
from ..workload.fleet import Fleet, Step
from ..workload.prompts import Prompt
from ..workload.traces import unrelated
from .options import Case, Options

_WORKERS = 64
_CAPACITY = 16_384
_HELD = 1_000_000
_HOLDERS = 8  # of the prompts of a fixed length


def _fleet(options: Options, block_size: int) -> Fleet:
    return Fleet(_WORKERS, block_size, options.scaled(_CAPACITY))


def ingest(options: Options, block_size: int) -> Iterator[Figure]:
    fleet, prompts = _fleet(options, block_size), options.prompts()
    with servers(fleet) as arena:

        def bytes_per_block() -> Readings:
            return {side: grown / fleet.device_blocks for side, grown in arena.memory().items()}

        arena.feed(fleet.fill(prompts, options.scaled(_HELD)))
        filled = bytes_per_block()
        cpu = arena.feed(fleet.run(prompts, 5 * fleet.workers * fleet.capacity))
        turned_over = bytes_per_block()
        arena.latency(options.take(prompts, 200), passes=1)  # for its checks
        yield arena.figure("Ingest, CPU per block", "ns", cpu, 5, 8)
        yield arena.figure("Memory per held block", "B", filled, 2, 3)
        yield arena.figure("Memory per held block after five turnovers", "B", turned_over, 2, 3)
        yield Figure("Growth of memory in five turnovers", "x", turned_over[OURS] / filled[OURS], at_most=1.3)


def queries(options: Options, block_size: int) -> Iterator[Figure]:
    fleet, prompts = _fleet(options, block_size), options.prompts()
    with servers(fleet) as arena:
        arena.feed(fleet.fill(prompts, options.scaled(_HELD)))
        upcoming = options.take(prompts, 400)
        short, long = options.take(unrelated(1024), 200), options.take(unrelated(400_000), 2)
        arena.feed(fleet.pin(short + long, _HOLDERS))
        yield arena.figure("JSON query, trace prompts", "µs", arena.latency(upcoming), 3, 4)
        yield arena.figure("JSON query, 400,000 tokens", "µs", arena.latency(long, passes=15), 3, 6)
        yield arena.figure("JSON query, 1,024 tokens", "µs", arena.latency(short, passes=9), 1, 1.5)
        reconnecting = arena.latency(short, Asking(reconnect=True), passes=9)
        yield arena.figure("JSON query, 1,024 tokens, new connection", "µs", reconnecting, 1, 1.5)
        yield arena.figure(
            "Client.query from a list", "µs", arena.latency(upcoming, Asking(client=True)), 4, 8
        )


def in_process(options: Options, block_size: int) -> Iterator[Figure]:
    fleet, prompts = _fleet(options, block_size), options.prompts()
    with embedded(fleet) as arena:
        arena.feed(fleet.fill(prompts, options.scaled(_HELD)))
        yield arena.figure(
            "Conductor.query from a list", "µs", arena.latency(options.take(prompts, 400)), 5, 20
        )


class _Tail:
    """The 99th percentile of queries for pinned prompts, whose answers no event changes."""

    def __init__(self, stack: ExitStack, arena: Arena[Server], pinned: list[Prompt]) -> None:
        self._arena = arena
        self._pinned = pinned
        self._prober = in_child(stack, Prober)
        self._background = stack.enter_context(ThreadPoolExecutor(1))
        self.seconds: Readings = {}  # that each side needed for the latest steps

    def during(self, steps: Iterator[Step], seconds: float = 0, snapshot: bool = False) -> Readings:
        arena = self._arena
        round_ = arena.rounds.whole(steps)
        messages_for = arena.encode(round_)
        truths = [arena.fleet.truth(prompt) for prompt in self._pinned]
        readings = {}
        for side in arena.in_turn():
            messages = messages_for(side)
            self._prober.start(side.port, [side.query_request(p.tokens, Asking()) for p in self._pinned])
            saving = None
            if snapshot and isinstance(side, OurServer):
                saving = self._background.submit(exchange_once, side.port, build_request("/snapshot"))
            self.seconds[side.name] = arena.flood(side, round_, messages, seconds)
            time.sleep(max(seconds - self.seconds[side.name], 0))
            if saving:
                saving.result()
            samples = self._prober.stop()
            for (_, reply), truth in zip(samples, cycle(truths)):
                arena.check(side, side.read_reply(reply, Asking()), truth)
            readings[side.name] = float(np.percentile([latency for latency, _ in samples], 99)) / 1000
            side.process.wait_until_idle()
        return readings


def tail(options: Options, block_size: int) -> Iterator[Figure]:
    fleet, prompts = _fleet(options, block_size), options.prompts()
    with servers(fleet) as arena, ExitStack() as stack:
        pinned = list(islice(unrelated(4096), 16))
        arena.feed(chain(fleet.fill(prompts, options.scaled(_HELD)), fleet.pin(pinned, _HOLDERS)))
        p99 = _Tail(stack, arena, pinned)
        burst = partial(fleet.run, prompts, options.scaled(32_000_000 // (block_size + 16)))

        idle = p99.during(iter(()), seconds=2)
        yield arena.figure("Query p99, idle", "µs", idle, None)
        yield arena.figure("Query p99, ingest as fast as it can be sent", "µs", p99.during(burst()))
        pace = min(seconds for side, seconds in p99.seconds.items() if side != OURS)
        clear: Iterator[Step] = fleet.clear(range(_HOLDERS, _WORKERS))
        for name, steps, seconds, snapshot in [
            ("half of Dynamo's full ingest", burst(), 2 * pace, False),
            ("Dynamo's full ingest", burst(), pace, False),
            ("Dynamo's full ingest and a snapshot", burst(), pace, True),
            ("Dynamo's full ingest and a large clear", chain(clear, burst()), pace, False),
        ]:
            readings = p99.during(steps, seconds, snapshot)
            yield arena.figure(f"Query p99, {name}", "µs", readings)


CASES: dict[str, Case] = {
    f"{case.__name__}.{block_size}": partial(case, block_size=block_size)
    for block_size in (16, 128)
    for case in (ingest, queries, in_process, tail)
}
