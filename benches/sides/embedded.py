"""`Conductor` and Dynamo's `SelectionService`, each inside a Python process that does nothing else."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

import kvconductor

from ..workload.fleet import Answer
from ..workload.prompts import Tokens
from .baseline import BASELINE
from .process import Process, in_child
from .side import MODEL, OURS, Asking, Side, Timed, read_matches, time_calls


class _Library(ABC):
    _busy = False

    def pid(self) -> int:
        return os.getpid()

    def set_busy(self, busy: bool) -> None:
        """Starts or ends a thread that always wants the interpreter lock."""

        def spin() -> None:
            while self._busy:
                pass

        self._busy = busy
        threading.Thread(target=spin, daemon=True).start()

    @abstractmethod
    def register(self, worker: int, url: str, block_size: int) -> None: ...

    @abstractmethod
    def time(self, prompts: Sequence[Tokens], how: Asking, block_size: int) -> Timed: ...


class _OurLibrary(_Library):
    def __init__(self) -> None:
        self._conductor = kvconductor.Conductor()
        self._router = kvconductor.Router(self._conductor, MODEL)
        self._workers: list[tuple[str, int]] = []

    def register(self, worker: int, url: str, block_size: int) -> None:
        self._conductor.register(str(worker), model=MODEL, block_size=block_size, endpoints={"npu": url})
        self._workers.append((str(worker), 0))
        self._router.set_workers(self._workers)

    def time(self, prompts: Sequence[Tokens], how: Asking, block_size: int) -> Timed:
        if not how.choose:
            return time_calls(partial(self._conductor.query, MODEL), map(how.contain, prompts), read_matches)

        def choose(token_ids: list[int]) -> Answer:
            with self._router.route(token_ids) as lease:
                return {int(lease.worker[0]): lease.confirmed_tokens}

        # The router leaves out the last token.
        return time_calls(choose, ([*tokens.tolist(), 0] for tokens in prompts), dict)


class _DynamoLibrary(_Library):
    def __init__(self, threads: int) -> None:
        from dynamo._core import SelectionService  # only this child pays for loading it

        self._service = SelectionService(indexer_threads=threads)
        self._loop = uvloop.new_event_loop()

    def register(self, worker: int, url: str, block_size: int) -> None:
        async def upsert() -> None:
            fields = {"worker_id": worker, "model_name": MODEL, "block_size": block_size}
            addresses = {"endpoint": "http://127.0.0.1", "kv_events_endpoint": url}
            await self._service.upsert_worker(fields | addresses | {"max_num_batched_tokens": 8192})

        self._loop.run_until_complete(upsert())

    def time(self, prompts: Sequence[Tokens], how: Asking, block_size: int) -> Timed:
        call = self._service.select if how.choose else self._service.overlap_scores

        def read(reply: Any) -> Answer:
            if how.choose:
                return {reply["worker_id"]: reply["overlap"]["longest_matched"]}
            return {
                w["worker_id"]: w["device_blocks"] * block_size
                for w in reply["workers"]
                if w["device_blocks"]
            }

        async def ask_all() -> Timed:
            replies = []
            for request in [{"model_name": MODEL, "token_ids": tokens.tolist()} for tokens in prompts]:
                start = time.perf_counter_ns()
                reply = await call(request)
                replies.append((time.perf_counter_ns() - start, reply))
            return [(nanoseconds, read(reply)) for nanoseconds, reply in replies]

        return self._loop.run_until_complete(ask_all())


class Embedded(Side):
    def __init__(
        self,
        stack: ExitStack,
        block_size: int,
        dynamo_threads: int | None = None,
        checkout: Path | None = None,
    ) -> None:
        name = f"Dynamo, threads={dynamo_threads}" if dynamo_threads else BASELINE if checkout else OURS
        super().__init__(stack, name, block_size)
        self.library: _Library = (
            in_child(stack, partial(_DynamoLibrary, dynamo_threads))
            if dynamo_threads
            else in_child(stack, _OurLibrary, checkout)
        )
        self.process = Process(self.library.pid())

    def register(self, stream: int, url: str) -> None:
        self.library.register(stream, url, self.block_size)

    def time(self, prompts: Sequence[Tokens], how: Asking) -> Timed:
        return self.library.time(prompts, how, self.block_size)
