"""Notices a publisher that is frozen, or dead behind a proxy, where TCP keepalive sees nothing wrong.

Pings go over a second connection that subscribes to nothing. On the stream's own, a full receive queue would
hide the answers, and libzmq 4.3 aborts the process if that connection is reset meanwhile.
"""

from collections.abc import Callable

import zmq

from kvconductor.streams.transport.loop import Loop
from kvconductor.streams.transport.monitor import Monitor, News

_TIMEOUT_MS = 3000


class Heartbeats:
    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], loop: Loop, monitor: Monitor) -> None:
        self._socket = context.socket(zmq.SUB)
        self._socket.heartbeat_timeout = self._socket.handshake_ivl = _TIMEOUT_MS
        self._socket.maxmsgsize = 1024
        self._listeners: dict[str, list[Callable[[], None]]] = {}
        monitor.start(self._socket, zmq.EVENT_DISCONNECTED, self._hear)
        loop.add_reader(self._socket.fileno(), self._let_libzmq_work)

    def watch(self, url: str, on_silence: Callable[[], None]) -> None:
        """`url` is spelt as libzmq spells it: with the address in its shortest form."""
        if url not in self._listeners:
            self._socket.ipv6 = "[" in url
            self._socket.heartbeat_ivl = self._socket.reconnect_ivl = self._interval_ms()
            self._socket.connect(url)
            self._let_libzmq_work()
        self._listeners.setdefault(url, []).append(on_silence)

    def unwatch(self, url: str, on_silence: Callable[[], None]) -> None:
        self._listeners[url].remove(on_silence)
        if not self._listeners[url]:
            del self._listeners[url]
            self._socket.disconnect(url)
            self._let_libzmq_work()

    def _interval_ms(self) -> int:
        """It grows with the fleet, to stay under a hundred pings a second: libzmq's timers are costly."""
        return min(1000 + 100 * len(self._listeners), 60_000)

    def _let_libzmq_work(self) -> bool:
        """A socket frees its closed connections only during a call."""
        self._socket.get(zmq.EVENTS)
        return False

    def _hear(self, news: News) -> None:
        for on_silence in self._listeners.get(news.url, ()):
            on_silence()
