"""Bad input gets a 4xx that names the cause, and changes nothing."""

import pytest

from tests.server.wire import MAX_BODY_BYTES, RawConnection, ask, head, query, registration, store
from tests.support import A, B, X

JSON = {"content-type": "application/json"}


def after_a_good_event(event):
    return {"instance_id": "w1", "events": [*store("w1", X, block_hashes=[9])["events"], event]}


@pytest.fixture(autouse=True)
def _nothing_changes(http):
    before = http.get("/workers").json()
    yield
    assert http.get("/workers").json() == before
    assert (ask(http, A + B), ask(http, X)) == (8, 0)


def refusal(reply):
    assert reply.json().keys() == {"error"}
    return reply.status_code, reply.json()["error"]


@pytest.mark.parametrize(
    ("route", "body", "status", "named"),
    [
        ("/register", {"instance_id": "w2"}, 422, "modelname"),
        ("/register", [], 422, "object"),
        ("/register", registration("w2", block_size=0), 422, "block_size"),
        ("/register", registration("w2", dp_rank=-1), 422, "dp_rank"),
        ("/register", registration("w2", dp_rank="0"), 422, "dp_rank"),
        ("/register", registration("w2", endpoint="tcp://127.0.0.1:65536"), 422, "endpoint"),
        (
            "/register",
            registration("w2", medium_endpoints={"npu": "udp://127.0.0.1:1"}),
            422,
            "medium_endpoints",
        ),
        ("/register", registration("w" * 1025), 413, "max_name_bytes"),
        ("/register", registration("w2", note=[{}] * 50_000), 413, "larger than a registration"),
        ("/unregister", registration(note=[{}] * 50_000), 413, "larger than a registration"),
        ("/unregister", {"dp_rank": 0}, 422, "instance_id"),
        ("/unregister", {"instance_id": "w1"}, 422, "dp_rank"),
        ("/unregister", registration("nobody"), 404, "nobody"),
        ("/query", {"token_ids": A}, 400, "model"),
        ("/query", {"model": "m"}, 400, "token_ids"),
        ("/query", query([1, "2"]), 400, "token_ids"),
        ("/query", query(A, block_size=-1), 400, "block_size"),
        ("/query", query(A, cache_identity={"schema_version": 2}), 400, "identity"),
        ("/query", query(A, model="other"), 404, "no indexer for model=other tenant=default"),
        ("/query_by_hash", query(A), 400, "block_hashes"),
        ("/events", {"events": []}, 400, "instance_id"),
        ("/events", store("nobody", X), 404, "nobody"),
        ("/events", after_a_good_event({}), 400, "type"),
        ("/events", after_a_good_event({"event_id": 1, "data": {}}), 400, "type"),
        ("/events", after_a_good_event({"event_type": "clean"}), 400, "type"),
        ("/events", after_a_good_event({"event_type": "removed", "block_hashes": 1}), 400, "block_hashes"),
    ],
)
def test_a_wrong_field_is_named(http, route, body, status, named):
    found, error = refusal(http.post(route, json=body))
    assert (found, named in error) == (status, True), error


@pytest.mark.parametrize("route", ["/register", "/unregister", "/events", "/query", "/query_by_hash"])
@pytest.mark.parametrize(
    "body", [b"", b'{"a', b"\xff\xfe", b'{"a":' + b"[" * 100_000], ids=lambda body: body[:4]
)
def test_malformed_json(http, route, body):
    assert refusal(http.post(route, content=body, headers=JSON))[0] == 400


@pytest.mark.parametrize("route", ["/register", "/unregister", "/events"])
def test_changes_must_be_sent_as_json(http, route):
    reply = http.post(route, json=registration(), headers={"content-type": "text/plain"})
    assert refusal(reply) == (415, "Content-Type: must be application/json")


def test_unknown_route_and_method(http):
    assert refusal(http.get("/services"))[0] == 404
    assert refusal(http.get("/query"))[0] == 405
    assert refusal(http.put("/query", json=query(A)))[0] == 405


@pytest.mark.parametrize("route", ["/query", "/events"])
def test_a_large_body_is_refused_before_it_is_sent(server, route):
    with RawConnection(server.port) as connection:
        connection.send(head(f"Content-Length: {MAX_BODY_BYTES + 1}", line=f"POST {route} HTTP/1.1"))
        assert connection.reply() == (413, {"error": f"body: larger than max_body_bytes ({MAX_BODY_BYTES})"})


@pytest.mark.parametrize("route", ["/query", "/events"])
@pytest.mark.parametrize("wrap", [bytes, lambda body: iter([body])], ids=["whole", "chunked"])
def test_a_large_body_is_refused_when_it_is_sent_anyway(http, route, wrap):
    status, error = refusal(http.post(route, content=wrap(b" " * (MAX_BODY_BYTES + 1)), headers=JSON))
    assert (status, "max_body_bytes" in error) == (413, True)


def test_too_many_tokens_are_refused_and_not_cut_short(http):
    body = b'{"model":"m","token_ids":[' + b"1," * 4_194_304 + b"1]}"
    status, error = refusal(http.post("/query", content=body))
    assert (status, "max_query_tokens" in error) == (413, True)
