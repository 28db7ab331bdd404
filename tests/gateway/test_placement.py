"""Which worker a request goes to."""

import asyncio
import itertools
import json
import socket

import openai
import pytest

from kvconductor.demo.chats import ChatShape, send_chats
from tests.gateway.harness import CHAT, PREDICTED, WORKER, cached, chat, request_bytes, topic
from tests.support import wait_until

RESPONSES = "/v1/responses"
# For each API: a request that holds a text, and where a reply says how much of it was cached.
APIS = {
    CHAT: (chat, lambda usage: usage["prompt_tokens_details"]["cached_tokens"]),
    "/v1/completions": (
        lambda text: {"model": "demo", "prompt": text},
        lambda usage: usage["prompt_tokens_details"]["cached_tokens"],
    ),
    RESPONSES: (
        lambda text: {"model": "demo", "input": text},
        lambda usage: usage["input_tokens_details"]["cached_tokens"],
    ),
    "/v1/messages": (lambda text: chat(text, max_tokens=2), lambda usage: usage["cache_read_input_tokens"]),
}


@pytest.mark.parametrize("route", APIS)
def test_a_longer_prompt_follows_its_prefix_and_the_prediction_is_the_engines_count(fleet, route):
    request, count = APIS[route]
    texts = [topic() for _ in range(6)]
    first = [fleet.gateway.post(request(text), route).headers[WORKER] for text in texts]
    assert len(set(first)) == 3
    for text, worker in reversed(list(zip(texts, first, strict=True))):
        reply = fleet.gateway.post(request(text + topic(100)), route)
        assert reply.headers[WORKER] == worker
        assert int(reply.headers[PREDICTED]) == count(reply.json()["usage"]) >= 400 - 16


def test_it_finds_what_was_cached_without_it_on_the_right_rank(fleet):
    engine, body = fleet.engines[1], chat(topic())
    for rank in (1, 0):
        body = chat(topic())
        fleet.gateway.http.post(engine.url + CHAT, json=body, headers={"x-data-parallel-rank": str(rank)})
        fleet.gateway.settle(engine)
        reply = fleet.gateway.post(body, headers={"x-data-parallel-rank": str(1 - rank)})
        assert reply.headers[WORKER] == f"{engine.name} rank {rank}"
        assert int(reply.headers[PREDICTED]) == cached(reply) == 416


def test_adapters_and_salts_have_caches_of_their_own(fleet):
    text = topic()
    bodies = [chat(text), chat(text, model="sql"), chat(text, cache_salt="pepper")]
    for expected in (0, 416):
        for body in bodies:
            reply = fleet.gateway.post(body)
            assert int(reply.headers[PREDICTED]) == cached(reply) == expected
        fleet.gateway.settle(*fleet.engines)
    workers = {fleet.gateway.post(chat(topic(), model="sql")).headers[WORKER] for _ in range(6)}
    assert workers == {f"{fleet.engines[1].name} rank {rank}" for rank in (0, 1)}


def test_the_official_client_streams_through_it(fleet):
    with openai.OpenAI(base_url=f"{fleet.gateway.url}/v1", api_key="none", max_retries=0) as client:
        assert {model.id for model in client.models.list()} == {"demo", "sql"}
        assert client.models.retrieve("sql").parent == "demo"
        chunks = client.chat.completions.create(**chat(topic()), stream=True, max_tokens=3)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == " word" * 3
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("other")


def test_other_routes_and_unrenderable_requests_go_by_load_and_the_engine_judges(fleet):
    for engine in fleet.engines:
        engine.answer("/v1/embeddings", {"data": []})
    replies = [fleet.gateway.post({"model": "demo", "input": "a"}, "/v1/embeddings") for _ in range(6)]
    assert len({reply.headers[WORKER] for reply in replies}) == 3
    for body in (
        b"{",
        b"[]",
        b'{"model": 5}',
        b'{"messages": 7}',
        json.dumps(chat("a", model="other")).encode(),
    ):
        through = fleet.gateway.http.post(CHAT, content=body)
        direct = fleet.gateway.http.post(fleet.engines[0].url + CHAT, content=body)
        assert (through.status_code, through.content) == (direct.status_code, direct.content)
        assert 400 <= through.status_code < 500


