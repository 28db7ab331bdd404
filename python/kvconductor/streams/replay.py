"""Requests to an engine's replay socket. Each has a socket of its own, so no late reply is misread."""

import time
from collections import deque
from typing import Protocol

import zmq

from kvconductor.streams.transport import descriptors
from kvconductor.streams.transport.receive import handle_of
from kvconductor.streams.transport.sockets import TURN, Sockets

STALL_SECS = 2.0
_END = b"\xff" * 8
# Older engines drop replies for a reader that falls behind, so this is longer than a live queue.
_QUEUE_LENGTH = 1000


class Listener(Protocol):
    def on_replayed(self, number: int, payload: bytes) -> None: ...

    def on_replay_over(self, *, stalled: bool) -> None: ...


class Replays:
    """Lets as many run at once as there are descriptors to spare: a whole fleet asks at start."""

    def __init__(self, sockets: Sockets) -> None:
        self.sockets = sockets
        self.running: set[Replay] = set()
        self._waiting: deque[Replay] = deque()

    def ask(self, url: str, attempt: int, first: int, listener: Listener) -> Replay:
        replay = Replay(self, url, attempt, first, listener)
        self._waiting.append(replay)
        self.admit()
        return replay

    def admit(self) -> None:
        most = max(descriptors.spare() // 8, 1)
        while self._waiting and len(self.running) < most:
            self._waiting.popleft().start()


class Replay:
    def __init__(self, replays: Replays, url: str, attempt: int, first: int, listener: Listener) -> None:
        self._replays = replays
        self._sockets = replays.sockets
        self._url = url
        self._attempt = attempt
        self._first = first
        self._listener = listener
        self._socket: zmq.Socket[bytes] | None = None
        self._closed = False
        self._heard_at = 0.0

    def start(self) -> None:
        if not self._closed:
            self._replays.running.add(self)
            self._heard_at = time.monotonic()
            self._sockets.loop.later(STALL_SECS, self._check_for_a_stall)
            self._sockets.resolve(self._url, self._attempt, self._send)

    def close(self) -> None:
        self._closed = True
        if self._socket is not None:
            self._sockets.loop.remove_reader(self._socket.fileno())
            self._socket.close()
            self._socket = None
        self._replays.running.discard(self)
        self._replays.admit()

    def _send(self, address: str | None) -> None:
        """A request that cannot be sent ends as a stall."""
        if address is None or self._closed:
            return
        try:
            self._socket = self._sockets.open(zmq.DEALER, address, _QUEUE_LENGTH)
            self._handle = handle_of(self._socket)
            self._sockets.loop.add_reader(self._socket.fileno(), self._read)
            self._socket.connect(address)
            self._socket.send_multipart([b"", self._first.to_bytes(8, "big")], zmq.DONTWAIT)
        except zmq.ZMQError:
            return

    def _read(self) -> bool:
        messages = self._sockets.receiver.receive(self._handle, TURN)
        if messages:
            self._heard_at = time.monotonic()
        for frames in messages:
            if self._closed:
                break
            # Newer engines put a topic in front; in both layouts the number and the payload come last.
            if len(frames) < 2 or len(frames[-2]) != 8:
                continue
            if frames[-2] == _END:
                self._listener.on_replay_over(stalled=False)
            else:
                self._listener.on_replayed(int.from_bytes(frames[-2], "big"), frames[-1])
        return len(messages) == TURN and not self._closed

    def _check_for_a_stall(self) -> None:
        # It may be this thread that stalled.
        if self._socket is not None and self._read():
            self._sockets.loop.wake(self._socket.fileno())
        if self._closed:
            return
        remaining = self._heard_at + STALL_SECS - time.monotonic()
        if remaining > 0:
            self._sockets.loop.later(remaining, self._check_for_a_stall)
        else:
            self._listener.on_replay_over(stalled=True)
