import asyncio
import contextlib

import pytest

from kvconductor import AsyncClient, Client
from tests.client.scripted import ScriptedServer


class Awaited:
    """An AsyncClient behind blocking methods, so that one test serves both clients."""

    def __init__(self, *args, **options):
        self._client = AsyncClient(*args, **options)
        self._runner = asyncio.Runner()

    def __getattr__(self, name):
        return lambda *args, **options: self._runner.run(getattr(self._client, name)(*args, **options))

    def shut(self):
        self.close()
        self._runner.close()


@pytest.fixture(params=["blocking", "async"])
def connect(request):
    """Makes clients, with the arguments of Client, that are closed after the test."""
    with contextlib.ExitStack() as stack:

        def connect(*args, **options):
            if request.param == "blocking":
                return stack.enter_context(Client(*args, **options))
            client = Awaited(*args, **options)
            stack.callback(client.shut)
            return client

        yield connect


@pytest.fixture
def scripted():
    with contextlib.ExitStack() as stack:
        yield lambda *script: stack.enter_context(ScriptedServer(script))
