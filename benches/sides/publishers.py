"""The ZMQ sockets through which one side gets its events."""

import time
from collections import Counter
from collections.abc import Sequence

import zmq

from ..workload.wire import POOL, Message, host_of

_MORE = int(zmq.SNDMORE)
_SUBSCRIBE = b"\x01"


class Publishers:
    def __init__(self) -> None:
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 16_384)
        self._sockets: dict[int, zmq.Socket[bytes]] = {}
        self._numbers = Counter({POOL: 1})

    def open(self, stream: int) -> str:
        socket = self._sockets[stream] = self._context.socket(zmq.XPUB)
        socket.setsockopt(zmq.SNDHWM, 0)
        socket.setsockopt(zmq.XPUB_VERBOSE, 1)
        socket.setsockopt(zmq.RCVTIMEO, 60_000)
        url = f"tcp://{host_of(stream)}"
        return f"{url}:{socket.bind_to_random_port(url)}"

    def wait_for_subscribers(self) -> None:
        for socket in self._sockets.values():
            while socket.recv() != _SUBSCRIBE:
                pass

    def send(self, messages: Sequence[Message], seconds: float = 0) -> None:
        """Spreads the messages evenly over that long, or sends them as fast as it can."""
        start = time.perf_counter()
        for done, (stream, payload) in enumerate(messages):
            if seconds and (early := start + seconds * done / len(messages) - time.perf_counter()) > 0:
                time.sleep(early)
            send = self._sockets[stream].send
            send(b"", _MORE)
            send(self._numbers[stream].to_bytes(8), _MORE)
            send(payload)
            self._numbers[stream] += 1

    def close(self) -> None:
        self._context.destroy(linger=0)
