"""What all connections of one conductor share."""

from collections.abc import Callable

import zmq

from kvconductor.settings import Settings
from kvconductor.streams.transport import descriptors
from kvconductor.streams.transport.heartbeats import Heartbeats
from kvconductor.streams.transport.loop import Loop
from kvconductor.streams.transport.monitor import Monitor
from kvconductor.streams.transport.receive import Receiver
from kvconductor.streams.transport.resolver import Resolver

# libzmq's own messages, of the handshake and the monitor, must fit whatever the setting says.
_SMALLEST_MESSAGE_LIMIT = 256


class Sockets:
    def __init__(self, settings: Settings, end_round: Callable[[], None]) -> None:
        """The caller starts `loop`."""
        self._max_message_bytes = max(settings.max_message_bytes, _SMALLEST_MESSAGE_LIMIT)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._context.setsockopt(zmq.LINGER, 0)
        self.receiver = Receiver(self._max_message_bytes)
        self.loop = loop = Loop(self.receiver, end_round)
        self.resolver = Resolver(loop)
        self.monitor = Monitor(self._context, loop, self.receiver)
        self.heartbeats = Heartbeats(self._context, loop, self.monitor)
        self.links = 0
        self.connected_links = 0

    def open(self, kind: int, url: str, queue_length: int) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.set(zmq.IPV6, "[" in url)
        socket.set(zmq.RCVHWM, queue_length)
        socket.set(zmq.MAXMSGSIZE, self._max_message_bytes)
        return socket

    def make_room(self, new_links: int) -> None:
        if new_links > 0:
            descriptors.make_room(
                streams=self.links, new_streams=new_links, open_descriptor=self.loop.doorbell
            )

    def longest_pause_ms(self) -> int:
        """Between two attempts to connect. It is longer when many publishers are away, to save CPU."""
        return min(500 + 25 * (self.links - self.connected_links), 15_000)

    def close(self) -> None:
        self.loop.stop()
        self.monitor.close()
        self._context.destroy()
