import contextlib
import shutil

import pytest

import kvconductor
from tests.support import Publisher
from tests.support.etcd import EtcdServer


@pytest.fixture
def conductor():
    with kvconductor.Conductor() as conductor:
        yield conductor


@pytest.fixture
def publishers():
    """Makes publishers, with the arguments of Publisher, that are closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Publisher(*args, **options))


@pytest.fixture
def start_etcd(tmp_path):
    if not shutil.which("etcd"):
        pytest.skip("needs etcd: apt-get install etcd-server")
    with contextlib.ExitStack() as stack:

        def start(*flags, **options):
            server = EtcdServer(tmp_path / "etcd", *flags, **options)
            stack.callback(server.http.close)
            stack.callback(server.kill)
            return server

        yield start


@pytest.fixture
def etcd(start_etcd):
    return start_etcd()
