"""Requests to an engine's replay socket. Each has a socket of its own, so no late reply is misread."""

import time
from collections import deque
from typing import Protocol

import zmq

from kvconductor.streams.transport import descriptors
from kvconductor.streams.transport.receive import handle_of
from kvconductor.streams.transport.sockets import Sockets

STALL_SECS = 2.0
# An idle vLLM looks for requests ten times a second, so a healthy one has begun to answer by then.
_FIRST_REPLY_SECS = 0.15
_END = b"\xff" * 8
# Older engines drop replies for a reader that falls behind, so this is longer than a live queue.
_QUEUE_LENGTH = 1000


class Listener(Protocol):
    def on_replayed(self, number: int, payload: bytes) -> None: ...

    def on_replay_ended(self) -> None: ...

    def on_replay_stalled(self, *, answered: bool) -> None: ...


class Replays:
    """Runs as many at once as there are descriptors for, since a whole fleet asks at start.

    Dead replay sockets must not keep a live one waiting. So the newest request goes first, and takes the
    place of one that has had no reply at all. That one starts again later, among those that are asked again.
    """

    def __init__(self, sockets: Sockets) -> None:
        self.sockets = sockets
        self._new: list[Replay] = []
        self._repeated: deque[Replay] = deque()
        self._running: set[Replay] = set()
        self._unanswered: dict[Replay, float] = {}  # of those that run, with when each began; oldest first
        self._will_look_again = False

    def ask(self, replay: Replay, *, after_silence: bool) -> None:
        (self._repeated if after_silence else self._new).append(replay)
        self._admit()

    def on_answered(self, replay: Replay) -> None:
        self._unanswered.pop(replay, None)

    def on_closed(self, replay: Replay) -> None:
        if replay in self._running:
            self._vacate(replay)
            self.sockets.loop.later(0, self._admit)

    def _admit(self) -> None:
        most = descriptors.most_replays()
        while self._new and (self._new[-1].closed or len(self._running) < most or self._put_one_off()):
            self._start(self._new.pop())
        while self._repeated and len(self._running) < most:
            self._start(self._repeated.popleft())
        if self._new and self._unanswered and not self._will_look_again:
            self._will_look_again = True
            self.sockets.loop.later(_FIRST_REPLY_SECS / 10, self._look_again)

    def _look_again(self) -> None:
        self._will_look_again = False
        self._admit()

    def _start(self, replay: Replay) -> None:
        if not replay.closed:
            self._running.add(replay)
            self._unanswered[replay] = time.monotonic()
            replay.start()

    def _put_one_off(self) -> bool:
        oldest = next(iter(self._unanswered), None)
        if oldest is None or time.monotonic() < self._unanswered[oldest] + _FIRST_REPLY_SECS:
            return False
        oldest.stop()
        self._vacate(oldest)
        self._repeated.append(oldest)
        return True

    def _vacate(self, replay: Replay) -> None:
        self._running.remove(replay)
        self._unanswered.pop(replay, None)


class Replay:
    """A request for the batches from `first` on. `attempt` says which of a host name's addresses to use."""

    def __init__(self, replays: Replays, url: str, attempt: int, first: int, listener: Listener) -> None:
        self.closed = False
        self._replays = replays
        self._sockets = replays.sockets
        self._url = url
        self._attempt = attempt
        self._first = first
        self._listener = listener
        self._socket: zmq.Socket[bytes] | None = None
        self._epoch = 0  # rises at each stop, which voids the pending look-up and timer
        self._highest = -1
        self._advanced_at = 0.0

    def start(self) -> None:
        epoch = self._epoch
        self._sockets.resolver.resolve(self._url, self._attempt, lambda address: self._send(epoch, address))

    def stop(self) -> None:
        self._epoch += 1
        if self._socket is not None:
            self._sockets.loop.remove_reader(self._socket.fileno())
            self._socket.close()
            self._socket = None

    def close(self) -> None:
        self.closed = True
        self.stop()
        self._replays.on_closed(self)

    def _send(self, epoch: int, address: str | None) -> None:
        """A request that cannot be sent ends as a stall."""
        if epoch != self._epoch:
            return
        self._advanced_at = time.monotonic()
        self._sockets.loop.later(STALL_SECS, lambda: self._check_for_a_stall(epoch))
        if address is None:
            return
        try:
            self._socket = self._sockets.open(zmq.DEALER, address, _QUEUE_LENGTH)
            self._handle = handle_of(self._socket)
            self._sockets.loop.add_reader(self._socket.fileno(), self._read)
            self._socket.connect(address)
            self._socket.send_multipart([b"", self._first.to_bytes(8)], zmq.DONTWAIT)
        except zmq.ZMQError:
            return

    def _read(self) -> bool:
        messages, has_more = self._sockets.receiver.receive(self._handle)
        for frames in messages:
            if self.closed:
                break
            # Newer engines put a topic in front; in both layouts the number and the payload come last.
            if len(frames) < 2 or len(frames[-2]) != 8:
                continue
            if frames[-2] == _END:
                self._listener.on_replay_ended()
                continue
            # Only a higher number is progress, or a peer that repeats itself could go on for ever.
            if (number := int.from_bytes(frames[-2])) > self._highest:
                self._highest, self._advanced_at = number, time.monotonic()
                self._replays.on_answered(self)
            self._listener.on_replayed(number, frames[-1])
        return has_more and not self.closed

    def _check_for_a_stall(self, epoch: int) -> None:
        if epoch != self._epoch:
            return
        remaining = self._advanced_at + STALL_SECS - time.monotonic()
        self._sockets.loop.later(max(remaining, _FIRST_REPLY_SECS), lambda: self._check_for_a_stall(epoch))
        if remaining <= 0 and self._socket is not None:  # it may be this thread that stalled
            self._sockets.loop.wake(self._socket.fileno())
            self._read()
        if not self.closed and time.monotonic() >= self._advanced_at + STALL_SECS:
            self._listener.on_replay_stalled(answered=self._highest >= 0)
