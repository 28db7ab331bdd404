"""What every side can do, and the ways to ask it."""

import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..workload.fleet import Answer
from ..workload.prompts import Tokens
from .process import Process
from .publishers import Publishers

if TYPE_CHECKING:
    from kvconductor import Matches

OURS = "kvconductor"
MODEL = "model"
Timed = list[tuple[int, Answer]]  # nanoseconds and answer, for each prompt


@dataclass(frozen=True)
class Asking:
    """Where Dynamo lacks a way, it is asked in compact JSON or from a list."""

    encoding: Literal["json", "spaced json", "msgpack", "packed"] = "json"
    by_hash: bool = False
    reconnect: bool = False  # a new connection for each query
    client: bool = False  # through a Python client, with encoding and decoding inside the timed call
    container: Literal["list", "array", "int32", "int64"] = "list"  # for a client or an embedded index
    choose: bool = False  # an embedded router's choice; the answer holds that worker alone

    def contain(self, tokens: Tokens) -> Any:
        if self.container == "list":
            return tokens.tolist()
        return (
            array("I", tokens.tobytes())
            if self.container == "array"
            else tokens.astype(np.dtype(self.container))
        )


class Side(ABC):
    process: Process

    def __init__(self, stack: ExitStack, name: str, block_size: int) -> None:
        self.name = name
        self.block_size = block_size
        self.publishers = stack.enter_context(closing(Publishers()))

    @abstractmethod
    def register(self, stream: int, url: str) -> None: ...

    @abstractmethod
    def time(self, prompts: Sequence[Tokens], how: Asking) -> Timed:
        """Prepares every query, asks them back to back, and only then reads the replies."""


def time_calls(call: Callable[[Any], Any], inputs: Iterable[Any], read: Callable[[Any], Answer]) -> Timed:
    clock = time.perf_counter_ns
    results = []
    for prepared in list(inputs):
        start = clock()
        result = call(prepared)
        results.append((clock() - start, result))
    return [(nanoseconds, read(result)) for nanoseconds, result in results]


def read_matches(matches: Matches) -> Answer:
    return {int(instance): match.matched_tokens for (instance, _), match in matches.items()}
