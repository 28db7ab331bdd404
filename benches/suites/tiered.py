"""A pool of ten million blocks under 128 workers: does a match on CPU cost more than one on the device?"""

from collections.abc import Iterator

from ..arena import servers
from ..figures import Figure
from ..sides.side import OURS, Asking
from ..workload.fleet import Fleet, Store
from ..workload.traces import unrelated
from .options import Case, Options

_POOL_BLOCKS = 10_000_000


def pool(options: Options) -> Iterator[Figure]:
    fleet, prompts = Fleet(128, 16, options.scaled(16_384), offload="pool"), options.prompts()

    def fill_the_pool() -> Iterator[Store]:
        while (missing := options.scaled(_POOL_BLOCKS) - fleet.kept_blocks) > 0:
            yield from fleet.run(prompts, missing)

    with servers(fleet) as arena:
        yield arena.figure("Ingest, CPU per block of either tier", "ns", arena.feed(fill_the_pool()))
        held = fleet.device_blocks + fleet.kept_blocks
        yield arena.figure("Memory per held block", "B", {s: n / held for s, n in arena.memory().items()})
        yield arena.figure(
            "JSON query, next prompts of the trace", "µs", arena.latency(options.take(prompts, 200))
        )
        evicted = options.take(options.prompts(), 200)
        yield arena.figure("JSON query, first prompts of the trace, on CPU", "µs", arena.latency(evicted), 3)

        fresh = unrelated(32_768)
        for holders in (8, 128):
            on_device, on_cpu = options.take(fresh, 2), options.take(fresh, 2)
            arena.feed(fleet.pin(on_device, holders))
            arena.feed(fleet.pin(on_cpu, holders, "cpu"))
            for route, how in (("JSON query", Asking()), ("JSON query by hash", Asking(by_hash=True))):
                name = f"{route}, 32,768 tokens, {holders} workers"
                device, cpu = arena.latencies([on_device, on_cpu], how, passes=30)
                yield arena.figure(f"{name}, on the device", "µs", device)
                yield arena.figure(f"{name}, on CPU", "µs", cpu, 3)
                yield Figure(f"{name}, CPU over device", "x", cpu[OURS] / device[OURS], at_most=1.5)


CASES: dict[str, Case] = {"pool": pool}
