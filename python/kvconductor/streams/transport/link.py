"""One subscription's socket: dialling, noticing that the publisher has gone, and dialling again."""

import functools
import time
from collections.abc import Callable
from typing import Protocol

import zmq

from kvconductor.errors import LimitExceededError
from kvconductor.streams.transport import addresses
from kvconductor.streams.transport.monitor import News
from kvconductor.streams.transport.receive import Message, handle_of
from kvconductor.streams.transport.sockets import Sockets

# Beyond this many messages TCP holds the publisher back, which queues 100,000.
_QUEUE_LENGTH = 256
# What is left in the queue of a lost connection applies at once, and other streams wait for that.
_MOST_UNREAD_BYTES = 8 << 20
_OPENED = zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED
_EVENTS = _OPENED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
_FIRST_PAUSE_MS = 50
# A publisher that closes ends both of its connections, and this one may have batches left to deliver.
_SILENCE_GRACE_SECS = 0.5
_OPTIONS: dict[int, int | bytes] = {
    # The kernel finds a dead node in 3 + 3 x 1 seconds, at no cost to this process.
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 3,
    zmq.TCP_KEEPALIVE_CNT: 3,
    zmq.TCP_KEEPALIVE_INTVL: 1,
    zmq.CONNECT_TIMEOUT: 3000,
    zmq.HANDSHAKE_IVL: 5000,
    zmq.RECONNECT_IVL: _FIRST_PAUSE_MS,
    zmq.SUBSCRIBE: b"",
}


class Listener(Protocol):
    def on_connected(self) -> None: ...

    def on_messages(self, messages: list[Message]) -> bool:
        """Returns whether it has room for more; if not, it calls `Link.resume` when it has."""

    def on_backlog(self, waiting: bool) -> None:
        """Says whether the last turn left messages in the socket."""

    def on_lost(self, unread: list[Message], *, mixed: bool) -> None:
        """`mixed`: the later ones of `unread` may be from the next connection."""


