import contextlib

import pytest

from kvconductor import Client, Conductor
from tests.support import free_port, serve


@pytest.fixture
def replica(etcd):
    """Makes embedded replicas. They serve no snapshots, so each has a port of its own that is closed."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            Conductor(**{"etcd": etcd.url, "port": free_port()} | settings)
        )


@pytest.fixture
def served_replica(etcd):
    """Makes replicas that are processes, and returns each with a client."""
    with contextlib.ExitStack() as stack:

        def start(*flags, **options):
            server = stack.enter_context(serve("--etcd", etcd.url, *flags, **options))
            return server, stack.enter_context(Client(server.url, query_timeout=20))

        yield start
