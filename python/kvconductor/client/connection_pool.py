"""Connections that are open and unused."""

import contextlib
from collections import defaultdict

from kvconductor.client.address import Replica
from kvconductor.client.connections import AsyncConnection, Connection


class Pool[C: (Connection, AsyncConnection)]:
    """Needs no lock: `list.pop` and `list.append` are atomic."""

    def __init__(self) -> None:
        self._owner: object = None
        self._idle: defaultdict[Replica, list[C]] = defaultdict(list)
        self.closed = False

    def take(self, replica: Replica, owner: object) -> C | None:
        """`owner` is the process or event loop; the connections of an earlier one are of no use."""
        if owner != self._owner:
            self._idle, self._owner = defaultdict(list), owner
        try:
            return self._idle[replica].pop()
        except IndexError:
            return None

    def give_back(self, replica: Replica, connection: C) -> None:
        """Keeps it only if its last exchange ended cleanly."""
        if connection.reader.reusable and not self.closed:
            self._idle[replica].append(connection)
        else:
            connection.close()

    def close(self) -> None:
        self.closed = True
        for connections in list(self._idle.values()):
            with contextlib.suppress(IndexError):
                while True:
                    connections.pop().close()
