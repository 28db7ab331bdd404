"""A TCP relay that can go silent without closing anything."""

import contextlib
import socket
import threading

from tests.support.server import free_port


class Relay:
    def __init__(self, target_url):
        self._target = ("127.0.0.1", int(target_url.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", free_port()))
        self._sockets = [self._listener]
        self._flowing = threading.Event()
        self._flowing.set()
        self._frozen = None  # the sockets, or None for all
        self.url = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.thaw()
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def freeze(self, *, only_those_connected=False):
        self._frozen = self._sockets.copy() if only_those_connected else None
        self._flowing.clear()

    def thaw(self):
        self._flowing.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = [self._listener.accept()[0], socket.create_connection(self._target)]
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _wait(self, source):
        if self._frozen is None or source in self._frozen:
            self._flowing.wait()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self._wait(source)
                sink.sendall(data)
            self._wait(source)
            sink.shutdown(socket.SHUT_WR)
