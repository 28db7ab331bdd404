"""What all connections of one conductor share."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import zmq

from kvconductor.errors import UnavailableError
from kvconductor.settings import Settings
from kvconductor.streams.transport import addresses, descriptors
from kvconductor.streams.transport.heartbeats import Heartbeats
from kvconductor.streams.transport.loop import Loop
from kvconductor.streams.transport.monitor import Monitor
from kvconductor.streams.transport.receive import Receiver

# Messages that one socket may deliver before the next has its turn.
TURN = 32
# libzmq's own messages, of the handshake and the monitor, must fit whatever the setting says.
_SMALLEST_MESSAGE_LIMIT = 256


class Sockets:
    def __init__(self, loop: Loop, settings: Settings) -> None:
        self.loop = loop
        self._max_message_bytes = max(settings.max_message_bytes, _SMALLEST_MESSAGE_LIMIT)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._context.setsockopt(zmq.LINGER, 0)
        self.receiver = Receiver(self._max_message_bytes)
        self.monitor = Monitor(self._context, loop, self.receiver)
        self.heartbeats = Heartbeats(self._context, loop, self.monitor)
        self.links = 0
        self.connected_links = 0
        self._resolvers = ThreadPoolExecutor(8, "kvconductor-resolver")

    def open(self, kind: int, url: str, queue_length: int) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.set(zmq.IPV6, "[" in url)
        socket.set(zmq.RCVHWM, queue_length)
        socket.set(zmq.MAXMSGSIZE, self._max_message_bytes)
        return socket

    def make_room(self, new_links: int) -> None:
        if new_links <= 0:
            return
        descriptors.make_room(
            new_streams=new_links,
            streams=self.links,
            unconnected=self.links - self.connected_links,
            open_descriptor=self.loop.doorbell,
        )

    def longest_pause_ms(self) -> int:
        """Between two attempts to connect. It grows with the absent, so that dialling them costs little."""
        return min(500 + 25 * (self.links - self.connected_links), 15_000)

    def resolve(self, url: str, attempt: int, then: Callable[[str | None], None]) -> None:
        """Calls `then` on the loop with a numeric URL, or None."""

        def look_up() -> None:
            resolved = addresses.resolve(url, attempt)
            with contextlib.suppress(UnavailableError):
                self.loop.post(lambda: then(resolved))

        if known := addresses.numeric(url):
            then(known)
        else:
            self._resolvers.submit(look_up)

    def close(self) -> None:
        """After the loop has stopped."""
        self._resolvers.shutdown(wait=False, cancel_futures=True)
        self.monitor.close()
        self._context.destroy()
