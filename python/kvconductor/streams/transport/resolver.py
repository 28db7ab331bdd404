"""Looks host names up away from the loop.

libzmq would try only one of a name's addresses, and look it up on the thread that receives for every stream.
"""

import contextlib
import functools
import socket
import threading
from collections.abc import Callable

from kvconductor.errors import UnavailableError
from kvconductor.streams.transport import addresses
from kvconductor.streams.transport.loop import Loop


class Resolver:
    """Each name that is being looked up has one thread, so a slow name delays only its own streams."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._waiting: dict[str, list[Callable[[list[str]], None]]] = {}  # by name

    def resolve(self, url: str, attempt: int, then: Callable[[str | None], None]) -> None:
        """Calls `then` on the loop with a numeric URL, or None. Attempts take the addresses in turn."""
        if known := addresses.numeric(url):
            then(known)
            return
        name = addresses.host_of(url)
        waiting = self._waiting.setdefault(name, [])
        waiting.append(lambda found: then(addresses.at(found[attempt % len(found)], url) if found else None))
        if len(waiting) == 1:
            thread = threading.Thread(target=self._look_up, args=(name,), name="kvconductor-dns", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # no more threads for now
                self._answer(name, [])

    def _look_up(self, name: str) -> None:
        try:
            entries = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        except OSError, UnicodeError:
            entries = []
        ipv4_first = sorted({(family, str(address[0])) for family, *_, address in entries})
        with contextlib.suppress(UnavailableError):
            self._loop.post(lambda: self._answer(name, [address for _, address in ipv4_first]))

    def _answer(self, name: str, found: list[str]) -> None:
        for waiter in self._waiting.pop(name):
            self._loop.later(0, functools.partial(waiter, found))