class Link:
    """Until it has a listener it connects, and leaves the messages in the socket."""

    def __init__(self, sockets: Sockets, url: str, *, bind: bool) -> None:
        self.url = url
        self.bind = bind
        self.connected_at: float | None = None
        self.attempt = 0  # says which of a name's addresses is in use
        self._sockets = sockets
        self._listener: Listener | None = None
        self.paused = True
        self._socket: zmq.Socket[bytes] | None = None
        self._address = url
        self._open_descriptors: set[int] = set()
        self._peer_descriptors: set[int] = set()
        self._epoch = 0  # rises with each lost connection or closed socket, which voids pending timers
        self._pause_ms = _FIRST_PAUSE_MS
        self._heard = False
        self._backlog = False
        if bind:
            self._bind()
        else:
            self._dial()
        sockets.links += 1

    def listen(self, listener: Listener) -> None:
        self._listener = listener
        if self.connected_at is not None:
            listener.on_connected()
        self.resume()

    def resume(self) -> None:
        self.paused = False
        if self._socket is not None:
            self._sockets.loop.wake(self._descriptor)

    def close(self) -> None:
        self._listener = None
        self._lose([])
        self._close_socket()
        self._sockets.links -= 1

    def _read(self) -> bool:
        if self.paused or self._listener is None:
            return False
        try:
            messages, has_more = self._sockets.receiver.receive(self._handle)
            if messages:
                self._heard = True
                self.paused = not self._listener.on_messages(messages)
        except BaseException:
            # Messages may be lost, as when a connection drops, so the stream recovers in the same way.
            self._listener.on_lost([], mixed=False)
            if self.connected_at is not None:
                self._listener.on_connected()
            raise
        if self._backlog != has_more:
            self._backlog = has_more
            self._listener.on_backlog(has_more)
        return has_more

    def _open_socket(self, address: str) -> zmq.Socket[bytes]:
        socket = self._sockets.open(zmq.SUB, address, _QUEUE_LENGTH)
        try:
            self._monitored_as = self._sockets.monitor.start(socket, _EVENTS, self._hear)
        except zmq.ZMQError:
            socket.close()
            raise
        for option, value in _OPTIONS.items():
            socket.set(option, value)
        socket.set(zmq.RECONNECT_IVL_MAX, self._sockets.longest_pause_ms())
        self._socket, self._address = socket, address
        self._handle, self._descriptor = handle_of(socket), socket.fileno()
        self._sockets.loop.add_reader(self._descriptor, self._read)
        return socket

    def _close_socket(self) -> None:
        self._epoch += 1
        if self._socket is not None:
            self._sockets.loop.remove_reader(self._descriptor)
            self._sockets.monitor.stop(self._monitored_as)
            self._socket.close()
            self._socket = None
            self._open_descriptors.clear()

    def _bind(self) -> None:
        try:
            socket = self._open_socket(self.url)
        except zmq.ZMQError as error:
            raise LimitExceededError(f"cannot open a socket for {self.url}: {error}") from None
        try:
            addresses.bind(socket, self.url)
        except BaseException:
            self._close_socket()
            raise

    def _dial(self) -> None:
        self._sockets.resolver.resolve(self.url, self.attempt, functools.partial(self._connect, self._epoch))

    def _connect(self, epoch: int, address: str | None) -> None:
        if epoch != self._epoch:
            return
        if address is None:
            self._redial()
            return
        try:
            self._open_socket(address).connect(address)
        except zmq.ZMQError:  # out of descriptors for now
            self._redial()
            return
        if addresses.numeric(self.url) is None:
            self._later(2 * self._sockets.longest_pause_ms() / 1000, self._try_next_address)

    def _try_next_address(self) -> None:
        if not self._open_descriptors:
            self.attempt += 1
            self._redial()

    def _redial(self) -> None:
        """A new socket, since libzmq does not reconnect after a protocol error or an oversized message."""
        self._close_socket()
        self._later(self._pause_ms / 1000, self._dial)
        self._pause_ms = min(2 * self._pause_ms, self._sockets.longest_pause_ms())

    def _later(self, seconds: float, action: Callable[[], None]) -> None:
        epoch = self._epoch
        self._sockets.loop.later(seconds, lambda: action() if epoch == self._epoch else None)

    def _hear(self, news: News) -> None:
        if news.event & _OPENED:
            self._open_descriptors.add(news.descriptor)
        elif news.event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._greet()
        else:
            # On a bound socket, a visitor that never shakes hands says nothing about the publisher.
            self._open_descriptors.discard(news.descriptor)
            self._peer_descriptors.discard(news.descriptor)
            if not self._peer_descriptors:
                self._hang_up()

    def _greet(self) -> None:
        self._lose([])  # a bound socket can meet a new publisher before the old one is known to be dead
        self._peer_descriptors = set(self._open_descriptors)
        self.connected_at = time.monotonic()
        self._sockets.connected_links += 1
        self._pause_ms = _FIRST_PAUSE_MS
        if not self.bind:
            self._sockets.heartbeats.watch(self._address, self._suspect)
        if self._listener is not None:
            self._listener.on_connected()

    def _suspect(self) -> None:
        """The heartbeats have stopped."""
        # News that comes this early is about the connection before.
        if self.connected_at is not None and time.monotonic() - self.connected_at > _SILENCE_GRACE_SECS:
            self._heard = False
            self._later(_SILENCE_GRACE_SECS, lambda: None if self._heard else self._hang_up())

    def _hang_up(self) -> None:
        unread: list[Message] = []
        if self.connected_at is not None:
            unread, _ = self._sockets.receiver.receive(self._handle, 2 * _QUEUE_LENGTH, _MOST_UNREAD_BYTES)
        reconnected = self._sockets.monitor.has_more_for(self._monitored_as)
        try:
            self._lose(unread, mixed=reconnected)
        finally:
            if self.bind or reconnected:
                self._sockets.loop.wake(self._descriptor)
            else:
                self._redial()

    def _lose(self, unread: list[Message], *, mixed: bool = False) -> None:
        if self.connected_at is None:
            return
        self.connected_at = None
        self._epoch += 1
        self._peer_descriptors.clear()
        self._sockets.connected_links -= 1
        if not self.bind:
            self._sockets.heartbeats.unwatch(self._address, self._suspect)
        if self._listener is not None:
            self._listener.on_lost(unread, mixed=mixed)
