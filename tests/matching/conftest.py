import pytest

from tests.matching.fleet import Fleet


@pytest.fixture
def fleet():
    return Fleet()


@pytest.fixture
def worker(fleet):
    return fleet.worker()


@pytest.fixture
def pool(fleet):
    return fleet.central_pool()
