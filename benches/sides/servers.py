"""`kvconductor serve` and Dynamo's standalone indexer."""

import json
import os
import socket
import subprocess
import sys
import time
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import xxhash

import kvconductor

from ..workload.fleet import Answer
from ..workload.prompts import Tokens
from ..workload.wire import POOL
from .baseline import BASELINE, chosen_baseline
from .http import Connection, build_request, exchange_once
from .process import Process, in_child
from .side import MODEL, OURS, Asking, Side, Timed, read_matches, time_calls


class Server(Side):
    def __init__(
        self,
        stack: ExitStack,
        name: str,
        block_size: int,
        arguments: list[str],
        ready: str,
        checkout: Path | None = None,
    ) -> None:
        super().__init__(stack, name, block_size)
        with socket.create_server(("127.0.0.1", 0)) as vacant:
            self.port: int = vacant.getsockname()[1]
        self._command = [sys.executable, "-m", *arguments, "--port", str(self.port)]
        self._ready = build_request(ready)
        self._stack = stack
        self._checkout = checkout
        self.start()

    def start(self) -> float:
        """Seconds until it is ready."""
        start = time.perf_counter()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("KVCONDUCTOR_")}
        if self._checkout:
            environment["PYTHONPATH"] = str(self._checkout / "python")
        self._child = self._stack.enter_context(
            subprocess.Popen(self._command, env=environment, stdout=subprocess.DEVNULL)
        )
        self._stack.callback(self._child.kill)
        self.process = Process(self._child.pid)
        while self._child.poll() is None:
            with suppress(ConnectionError):
                exchange_once(self.port, self._ready)
                return time.perf_counter() - start
            time.sleep(0.005)
        raise RuntimeError(f"{self.name} exited with status {self._child.returncode}")

    def stop(self) -> float:
        """Seconds from SIGTERM to its exit."""
        start = time.perf_counter()
        self._child.terminate()
        self._child.wait()
        return time.perf_counter() - start

    def time(self, prompts: Sequence[Tokens], how: Asking) -> Timed:
        if how.client:
            return self._time_client(prompts, how)
        requests = [self.query_request(tokens, how) for tokens in prompts]
        read = partial(self.read_reply, how=how)
        if how.reconnect:
            return time_calls(partial(exchange_once, self.port), requests, read)
        with Connection(self.port) as connection:
            connection.exchange(self._ready)  # accepting it is no part of the first query
            return time_calls(connection.exchange, requests, read)

    @abstractmethod
    def query_request(self, tokens: Tokens, how: Asking) -> bytes: ...

    @abstractmethod
    def read_reply(self, body: bytes, how: Asking) -> Answer: ...

    @abstractmethod
    def _time_client(self, prompts: Sequence[Tokens], how: Asking) -> Timed: ...

    def _register(self, **fields: Any) -> None:
        body = _json({"block_size": self.block_size, "dp_rank": 0, **fields}, Asking())
        exchange_once(self.port, build_request("/register", body))

    def _content_hashes(self, tokens: Tokens) -> np.ndarray:
        blocks = tokens[: len(tokens) - len(tokens) % self.block_size].reshape(-1, self.block_size)
        return np.array([xxhash.xxh3_64_intdigest(block.data, 1337) for block in blocks], np.uint64)


class _Caller:
    def time(self, port: int, prompts: Sequence[Tokens], how: Asking) -> Timed:
        with kvconductor.Client(f"http://127.0.0.1:{port}") as client:
            client.query(MODEL, [0])  # connects
            return time_calls(partial(client.query, MODEL), map(how.contain, prompts), read_matches)


class OurServer(Server):
    def __init__(
        self, stack: ExitStack, block_size: int, flags: Sequence[str] = (), checkout: Path | None = None
    ) -> None:
        arguments = ["kvconductor", "serve", "--log-level=warning", *flags]
        super().__init__(stack, BASELINE if checkout else OURS, block_size, arguments, "/ready", checkout)

    @cached_property
    def _caller(self) -> _Caller:
        """Each version's client needs an interpreter of its own."""
        return in_child(self._stack, _Caller, self._checkout) if chosen_baseline() else _Caller()

    def register(self, stream: int, url: str) -> None:
        where = {"endpoint": url} if stream == POOL else {"medium_endpoints": {"npu": url}}
        self._register(
            instance_id=str(stream), modelname=MODEL, type="vLLM", store_backend="Memcache", **where
        )

    def query_request(self, tokens: Tokens, how: Asking) -> bytes:
        path, key = ("/query_by_hash", "block_hashes") if how.by_hash else ("/query", "token_ids")
        words = self._content_hashes(tokens) if how.by_hash else tokens
        if how.encoding == "packed":
            path += f"?model={MODEL}&block_size={self.block_size}"
            return build_request(path, words.tobytes(), "application/octet-stream")
        fields = {"model": MODEL, "block_size": self.block_size, key: words.tolist()}
        if how.encoding == "msgpack":
            return build_request(path, msgpack.packb(fields), "application/msgpack")
        return build_request(path, _json(fields, how))

    def read_reply(self, body: bytes, how: Asking) -> Answer:
        reply = msgpack.unpackb(body) if how.encoding == "msgpack" else json.loads(body)
        unit = self.block_size if how.by_hash else 1
        return {worker: length * unit for worker, length in _longest_matches(reply["default"]).items()}

    def _time_client(self, prompts: Sequence[Tokens], how: Asking) -> Timed:
        return self._caller.time(self.port, prompts, how)


class DynamoServer(Server):
    def __init__(self, stack: ExitStack, block_size: int, threads: int) -> None:
        arguments = ["dynamo.indexer", f"--threads={threads}"]
        super().__init__(stack, f"Dynamo, threads={threads}", block_size, arguments, "/health")

    def register(self, stream: int, url: str) -> None:
        self._register(instance_id=stream, model_name=MODEL, endpoint=url)

    def query_request(self, tokens: Tokens, how: Asking) -> bytes:
        if how.by_hash:
            signed = self._content_hashes(tokens).view(np.int64).tolist()
            return build_request("/query_by_hash", _json({"model_name": MODEL, "block_hashes": signed}, how))
        return build_request("/query", _json({"model_name": MODEL, "token_ids": tokens.tolist()}, how))

    def read_reply(self, body: bytes, how: Asking) -> Answer:
        return _longest_matches(json.loads(body)["instances"])

    def _time_client(self, prompts: Sequence[Tokens], how: Asking) -> Timed:
        """The standard library's client, which costs less than httpx or requests."""

        def query(token_ids: list[int]) -> Any:
            body = _json({"model_name": MODEL, "token_ids": token_ids}, how)
            connection.request("POST", "/query", body, {"content-type": "application/json"})
            return json.loads(connection.getresponse().read())["instances"]

        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            query([0])  # connects
            return time_calls(query, (tokens.tolist() for tokens in prompts), _longest_matches)


def _json(fields: dict[str, Any], how: Asking) -> bytes:
    return json.dumps(fields, separators=None if how.encoding == "spaced json" else (",", ":")).encode()


def _longest_matches(instances: dict[str, Any]) -> Answer:
    return {int(name): length for name, found in instances.items() if (length := found["longest_matched"])}