def test_a_very_long_prompt_is_placed_by_cache_too(lab):
    gateway = lab.gateway(lab.engine(cache_blocks=40_000), lab.engine(cache_blocks=40_000))
    body = chat(topic(300_000))
    worker = gateway.post(body).headers[WORKER]
    reply = gateway.post(body)
    assert (reply.headers[WORKER], int(reply.headers[PREDICTED])) == (worker, cached(reply))
    assert cached(reply) > 299_000


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_is_continued_and_shown_by_the_worker_that_made_it(fleet, stream):
    for _ in range(4):
        first = fleet.gateway.post({"model": "demo", "input": topic(), "stream": stream}, RESPONSES)
        made = json.loads(first.text.splitlines()[1][5:])["response"] if stream else first.json()
        follow_up = fleet.gateway.post({"input": "Go on.", "previous_response_id": made["id"]}, RESPONSES)
        assert follow_up.headers[WORKER] == first.headers[WORKER]
        assert follow_up.json()["usage"]["input_tokens_details"]["cached_tokens"] >= 400
        assert fleet.gateway.http.get(f"{RESPONSES}/{made['id']}").json()["id"] == made["id"]


def test_a_response_that_another_gateway_relayed_is_found(fleet):
    for engine in fleet.engines * 2:
        made = fleet.gateway.http.post(engine.url + RESPONSES, json={"input": topic()}).json()
        follow_up = fleet.gateway.post({"input": "Go on.", "previous_response_id": made["id"]}, RESPONSES)
        assert (follow_up.status_code, follow_up.headers[WORKER].split()[0]) == (200, engine.name)
    for unknown in ("resp_none", "../../metrics", ".."):
        reply = fleet.gateway.post({"input": "Go on.", "previous_response_id": unknown}, RESPONSES)
        assert reply.json()["error"]["message"] == f"Response with id '{unknown}' not found."
    assert not [path for engine in fleet.engines for _, path in engine.seen if ".." in path or path == "/v1/"]


def test_each_model_has_its_own_engines(lab):
    engines = {name: lab.engine(model=name) for name in ("a", "b")}
    gateway = lab.gateway(*engines.values())
    for name, engine in [*engines.items()] * 2:
        engine.answer("/v1/audio/transcriptions", {"text": ""})
        assert gateway.post(chat("hi", model=name)).headers[WORKER] == engine.name
        form = gateway.http.post("/v1/audio/transcriptions", data={"model": name}, files={"file": b"\xff"})
        assert form.headers[WORKER] == engine.name
    assert [card["id"] for card in gateway.http.get("/v1/models").json()["data"]] == ["a", "b"]
    assert gateway.post(chat("hi", model="c")).json()["error"]["code"] == "model_not_found"
    engines["b"].kill()
    gateway.wait_for_workers([engines["a"].name], state="up")
    assert gateway.post(chat("hi", model="b")).status_code == 503


def test_it_counts_the_load_that_others_put_on_an_engine(lab):
    busy, idle = lab.engine(prefill_rate=1), lab.engine()
    gateway = lab.gateway(busy, idle)
    for _ in range(12):
        connection = lab.enter_context(socket.create_connection((busy.host, busy.port)))
        connection.sendall(request_bytes(chat(topic())))
    wait_until(lambda: busy.open_requests == 12)
    polls = busy.seen.count(("GET", "/metrics"))
    wait_until(lambda: busy.seen.count(("GET", "/metrics")) >= polls + 3)
    assert {gateway.post(chat(topic())).headers[WORKER] for _ in range(4)} == {idle.name}


def test_agents_that_share_a_header_compute_little_more_than_they_must(lab):
    shape = ChatShape(headers=1, header_words=150, first_words=200, turn_words=40, turns=4)
    chats = list(itertools.islice(shape.chats("demo", ["one", "two", "six"], seed=1), 24))
    # The chats that go on at a time fit the three caches only if they are spread.
    engines, unbounded = [lab.engine(cache_blocks=700) for _ in range(3)], lab.engine(cache_blocks=10**6)
    for url in (lab.gateway(*engines).url, unbounded.url):
        asyncio.run(send_chats(chats, [url], at_once=12, pause_secs=0.02))
    computed = sum(engine.ranks[0].computed_tokens for engine in engines)
    assert computed <= 1.15 * unbounded.ranks[0].computed_tokens
