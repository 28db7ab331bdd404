"""Requests generated from the OpenAPI description get no 500, and the replies that it promises."""

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.server.wire import query, registration, store
from tests.support import A, B, X, stored, wait_until

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture(scope="module")
def api(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


@pytest.mark.parametrize("mode", schemathesis.GenerationMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("path", ["/register", "/unregister", "/events", "/query", "/query_by_hash"])
def test_generated_requests(api, http, path, mode):
    @hypothesis.settings(
        max_examples=40,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(api[path]["POST"].as_strategy(generation_mode=mode))
    def check(case):
        # The server would connect to a generated address.
        hypothesis.assume(path != "/register" or "://" not in str(case.body))
        case.call_and_validate(checks=CHECKS)

    check()


def test_real_replies_are_as_described(api, http, publishers):
    engine = publishers()
    http.post("/register", json=registration("w2", block_size=8, medium_endpoints={"npu": engine.url}))
    engine.wait_for_subscriber()
    engine.send(stored([1], A))
    wait_until(lambda: http.get("/status").json()["history"])
    for path in ("/health", "/ready", "/workers", "/streams", "/status", "/metrics", "/snapshot"):
        assert api[path]["GET"].Case().call_and_validate(checks=CHECKS).status_code == 200
    states = api["/worker_states"]["GET"].Case(query={"model": "m"}).call_and_validate(checks=CHECKS)
    assert len(states.json()["workers"]) == 2
    for path, body in [("/query", query(A + B)), ("/events", store("w1", X, block_hashes=[9]))]:
        case = api[path]["POST"].Case(body=body, media_type="application/json")
        assert case.call_and_validate(checks=CHECKS).status_code == 200
