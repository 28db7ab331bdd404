"""kvconductor alone: many streams, long runs, large snapshots, and ten times as much of each thing."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from ..arena import servers
from ..figures import Figure
from ..sides.http import Prober, build_request, exchange_once
from ..sides.process import in_child
from ..sides.side import OURS, Asking
from ..workload.fleet import Fleet
from ..workload.traces import unrelated
from .options import Case, Options

_ABOUT_TENFOLD = 12
_READS = 9
_Costs = dict[tuple[str, str], float]  # by name and unit


def idle(options: Options) -> Iterator[Figure]:
    fleet = Fleet(2048, 16, 64)
    with servers(fleet, peer=False) as arena:
        prompts = options.take(unrelated(256), 1)
        arena.feed(fleet.pin(prompts, fleet.workers))
        process = arena.sides[0].process
        seconds = options.scaled(32)  # more than the time between sweeps
        before = process.cpu_ns()
        time.sleep(seconds)
        share = (process.cpu_ns() - before) / 1e9 / seconds
        arena.latency(prompts)  # checks that every stream is still followed
        yield Figure("Share of a core, 2,048 idle streams", "%", 100 * share, at_most=2)
        yield Figure("Resident memory, 2,048 idle streams", "MB", process.resident_bytes() / 1e6)


def views(options: Options) -> Iterator[Figure]:
    """How long a query can wait while someone reads a page that lists every stream."""
    fleet = Fleet(options.scaled(4000), 16, 64)
    with servers(fleet, peer=False) as arena, ExitStack() as stack:
        [server], (held, asked) = arena.sides, islice(unrelated(256), 2)
        arena.feed(fleet.pin([held], fleet.workers))
        # Nobody holds it, so the reply is short and the time is all waiting.
        query = server.query_request(asked.tokens, Asking())
        prober = in_child(stack, Prober)
        for path in ("/health", "/metrics", "/status", "/streams", "/workers"):
            longest, seconds = [], []
            for _ in range(_READS):
                prober.start(server.port, [query])
                start = time.perf_counter()
                exchange_once(server.port, build_request(path))
                seconds.append(time.perf_counter() - start)
                time.sleep(0.05)  # what the reply leaves behind is freed after it
                longest.append(max(latency for latency, _ in prober.stop()) / 1e6)
            name = f"{path} is read, {fleet.workers:,} streams"
            note = f"the median of {_READS} reads; the worst was {max(longest):.1f} ms"
            yield Figure(f"Longest query while {name}", "ms", median(longest), at_most=10, note=note)
            yield Figure(f"Time in which {name}", "ms", median(seconds) * 1000)


def turnovers(options: Options) -> Iterator[Figure]:
    fleet, prompts = Fleet(64, 16, options.scaled(4096)), options.prompts()
    with servers(fleet, peer=False) as arena:
        grown = []
        for _ in range(10):
            arena.feed(fleet.run(prompts, 10 * fleet.workers * fleet.capacity))
            grown.append(arena.memory()[OURS] / 1e6)
        arena.latency(options.take(prompts, 200), passes=1)  # for its checks
        yield Figure("Memory after 10 turnovers", "MB", grown[0])
        yield Figure("Memory after 100 turnovers", "MB", grown[-1])
        yield Figure(
            "Highest memory up to 100 turnovers over that after 10", "x", max(grown) / grown[0], at_most=1.15
        )


def snapshot(options: Options) -> Iterator[Figure]:
    blocks = options.scaled(10_000_000)
    fleet, prompts = Fleet(64, 16, capacity=blocks), options.prompts()
    with TemporaryDirectory() as folder, servers(fleet, f"--state-dir={folder}", peer=False) as arena:
        [server] = arena.sides
        arena.feed(fleet.fill(prompts, blocks))
        yield Figure(f"Saving {blocks:,} blocks, from SIGTERM to exit", "s", server.stop(), at_most=5)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        yield Figure("State directory per block", "B", size / blocks)
        restoring = server.start()
        server.publishers.wait_for_subscribers()
        arena.feed(fleet.pin(islice(unrelated(16), 1), fleet.workers))  # each stream proves itself
        arena.latency(options.take(options.prompts(), 400), passes=1)  # for its checks
        yield Figure(f"Restoring {blocks:,} blocks, from start to ready", "s", restoring, at_most=5)


def blocks(options: Options) -> Iterator[Figure]:
    def costs(held: int) -> _Costs:
        fleet = Fleet(64, 16, capacity=held)
        with servers(fleet, peer=False) as arena:
            cpu = arena.feed(fleet.fill(options.prompts(), held))[OURS]
            return {
                ("Ingest CPU", "ms"): cpu * held / 1e6,
                ("Memory", "MB"): arena.memory()[OURS] / 1e6,
                ("JSON query", "µs"): arena.latency(options.take(options.prompts(), 200))[OURS],
            }

    held = options.scaled(1_000_000)
    return _tenfold(f"{held:,} blocks", costs(held), costs(10 * held))


def workers(options: Options) -> Iterator[Figure]:
    def costs(count: int) -> _Costs:
        """Each holds the same prompts, and as many blocks again of the trace."""
        fleet = Fleet(count, 16, 2048)
        with servers(fleet, peer=False) as arena:
            shared = list(islice(unrelated(4096), 8))
            held = count * fleet.capacity
            cpu = (
                arena.feed(fleet.run(options.prompts(), held))[OURS]
                + arena.feed(fleet.pin(shared, count))[OURS]
            )
            return {
                ("Ingest CPU", "ms"): cpu * held / 1e6,
                ("Memory", "MB"): arena.memory()[OURS] / 1e6,
                ("JSON query that all match", "µs"): arena.latency(shared, passes=25)[OURS],
            }

    count = options.scaled(200)
    return _tenfold(f"{count:,} workers", costs(count), costs(10 * count))


def prompt_length(options: Options) -> Iterator[Figure]:
    def costs(length: int) -> _Costs:
        fleet = Fleet(8, 16, 64)
        with servers(fleet, peer=False) as arena:
            prompts = options.take(unrelated(length), 4)
            cpu = arena.feed(fleet.pin(prompts, fleet.workers))[OURS]
            process = arena.sides[0].process
            empty = process.resident_bytes() - arena.memory()[OURS]
            process.reset_peak()
            return {
                ("Ingest CPU", "ms"): cpu * fleet.kept_blocks / 1e6,
                ("JSON query", "µs"): arena.latency(prompts, passes=9)[OURS],
                ("Peak memory", "MB"): (process.peak_bytes() - empty) / 1e6,
            }

    return _tenfold("100,000 tokens", costs(100_000), costs(1_000_000))


def _tenfold(size: str, small: _Costs, large: _Costs) -> Iterator[Figure]:
    for (name, unit), cost in small.items():
        yield Figure(f"{name}, {size}", unit, cost)
        yield Figure(f"{name}, ten times as many", "x", large[name, unit] / cost, at_most=_ABOUT_TENFOLD)


CASES: dict[str, Case] = {
    case.__name__: case for case in (idle, views, turnovers, snapshot, blocks, workers, prompt_length)
}
