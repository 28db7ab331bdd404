"""The routes as MindIE-Motor's callers know them."""

import json
import struct

import msgpack
import pytest

from kvconductor import block_hashes
from tests.server.wire import ask, longest, query, registration, store
from tests.support import A, B, C, X, stored, wait_until

MSGPACK = {"content-type": "application/msgpack"}
PACKED = {"content-type": "application/octet-stream"}
ENDS = {"npu_blocks": 2, "cpu_blocks": 0, "disk_blocks": 0, "npu_end": 2, "cpu_end": 0, "disk_end": 0}
HIT = {"default": {"w1": {"longest_matched": 8, "DP": {"0": {"matched_tokens": 8} | ENDS}}}}


def test_health_and_ready(http):
    for route in ("/health", "/ready"):
        reply = http.get(route)
        assert (reply.status_code, reply.text) == (200, "OK")
        assert http.head(route).status_code == 200


def test_a_registration_from_a_file_with_a_byte_order_mark(http):
    saved = json.dumps(registration("w2"), indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    assert (
        http.post("/register", content=saved, headers={"content-type": "application/json"}).status_code == 201
    )


def test_registering_twice_changes_nothing(http):
    reply = http.post("/register", json=registration(unknown_field=1))
    assert (reply.status_code, reply.json()) == (201, {"status": "ok"})
    assert ask(http, A + B) == 8


def test_workers(http, publishers):
    url = publishers().url
    http.post("/register", json=registration(dp_rank=1, medium_endpoints={"GPU": url, "cpu": ""}))
    body = http.get("/workers").json()
    assert body["indexer"] == [
        {"model_name": "m", "tenant_id": "default", "worker_count": 1, "total_blocks": 2}
    ]
    (worker,) = body["workers"]
    assert (worker["instance_id"], worker["model_name"], worker["block_size"]) == ("w1", "m", 4)
    expected = {
        "medium_endpoints": {"npu": url},
        "engine_type": "vLLM",
        "dp_rank": 1,
        "replay_endpoint": None,
    }
    assert worker["endpoints"]["1"].items() >= expected.items()


def test_a_stream_feeds_queries(http, publishers):
    engine = publishers()
    http.post("/register", json=registration("w2", medium_endpoints={"npu": engine.url}))
    engine.wait_for_subscriber()
    engine.send(stored([7], X))
    wait_until(lambda: http.get("/streams").json()["streams"][0]["last_seq"] == 0)
    expected = {"instance_id": "w2", "dp_rank": 0, "endpoint": engine.url, "state": "live", "complete": True}
    assert http.get("/streams").json()["streams"][0].items() >= expected.items()
    assert ask(http, X, "w2") == 4


def test_unregister(http):
    http.post("/register", json=registration("w2"))
    assert http.post("/unregister", json=registration(dp_rank=5)).status_code == 200
    assert ask(http, A + B) == 8
    assert http.post("/unregister", json=registration()).json() == {"status": "ok"}
    assert ask(http, A + B) == 0
    again = http.post("/unregister", json=registration())
    assert (again.status_code, again.json()) == (404, {"error": "instance w1 not found"})


@pytest.mark.parametrize("chunked", [False, True], ids=["shortcut", "asgi"])
@pytest.mark.parametrize(
    ("content", "headers", "params", "decode"),
    [
        (json.dumps(query(A + B + C)).encode(), {"content-type": "application/json"}, {}, json.loads),
        (json.dumps(query(A + B + C)).encode(), {}, {}, json.loads),
        (msgpack.packb(query(A + B + C)), MSGPACK, {}, msgpack.unpackb),
        (
            msgpack.packb(["m", 4, A + B, "default"]),
            {"Content-Type": "Application/X-Msgpack; a=b"},
            {},
            msgpack.unpackb,
        ),
        (struct.pack("<8I", *A, *B), PACKED, {"model": "m"}, json.loads),
        (
            struct.pack("<8I", *A, *B),
            PACKED | {"accept": "application/msgpack"},
            {"model": "m"},
            msgpack.unpackb,
        ),
    ],
    ids=["json", "untyped", "msgpack", "msgpack-array", "packed", "packed-msgpack"],
)
def test_every_encoding_gives_the_same_answer(http, content, headers, params, decode, chunked):
    reply = http.post(
        "/query", content=iter([content]) if chunked else content, headers=headers, params=params
    )
    assert reply.status_code == 200
    assert decode(reply.content) == HIT
    assert reply.headers["content-type"] == f"application/{'json' if decode is json.loads else 'msgpack'}"
    assert reply.headers["x-kv-identity-protocol"] == "1"


def test_query_by_hash_counts_blocks(http):
    hashes = block_hashes(A + B + C, 4)
    as_json = http.post("/query_by_hash", json={"model": "m", "block_size": 4, "block_hashes": hashes})
    packed = http.post("/query_by_hash?model=m", content=struct.pack("<3Q", *hashes), headers=PACKED)
    assert longest(as_json.json()) == longest(packed.json()) == 2


def test_cold_instances_are_listed_only_beside_a_match(http):
    http.post("/register", json=registration("cold"))
    assert http.post("/query", json=query(A)).json()["default"]["cold"] == {"longest_matched": 0, "DP": {}}
    assert http.post("/query", json=query(X)).json() == {"default": {}}


def test_a_million_tokens_on_two_hundred_workers_are_answered_in_full(http):
    tokens = list(range(1000, 1_001_000))
    http.post("/events", json=store("w1", tokens, block_hashes=list(range(10, 250_010)))).raise_for_status()
    assert ask(http, tokens) == 1_000_000

    for number in range(200):
        http.post("/register", json=registration(f"holder-{number}"))
        for medium in ("npu", "cpu"):
            http.post("/events", json=store(f"holder-{number}", X, medium=medium))
    instances = http.post("/query", json=query(X)).json()["default"]
    assert [instances[f"holder-{number}"]["longest_matched"] for number in range(200)] == [4] * 200


def test_events_in_the_nested_form_store_and_clear_nothing(http):
    (event,) = store("w1", X, block_hashes=[9])["events"]
    reply = http.post("/events", json={"instance_id": "w1", "events": [{"event_id": 1, "data": event}]})
    assert reply.json() == {"status": "ok", "events_applied": 1}
    assert (ask(http, X), ask(http, A + B)) == (4, 8)


def test_a_parent_may_be_any_64_bit_hash(http):
    http.post("/events", json=store("w1", X, block_hashes=[2**64 - 2])).raise_for_status()
    http.post("/events", json=store("w1", C, block_hashes=[9], parent_hash=2**64 - 2)).raise_for_status()
    assert ask(http, X + C) == 8


def test_only_an_event_that_says_so_clears(http):
    http.post("/events", json={"instance_id": "w1", "events": [{"event_type": "cleared"}]}).raise_for_status()
    assert ask(http, A + B) == 0
