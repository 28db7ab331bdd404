"""An engine without a model: a device cache that spills to CPU memory, and vLLM's events about both."""

import itertools
import time
from collections import OrderedDict
from typing import Any

import msgpack
import zmq

from kvconductor.errors import UnavailableError

BLOCK_SIZE = 16
_SUBSCRIBER_WAIT_MS = 10_000


class Engine:
    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], device_blocks: int, cpu_blocks: int) -> None:
        self._socket = context.socket(zmq.XPUB)
        self.url = f"tcp://127.0.0.1:{self._socket.bind_to_random_port('tcp://127.0.0.1')}"
        self.batches = 0
        self._device_blocks, self._cpu_blocks = device_blocks, cpu_blocks
        # Block hashes, least recently used first.
        self._device: OrderedDict[int, None] = OrderedDict()
        self._cpu: OrderedDict[int, None] = OrderedDict()

    def wait_for_subscriber(self) -> None:
        """ZMQ drops whatever is published before that."""
        if not self._socket.poll(_SUBSCRIBER_WAIT_MS):
            raise UnavailableError(f"the conductor did not subscribe to {self.url}")

    def prefill(self, tokens: list[int]) -> None:
        blocks = [tokens[end - BLOCK_SIZE : end] for end in range(BLOCK_SIZE, len(tokens) + 1, BLOCK_SIZE)]
        _, *chain = itertools.accumulate(blocks, lambda parent, block: hash((parent, *block)), initial=0)
        cached = sum(1 for _ in itertools.takewhile(self._device.__contains__, chain))
        events = []
        if cached < len(chain):
            new_tokens = tokens[cached * BLOCK_SIZE : len(chain) * BLOCK_SIZE]
            events.append(_stored("GPU", chain[cached:], chain[cached - 1] if cached else None, new_tokens))
        for block in reversed(chain):  # a prefix outlives what follows it
            self._device[block] = None
            self._device.move_to_end(block)
        if evicted := _evict(self._device, self._device_blocks):
            events += [_stored("CPU", evicted, None, []), _removed("GPU", evicted)]
            self._cpu.update(dict.fromkeys(evicted))
        if dropped := _evict(self._cpu, self._cpu_blocks):
            events.append(_removed("CPU", dropped))
        if events:
            payload = msgpack.packb([time.time(), events, 0])
            self._socket.send_multipart([b"", self.batches.to_bytes(8, "big"), payload])
            self.batches += 1


def _evict(cache: OrderedDict[int, None], capacity: int) -> list[int]:
    return [cache.popitem(last=False)[0] for _ in range(len(cache) - capacity)]


def _stored(medium: str, hashes: list[int], parent: int | None, tokens: list[int]) -> dict[str, Any]:
    return {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": parent,
        "token_ids": tokens,
        "block_size": BLOCK_SIZE if tokens else 0,
        "medium": medium,
    }


def _removed(medium: str, hashes: list[int]) -> dict[str, Any]:
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium}
