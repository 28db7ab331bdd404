"""Endless sequences of prompts: from a trace in Mooncake's format, or generated."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from random import Random

from .prompts import SEGMENT, Prompt, new_prompt, new_segments


@dataclass(frozen=True)
class Request:
    input_length: int
    output_length: int
    hash_ids: list[int]


def read_trace(path: Path) -> list[Request]:
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    rows = [json.loads(line) for line in lines if line.strip()]
    return [Request(row["input_length"], row["output_length"], row["hash_ids"]) for row in rows]


def generate_trace() -> list[Request]:
    """Conversations under one system prompt, with about the lengths and reuse of Mooncake's."""
    random = Random(3)
    ids = count(1)
    trace: list[Request] = []
    for _ in range(12_000):
        if trace and random.random() < 0.34:
            earlier = random.choice(trace[-1500:])
            length = earlier.input_length + earlier.output_length + int(random.lognormvariate(6, 1))
            shared = earlier.hash_ids[: earlier.input_length // SEGMENT]
        else:
            length = 900 + min(int(random.lognormvariate(8.7, 1.1)), 120_000)
            shared = [0]
        fresh = islice(ids, -(-length // SEGMENT) - len(shared))
        trace.append(Request(length, min(int(random.expovariate(1 / 340)), 2000), [*shared, *fresh]))
    return trace


def replay(trace: list[Request]) -> Iterator[Prompt]:
    """The trace again and again, with new text on each lap."""
    random = Random(4)
    while True:
        starts: defaultdict[int, int] = defaultdict(lambda: new_segments(random, 1)[0])
        for request in trace:
            segments = (*(starts[i] for i in request.hash_ids), *new_segments(random, request.output_length))
            yield Prompt(segments, request.input_length, request.output_length)


def unrelated(length: int) -> Iterator[Prompt]:
    random = Random(length)
    while True:
        yield new_prompt(random, length)


def under_one_root(tail: int) -> Iterator[Prompt]:
    """One shared segment, then `tail` tokens of each prompt's own."""
    random = Random(5)
    root = new_segments(random, SEGMENT)
    while True:
        yield Prompt(root + new_segments(random, tail), SEGMENT + tail)
