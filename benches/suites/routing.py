"""What the router itself costs under agent traffic: a choice, a streamed frame, and its memory."""

import json
import logging
import resource
import time
from array import array
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from random import Random

from kvconductor import Conductor, Router

from ..arena import embedded
from ..figures import Figure
from ..sides.baseline import chosen_baseline
from ..sides.side import Asking
from ..workload.fleet import Fleet
from ..workload.prompts import Prompt, new_prompt, new_segments
from .options import Case, Options

_HEADER_TOKENS = 4096
_MOST_DYNAMO_WORKERS = 1024


def choice(options: Options, workers: int) -> Iterator[Figure]:
    """Every worker holds the header, and one holds the chats. Each figure is a choice and its release."""
    random, count = Random(14), options.scaled(64)
    header = new_prompt(random, _HEADER_TOKENS)

    def chats(tokens: int) -> list[Prompt]:
        return [
            Prompt(header.starts + new_segments(random, tokens), header.length + tokens) for _ in range(count)
        ]

    fleet, under_way = Fleet(workers, block_size=128, capacity=1024), chats(8192)
    with embedded(fleet, peer=chosen_baseline() is not None or workers <= _MOST_DYNAMO_WORKERS) as arena:
        arena.feed([*fleet.pin([header], workers), *fleet.pin(under_way, 1)])
        for name, prompts in (
            ("64 tokens that nobody holds", [new_prompt(random, 64) for _ in range(count)]),
            ("a new chat of 5,120 tokens", chats(1024)),
            ("a follow-up of 12,288 tokens", under_way),
        ):
            yield arena.figure(
                f"A choice for {name}", "µs", arena.latency(prompts, Asking(choose=True), passes=9)
            )


def frame(options: Options) -> Iterator[Figure]:
    chunk = {"id": "chatcmpl-1", "choices": [{"index": 0, "delta": {"content": " word"}}], "usage": None}
    frames = [f"data: {json.dumps(chunk)}\n\n".encode()] * options.scaled(400_000)
    with Conductor() as conductor:
        conductor.register("worker", model="model", block_size=16)
        with Router(conductor, "model").route([1, 2, 3]) as lease:
            start = time.perf_counter_ns()
            for each in frames:
                lease.observe(each)
            yield Figure("Observing one streamed chunk", "ns", (time.perf_counter_ns() - start) / len(frames))


def memory(options: Options) -> Iterator[Figure]:
    """The worst case: no two prompts are alike, and the workers have no events and keep being replaced."""
    logging.getLogger("kvconductor.coordinator").setLevel(logging.ERROR)  # It would name each unknown worker.
    prompt, done = array("I", range(8192)), 0
    with Conductor() as conductor:
        router, before = Router(conductor, "model"), _resident_bytes()
        for total in (options.scaled(20_000), options.scaled(100_000)):
            for number in range(done, done := total):
                if number % 1000 == 0:
                    router.set_workers((f"worker-{number}", rank) for rank in range(8))
                prompt[0] = number
                router.route(prompt).release()
            yield Figure(f"Growth after {total:,} choices", "MiB", (_resident_bytes() - before) / 2**20)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


CASES: dict[str, Case] = {
    **{f"choice.{workers}": partial(choice, workers=workers) for workers in (8, 64, 512, 4096)},
    "frame": frame,
    "memory": memory,
}
