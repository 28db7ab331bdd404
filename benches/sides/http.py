"""The load generator: requests that are built beforehand, over a bare socket."""

import re
import socket
import threading
import time
from collections.abc import Sequence
from itertools import count

_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")


def build_request(path: str, body: bytes = b"", content_type: str = "application/json") -> bytes:
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nhost: 127.0.0.1\r\n"
    return f"{head}content-type: {content_type}\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body


class Connection(socket.socket):
    def __init__(self, port: int) -> None:
        super().__init__()
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            self.connect(("127.0.0.1", port))
        except OSError:
            self.close()
            raise

    def exchange(self, request: bytes) -> bytes:
        """The reply's body."""
        self.sendall(request)
        reply = b""
        while (end_of_head := reply.find(b"\r\n\r\n")) < 0:
            reply += self._receive()
        length = _LENGTH.search(reply, 0, end_of_head)
        if not (length and reply.startswith(b"HTTP/1.1 2")):
            raise ConnectionError(f"unexpected reply: {reply[:400]!r}")
        pieces = [reply[end_of_head + 4 :]]
        missing = int(length[1]) - len(pieces[0])
        while missing:
            pieces.append(self._receive())
            missing -= len(pieces[-1])
        return b"".join(pieces)

    def _receive(self) -> bytes:
        if piece := self.recv(65_536):
            return piece
        raise ConnectionError("the server closed the connection")


def exchange_once(port: int, request: bytes) -> bytes:
    with Connection(port) as connection:
        return connection.exchange(request)


class Prober:
    """Asks at a fixed rate in the background. A request that an earlier one delays counts the delay too."""

    _INTERVAL_NS = 2_000_000

    def start(self, port: int, requests: Sequence[bytes]) -> None:
        self._samples: list[tuple[int, bytes]] = []
        self._stopped_at = float("inf")
        self._failure: OSError | None = None
        self._thread = threading.Thread(target=self._probe, args=(Connection(port), requests))
        self._thread.start()

    def stop(self) -> list[tuple[int, bytes]]:
        """The latency in nanoseconds and the reply of each request that was due by now."""
        self._stopped_at = time.perf_counter_ns()
        self._thread.join()
        if self._failure:
            raise self._failure
        return self._samples

    def _probe(self, connection: Connection, requests: Sequence[bytes]) -> None:
        with connection:
            for number, due in enumerate(count(time.perf_counter_ns(), self._INTERVAL_NS)):
                if due > self._stopped_at:
                    return
                if (early := due - time.perf_counter_ns()) > 0:
                    time.sleep(early / 1e9)
                    start = time.perf_counter_ns()
                else:
                    start = due
                try:
                    reply = connection.exchange(requests[number % len(requests)])
                except OSError as error:
                    self._failure = error
                    return
                self._samples.append((time.perf_counter_ns() - start, reply))
