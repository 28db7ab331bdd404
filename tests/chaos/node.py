"""One of the servers under test."""

import contextlib
import shutil
import time

from kvconductor import Client
from tests.support import free_port, serve, wait_until


class Node:
    """A server that keeps its port and its state directory through restarts."""

    def __init__(self, directory, flags, random):
        self.directory = directory
        self.url = f"http://127.0.0.1:{free_port()}"
        self.client = Client(self.url, query_timeout=20)
        self._flags = flags
        self._random = random
        self._running = contextlib.ExitStack()

    def close(self):
        self.client.close()
        self.kill()

    def start(self, *, saves_often=None):
        """Rare snapshots test the journal, and frequent ones the cut between the two."""
        self.saves_often = saves_often or self._random.random() < 0.5
        flags = ("--state-dir", self.directory, "--snapshot-interval-secs", 0.1 if self.saves_often else 60)
        port = int(self.url.rpartition(":")[2])
        self.server = self._running.enter_context(serve(*flags, *self._flags, port=port, wait_for=None))
        self._running.callback(self.server.kill)

    def wait(self):
        self.server.wait_for("/streams")

    def kill(self):
        self._running.close()

    def lose_the_directory(self):
        shutil.rmtree(self.directory)

    def kill_while_saving(self):
        """Says whether that left a snapshot unfinished."""
        if not self.saves_often:
            self.kill()
            self.start(saves_often=True)
            self.wait()
        self.server.fill_the_disk(full=False)
        snapshot, unfinished = self.directory / "snapshot.kvc", self.directory / "snapshot.unfinished"
        wait_until(lambda: snapshot.exists() and not unfinished.exists())
        deadline = time.monotonic() + 20
        while not unfinished.exists():
            assert time.monotonic() < deadline
        self.kill()
        return unfinished.exists()
