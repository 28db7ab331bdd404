"""What the headline holds fixed, varied one thing at a time. No case should lose to Dynamo."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, tee
from statistics import fmean, median

from ..arena import embedded, servers
from ..figures import Figure
from ..sides.http import Connection, build_request
from ..sides.side import MODEL, OURS, Asking
from ..workload.fleet import Fleet, Store
from ..workload.prompts import Prompt
from ..workload.traces import under_one_root, unrelated
from .options import Case, Options

_USUAL = Fleet(workers=64, block_size=16, capacity=4096)  # a pattern: each case runs a copy
_OFFLOADING = replace(_USUAL, offload="own", placeholders=1)
_MOST_DYNAMO_WORKERS = 1024  # it takes two threads and about eight descriptors for each
_CONTAINERS = [Asking(container=c) for c in ("list", "array", "int32", "int64")]


def replayed(
    options: Options, pattern: Fleet, source: Callable[[Options], Iterator[Prompt]] = Options.prompts
) -> Iterator[Figure]:
    """Fills the caches, turns them over once, and asks for prompts that were served lately."""
    fleet = replace(pattern, capacity=options.scaled(pattern.capacity))
    prompts, served = tee(source(options))
    blocks = fleet.workers * fleet.capacity
    with servers(fleet, peer=fleet.workers <= _MOST_DYNAMO_WORKERS) as arena:
        arena.feed(fleet.run(prompts, blocks))
        yield arena.figure("Ingest, CPU per block", "ns", arena.feed(fleet.run(prompts, blocks)))
        upcoming, history = next(prompts), []
        while (prompt := next(served)) is not upcoming:
            history.append(prompt)
        yield arena.figure("JSON query", "µs", arena.latency(history[-options.scaled(120) :]))


def against_plain(options: Options, pattern: Fleet, plain: Fleet) -> Iterator[Figure]:
    """Two servers of ours follow the same requests in turns. The first may need 1.3 times as much."""
    fleets = [replace(each, capacity=options.scaled(each.capacity)) for each in (pattern, plain)]
    turns, blocks = 8, plain.workers * fleets[1].capacity
    with servers(fleets[0], peer=False) as first, servers(fleets[1], peer=False) as second:
        arenas, source = (first, second), options.prompts()
        ingest: list[list[float]] = [[], []]
        queries: list[list[float]] = [[], []]
        for turn in range(2 * turns):
            prompts: list[Prompt] = []
            while sum(prompt.length for prompt in prompts) < blocks * plain.block_size / turns:
                prompts.append(next(source))
            for at, arena in enumerate(arenas):
                cpu = arena.feed(step for prompt in prompts for step in arena.fleet.serve(prompt))[OURS]
                if turn >= turns:  # the caches are full
                    ingest[at].append(cpu)
                    queries[at].append(arena.latency(prompts[-15:])[OURS])
        for name, unit, (ours, theirs) in (
            ("Ingest, CPU per block", "ns", ingest),
            ("JSON query", "µs", queries),
        ):
            yield Figure(name, unit, fmean(ours), {"plain": fmean(theirs)}, at_least=round(1 / 1.3, 2))


def trickle(options: Options) -> Iterator[Figure]:
    fleet = replace(_USUAL, capacity=256, chunk=16)
    with servers(fleet) as arena:
        prompts = unrelated(512)
        arena.feed(fleet.run(prompts, fleet.workers * fleet.capacity))
        cpu = arena.feed(fleet.run(prompts, options.scaled(4000)), messages_per_sec=2000)
        yield arena.figure("Ingest of 2,000 one-block messages a second, CPU per block", "ns", cpu)


def lengths(options: Options) -> Iterator[Figure]:
    fleet = replace(_USUAL, workers=8)
    with servers(fleet) as arena:
        for length in (16, 256, 4096, 65_536, 1_000_000):
            source, count = unrelated(length), min(1_000_000 // length, 100)
            hits, misses = options.take(source, count), options.take(source, count)
            arena.feed(fleet.pin(hits, fleet.workers))
            for name, prompts in (("all hit", hits), ("all miss", misses)):
                yield arena.figure(
                    f"JSON query, {length:,} tokens, {name}", "µs", arena.latency(prompts, passes=9)
                )


def encodings(options: Options) -> Iterator[Figure]:
    fleet, prompts = replace(_USUAL), options.prompts()
    with servers(fleet) as arena:
        arena.feed(fleet.run(prompts, options.scaled(250_000)))
        upcoming = options.take(prompts, 120)
        for route in ("/query", "/query_by_hash"):
            for encoding in ("json", "spaced json", "msgpack", "packed"):
                how = Asking(encoding, by_hash=route == "/query_by_hash")
                yield arena.figure(f"{route}, {encoding}", "µs", arena.latency(upcoming, how))
        for how in _CONTAINERS:
            latency = arena.latency(upcoming, replace(how, client=True))
            yield arena.figure(f"Client.query, {how.container}", "µs", latency)
        short = arena.latency(options.take(unrelated(64), 200), Asking(client=True))
        yield arena.figure("Client.query, 64 tokens", "µs", short)


def in_process(options: Options) -> Iterator[Figure]:
    fleet, prompts = replace(_USUAL), options.prompts()
    blocks = options.scaled(250_000)
    with embedded(fleet) as arena:
        yield arena.figure("Ingest, CPU per block", "ns", arena.feed(fleet.run(prompts, 2 * blocks)))
        upcoming, short = options.take(prompts, 120), options.take(unrelated(64), 200)
        for how in _CONTAINERS:
            yield arena.figure(f"Conductor.query, {how.container}", "µs", arena.latency(upcoming, how))
        yield arena.figure("Conductor.query, 64 tokens", "µs", arena.latency(short))
        for name, asked in (("trace prompts", upcoming), ("64 tokens", short)):
            yield arena.figure(
                f"The router's choice, {name}", "µs", arena.latency(asked, Asking(choose=True))
            )

        round_ = arena.rounds.whole(fleet.run(prompts, blocks))
        messages_for = arena.encode(round_)
        wall = {}
        for side in arena.sides:
            messages = messages_for(side)
            side.library.set_busy(True)
            wall[side.name] = arena.flood(side, round_, messages) * 1e9 / round_.blocks
            side.library.set_busy(False)
        yield arena.figure("Ingest beside a busy Python thread, wall time per block", "ns", wall)


def router(options: Options, workers: int) -> Iterator[Figure]:
    """Every worker holds the shorter prompts, and eight the longest."""
    fleet = replace(_USUAL, workers=workers)
    with embedded(fleet, peer=workers <= _MOST_DYNAMO_WORKERS) as arena:
        for length, count, holders in ((64, 16, workers), (4096, 4, workers), (1_000_000, 1, 8)):
            prompts = options.take(unrelated(length), count)
            arena.feed(fleet.pin(prompts, holders))
            latency = arena.latency(prompts, Asking(choose=True), passes=15)
            yield arena.figure(f"The router's choice, {length:,} tokens", "µs", latency)


def posted_events(options: Options) -> Iterator[Figure]:
    """Dynamo has no such route."""
    fleet, prompts = replace(_USUAL, chunk=None), options.prompts()
    with servers(fleet, peer=False) as arena, Connection(arena.sides[0].port) as connection:
        steps = list(fleet.run(prompts, options.scaled(500_000)))
        process = arena.sides[0].process
        requests = [build_request("/events", _events_body(step, fleet.block_size)) for step in steps]
        before = process.cpu_ns()
        for request in requests:
            connection.exchange(request)
        process.wait_until_idle()
        cpu = (process.cpu_ns() - before) / sum(step.last - step.first for step in steps)
        arena.latency([step.prompt for step in islice(reversed(steps), 100)], passes=1)  # for its checks
        yield Figure("POST /events, CPU per block", "ns", cpu)


def _events_body(step: Store, block_size: int) -> bytes:
    whole = replace(step.prompt, length=step.last * block_size)
    stored = {
        "type": "stored",
        "block_hashes": step.hashes[step.first : step.last],
        "parent_hash": step.hashes[step.first - 1] if step.first else None,
        "token_ids": whole.tokens[step.first * block_size :].tolist(),
        "block_size": block_size,
    }
    removed = [{"type": "removed", "block_hashes": step.evicted}] if step.evicted else []
    return json.dumps(
        {"instance_id": str(step.worker), "model_name": MODEL, "events": [*removed, stored]}
    ).encode()


def start_up(options: Options) -> Iterator[Figure]:
    with servers(replace(_USUAL, workers=0)) as arena:
        seconds: dict[str, list[float]] = {side.name: [] for side in arena.sides}
        for _ in range(5):
            for side in arena.in_turn():
                side.stop()
                seconds[side.name].append(side.start())
        yield arena.figure(
            "From start to ready", "ms", {side: 1000 * median(s) for side, s in seconds.items()}
        )
        resident = {side.name: side.process.resident_bytes() / 1e6 for side in arena.sides}
        yield arena.figure("Resident memory when empty", "MB", resident, None)


CASES: dict[str, Case] = {
    **{
        f"workers.{count}": partial(replayed, pattern=replace(_USUAL, workers=count, capacity=capacity))
        for count, capacity in ((8, 32_768), (128, 2048), (1024, 512), (4096, 256))
    },
    **{
        f"block_size.{size}": partial(replayed, pattern=replace(_USUAL, block_size=size, capacity=capacity))
        for size, capacity in ((1, 16_384), (4, 8192), (64, 2048), (1024, 256))
    },
    **{f"router.{count}": partial(router, workers=count) for count in (8, 1024, 4096)},
    "hot_root": partial(replayed, pattern=_USUAL, source=lambda _: under_one_root(64)),
    "many_roots": partial(replayed, pattern=_USUAL, source=lambda _: unrelated(64)),
    "one_block_messages": partial(replayed, pattern=replace(_USUAL, capacity=2048, chunk=16)),
    "scattered": partial(replayed, pattern=replace(_USUAL, scattered=True), source=lambda _: unrelated(4096)),
    "hybrid": partial(replayed, pattern=replace(_USUAL, hybrid=True)),
    "own_cpu_tier": partial(replayed, pattern=replace(_USUAL, offload="own")),
    "lookahead": partial(against_plain, pattern=replace(_USUAL, lookahead=True), plain=_USUAL),
    "chunks": partial(against_plain, pattern=replace(_OFFLOADING, placeholders=4), plain=_OFFLOADING),
    "pool": partial(replayed, pattern=replace(_USUAL, offload="pool")),
    **{case.__name__: case for case in (trickle, lengths, encodings, in_process, posted_events, start_up)},
}
