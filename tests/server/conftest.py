import httpx
import pytest

from tests.server.wire import MAX_BODY_BYTES, registration, store
from tests.support import A, B, serve


@pytest.fixture(scope="package")
def server():
    with serve("--max-body-bytes", MAX_BODY_BYTES) as server:
        yield server


@pytest.fixture
def http(server):
    """A client of the shared server, where w1 holds A B and nothing else is registered."""
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        http.post("/register", json=registration()).raise_for_status()
        http.post("/events", json=store("w1", A + B)).raise_for_status()
        yield http
        for worker in http.get("/workers").json()["workers"]:
            for rank in worker["endpoints"]:
                http.post("/unregister", json={"instance_id": worker["instance_id"], "dp_rank": int(rank)})
