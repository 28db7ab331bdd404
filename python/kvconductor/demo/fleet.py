"""Simulated engines, and a coordinator that sends them chat traffic."""

import random
import time
from collections import deque

import zmq

from kvconductor.client import Client
from kvconductor.demo.engine import BLOCK_SIZE, Engine
from kvconductor.errors import UnavailableError

MODEL = "demo"
EXAMPLE = list(range(1, 4 * BLOCK_SIZE + 1))
_SETTLE_SECS = 10


class Fleet:
    def __init__(self, client: Client, size: int) -> None:
        self._client = client
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.max_sockets = size + 1
        self._random = random.Random(0)
        self._system_prompts = [self._words(256) for _ in range(6)]
        self._chats: deque[list[int]] = deque(maxlen=60)
        self._engines = {
            f"prefill-{number}": Engine(self._context, device_blocks=1000, cpu_blocks=2000)
            for number in range(size)
        }
        for name, engine in self._engines.items():
            client.register(name, model=MODEL, block_size=BLOCK_SIZE, endpoints={"npu": engine.url})
        for engine in self._engines.values():
            engine.wait_for_subscriber()

    def close(self) -> None:
        self._context.destroy(linger=0)

    def cache_example(self) -> None:
        """Gives the first engines less and less of the example, or keeps them from evicting it."""
        for engine, blocks in zip(self._engines.values(), (4, 2, 1), strict=False):
            engine.prefill(EXAMPLE[: blocks * BLOCK_SIZE])

    def settle(self) -> None:
        """Returns once the conductor has seen every event."""
        sent = {name: engine.batches - 1 for name, engine in self._engines.items() if engine.batches}
        deadline = time.monotonic() + _SETTLE_SECS
        while not sent.items() <= {
            (each["instance_id"], each["last_seq"]) for each in self._client.streams()
        }:
            if time.monotonic() > deadline:
                raise UnavailableError("the conductor did not receive the engines' events")
            time.sleep(0.01)

    def serve_request(self) -> None:
        """A chat's next turn goes to the engine that holds most of it, and a new chat to any."""
        if self._chats and self._random.random() < 0.8:
            chat = self._random.choice(self._chats)
        else:
            chat = list(self._random.choice([*self._system_prompts, [], []]))
            self._chats.append(chat)
        chat += self._words(self._random.randrange(50, 300))
        matches = self._client.query(MODEL, chat)
        held = {name: match.matched_tokens for (name, _), match in matches.items()}
        name = max(self._engines, key=lambda name: held.get(name, 0) + self._random.uniform(0, 500))
        self._engines[name].prefill(chat)

    def _words(self, count: int) -> list[int]:
        return self._random.choices(range(100, 150_000), k=count)
