"""libzmq's news of connections, for any number of sockets, through one descriptor."""

import itertools
import struct
import sys
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import zmq

from kvconductor.streams.transport.loop import Loop
from kvconductor.streams.transport.receive import Message, Receiver, handle_of

_EVENT = struct.Struct("=HI")


class News(NamedTuple):
    event: int
    descriptor: int
    url: str


class Monitor:
    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], loop: Loop, receiver: Receiver) -> None:
        # Each monitored socket expects a PAIR of its own, which would cost a descriptor. inproc does not
        # check socket types, so one ROUTER serves them all.
        self._router = context.socket(zmq.ROUTER)
        self._router.rcvhwm = 0  # libzmq's only I/O thread would block on a full queue
        self._handle = handle_of(self._router)
        self._descriptor = self._router.fileno()
        self._loop = loop
        self._receiver = receiver
        self._names = (b"%d" % number for number in itertools.count())
        self._listeners: dict[bytes, tuple[zmq.Socket[bytes], Callable[[News], None]]] = {}
        self._unread: deque[Message] = deque()
        # Urgent, so that the end of a connection is known before what the next one brings is read.
        loop.add_reader(self._descriptor, self._read, urgent=True)

    def start(self, socket: zmq.Socket[bytes], events: int, listener: Callable[[News], None]) -> bytes:
        """Returns the name for `stop`."""
        name = next(self._names)
        address = f"inproc://monitor-{name.decode()}"
        socket.monitor(address, events)
        self._router.connect_routing_id = name
        self._router.connect(address)
        self._listeners[name] = socket, listener
        self._loop.wake(self._descriptor)
        return name

    def stop(self, name: bytes) -> None:
        socket, _ = self._listeners.pop(name)
        socket.monitor(None, 0)

    def close(self) -> None:
        """Comes before the router is closed: news that has no reader blocks libzmq's I/O thread."""
        for name in list(self._listeners):
            self.stop(name)

    def has_more_for(self, name: bytes) -> bool:
        self._fetch()
        return any(sender == name for sender, *_ in self._unread)

    def _fetch(self) -> None:
        messages, _ = self._receiver.receive(self._handle, sys.maxsize, sys.maxsize)
        self._unread.extend(messages)

    def _read(self) -> bool:
        self._fetch()
        while self._unread:
            name, event, url = self._unread.popleft()
            if name in self._listeners:
                _, listener = self._listeners[name]
                kind, descriptor = _EVENT.unpack(event)
                listener(News(kind, descriptor, url.decode()))
        return False
