import types

import pytest

from kvconductor import Client
from tests.server.wire import store
from tests.support import A, B, serve


@pytest.fixture
def fleet():
    """A server with a token, where one worker with an awkward name holds two blocks."""
    name, token = "<img src=x onerror=alert(1)>[bold]\x1b[2J", "sesame"
    with serve(env={"KVCONDUCTOR_TOKEN": token}) as server, Client(server.url, token=token) as client:
        client.register(name, model="m", block_size=4)
        client.apply_events(name, store(name, A + B)["events"])
        yield types.SimpleNamespace(server=server, client=client, name=name, token=token)
