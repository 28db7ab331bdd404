import contextlib

import pytest

import kvconductor
from tests.support import Publisher


@pytest.fixture
def conductor():
    with kvconductor.Conductor() as conductor:
        yield conductor


@pytest.fixture
def publishers():
    """Makes publishers, with the arguments of Publisher, that are closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Publisher(*args, **options))
