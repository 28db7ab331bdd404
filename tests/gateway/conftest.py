import types

import pytest

from kvconductor.demo.model import write_model
from tests.gateway.harness import Lab


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder)
    return folder


@pytest.fixture
def lab(model_folder):
    with Lab(model_folder) as lab:
        yield lab


@pytest.fixture(scope="module")
def _shared_fleet(model_folder):
    with Lab(model_folder) as lab:
        engines = [lab.engine(), lab.engine(ranks=2, adapters=("sql",))]
        yield types.SimpleNamespace(lab=lab, engines=engines, gateway=lab.gateway(*engines))


@pytest.fixture
def fleet(_shared_fleet):
    """Shared by the tests of a module, so they must kill no engine."""
    yield _shared_fleet
    for engine in _shared_fleet.engines:
        engine.routes.clear()
