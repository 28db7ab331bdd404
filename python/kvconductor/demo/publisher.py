"""A rank's two ZMQ sockets, as vLLM has them: one publishes numbered batches, one replays them."""

import asyncio
import time
import uuid
from collections import deque

import msgpack
import zmq
import zmq.asyncio

from kvconductor.demo.cache import Event

_KEPT_BATCHES = 10_000
_END_OF_REPLAY = b"\xff" * 8


class Publisher:
    """Needs a running event loop."""

    def __init__(self, context: zmq.asyncio.Context, host: str, rank: int) -> None:
        self.batches = 0
        self.topic = f"kv-{uuid.uuid4().hex}"
        self._rank = rank
        self._kept: deque[tuple[bytes, bytes]] = deque(maxlen=_KEPT_BATCHES)
        self._events, self._replay = context.socket(zmq.PUB), context.socket(zmq.ROUTER)
        for socket in (self._events, self._replay):
            socket.sndhwm, socket.linger = 2 * _KEPT_BATCHES, 0
            socket.bind(f"tcp://{host}:*")
        self.endpoint, self.replay_endpoint = (
            each.getsockopt_string(zmq.LAST_ENDPOINT) for each in (self._events, self._replay)
        )
        self._replaying = asyncio.create_task(self._answer_replays())

    def publish(self, events: list[Event]) -> None:
        batch = self.batches.to_bytes(8, "big"), msgpack.packb([time.time(), events, self._rank])
        self.batches += 1
        self._kept.append(batch)
        self._events.send_multipart([self.topic.encode(), *batch])

    def close(self) -> None:
        self._replaying.cancel()
        self._events.close()
        self._replay.close()

    async def _answer_replays(self) -> None:
        while True:
            client, *_, first = await self._replay.recv_multipart()
            wanted = [batch for batch in self._kept if batch[0] >= first]
            for batch in wanted:
                await self._replay.send_multipart([client, b"", self.topic.encode(), *batch])
            await self._replay.send_multipart([client, b"", b"", _END_OF_REPLAY, b""])
