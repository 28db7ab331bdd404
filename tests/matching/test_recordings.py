"""Recorded engines and pools: on the core, with default settings, and through real sockets and HTTP."""

import hashlib

import httpx
import msgpack
import pytest

from kvconductor import Client
from tests.matching import naive, naive_worker
from tests.matching.fleet import Fleet
from tests.matching.naive_events import Prompt, pool_events
from tests.support import follow, frames_of, read_recording, serve, settle, stored
from tests.support.recordings import CAPTURES

ENGINES = sorted(
    path.name.removesuffix(".jsonl.gz")
    for path in CAPTURES.iterdir()
    if path.name.startswith(("vllm", "sglang"))
)
# How many predictions are too low, where the wire lacks the facts.
TOO_LOW = {
    "vllm-0.11-array-offload": 2,  # a finished CPU store is announced only with the next request
    "vllm-0.36-mamba-partial": 58,  # no event has the tokens between a block and a tail
    "vllm-0.36-mamba-partial-mtp": 56,
    "vllm-0.36-report-full": 5,  # a true copy of a first block looks like a repeat
}
OLDER_DRAFTERS = ["vllm-0.23-mtp", "vllm-0.32-mamba-mtp", "vllm-0.32-mtp"]
BEYOND_THE_NAIVE_MODEL = ("mtp", "partial", "chunk", "finer", "report-full", "mamba-described")


@pytest.fixture(scope="module")
def server():
    with serve() as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client
        for worker in client.workers()["workers"]:
            client.unregister(worker["instance_id"])


def play(name, send, ask):
    """Each query's (answer, the engine's own count, prompt length)."""
    results = []
    for line in read_recording(name)[1:]:
        if "frames" in line:
            send(frames_of(line["frames"])[2])
        else:
            prompt = Prompt(*map(line["query"].get, Prompt._fields))
            results.append((ask(prompt), line["engine_cached_tokens"], len(prompt.token_ids)))
    assert sum(truth > 0 for _, truth, _ in results) > 50
    return results


def identity(prompt):
    return {"lora_name": prompt.lora_name, "cache_salt": prompt.cache_salt, "media": prompt.media}


def registered_size(name):
    return read_recording(name)[0]["meta"]["block_size"]


def predictions(name, restarts=False, **options):
    """With `restarts`, the index is saved and loaded before each query."""
    worker = Fleet().worker(block_size=registered_size(name), **options)

    def ask(prompt):
        if restarts:
            worker.index.load(worker.index.save(b""))
        return worker.hit(prompt.token_ids, predict=True, **identity(prompt))

    return worker, play(name, worker.ingest, ask)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("name", ENGINES)
def test_predictions_are_the_engines_own_counts(name, restarts):
    worker, results = predictions(name, restarts)
    hits = [(answer, truth) for answer, truth, _ in results if answer or truth]
    too_high = [number for number, (answer, truth) in enumerate(hits) if answer > truth]
    assert too_high == [] or (name in OLDER_DRAFTERS and too_high == [0])
    assert sum(answer < truth for answer, truth in hits) == TOO_LOW.get(name, 0)
    status = worker.status()
    assert (status["complete"], status["upper_bound"]) == (True, False)
    assert status["older_drafter"] == (name in OLDER_DRAFTERS)
    assert not status["skipped"] or "report-full" in name


@pytest.mark.parametrize("name", OLDER_DRAFTERS)
def test_an_older_drafter_that_is_registered_as_one_is_exact_from_the_start(name):
    _, results = predictions(name, older_drafter=True)
    assert [answer for answer, _, _ in results] == [truth for _, truth, _ in results]


@pytest.mark.parametrize("name", ENGINES)
def test_a_prompt_without_its_last_token_is_never_matched_too_far(name):
    worker = Fleet().worker(block_size=registered_size(name), older_drafter=name in OLDER_DRAFTERS)

    def ask(prompt):
        return worker.hit(prompt.token_ids[:-1], **identity(prompt))

    assert all(answer <= truth for answer, truth, _ in play(name, worker.ingest, ask))


@pytest.mark.parametrize(
    "name", [name for name in ENGINES if not any(part in name for part in BEYOND_THE_NAIVE_MODEL)]
)
def test_the_naive_model_gives_the_engines_own_counts(name):
    size, model = registered_size(name), naive.Model()
    worker = model.workers["w"] = naive_worker.Worker(model, "", size, "sglang" in name)

    def ask(prompt):
        return model.answer("w", prompt._replace(token_ids=prompt.token_ids[:-1])).matched_tokens

    for answer, truth, length in play(name, worker.ingest, ask):
        assert answer == min(truth, (length - 1) // size * size)


@pytest.mark.parametrize(
    "name",
    [
        "sglang-1.0.1-eagle-bigram",
        "vllm-0.11-array-offload",
        "vllm-0.23-array-salt-lora",
        "vllm-0.36-finer-windows",
        "vllm-0.36-media-mtp",
        "vllm-0.36-offload-chunk4",
        "vllm-0.36-offload-mamba-partial",
    ],
)
def test_the_server_predicts_as_the_core_does(server, client, publishers, name):
    size, publisher = registered_size(name), publishers(replay=False)
    follow(client, publisher, block_size=size)

    def ask(prompt):
        settle(client, publisher)
        reply = http.post(
            "/query", json={"model": "m", "block_size": size, "predict": True, **prompt._asdict()}
        )
        return reply.raise_for_status().json()["default"].get("w1", {"longest_matched": 0})["longest_matched"]

    with httpx.Client(base_url=server.url, trust_env=False) as http:
        assert play(name, publisher.send_payload, ask) == predictions(name)[1]


def prompt_of(block):
    return [block] * 128


@pytest.mark.parametrize(
    ("name", "ever", "on_cpu", "on_disk"),
    [
        ("mooncake-publisher-main", range(9), [1, 2, 3, 4, 5, 6, 8], [7]),
        ("mooncake-publisher-dev-conductor", range(9), [], []),
        ("yuanrong-spill", range(100, 340), [*range(100, 105), *range(106, 340)], []),
        ("yuanrong-workers", [0, 1, 2, 3, 5, 9, *range(100, 340)], None, []),
        ("memcache-meta", [], [], []),
    ],
)
def test_pool_recordings_decode_and_join(client, publishers, name, ever, on_cpu, on_disk):
    """An engine announces the blocks that the recordings wrote, each as a prompt of its own."""
    blocks = [*range(10), *range(100, 340)]
    engine, model = publishers(replay=False), naive.Model()
    model.workers["w1"] = naive_worker.Worker(model, "127.0.0.1", 128)
    model.pools.add("pool", "127.0.0.1", "node_pool")
    follow(client, engine, block_size=128)
    digests = {block: hashlib.sha256(b"block-%d" % block).digest() for block in blocks}
    batch = [
        0.0,
        [stored([digests[block]], prompt_of(block), block_size=128, medium="cpu") for block in blocks],
    ]
    engine.send_payload(msgpack.packb(batch))
    model.workers["w1"].ingest(msgpack.packb(batch))
    pool = publishers(replay=False, first_seq=1)
    client.register("pool", model="m", block_size=128, endpoints={"cpu": pool.url}, store_backend="YuanRong")
    pool.wait_for_subscriber()

    def ends(block):
        match = client.query("m", prompt_of(block)).get(("w1", 0))
        expected = model.answer("w1", Prompt(prompt_of(block)))
        answer = (match.cpu_end, match.disk_end) if match else (0, 0)
        assert answer == (expected.cpu_end, expected.disk_end), block
        return answer

    by_hash, seen = {int.from_bytes(digest[-8:], "big"): block for block, digest in digests.items()}, set()
    for line in read_recording(name):
        if "frames" in line:
            payload = frames_of(line["frames"])[2]
            pool.send_payload(payload)
            model.stream("pool").ingest(payload)
            settle(client, engine, pool)
            touched = {
                by_hash[each] for event in pool_events(payload) for each in event.hashes if each in by_hash
            }
            seen |= {block for block in touched if any(ends(block))}
    assert seen == set(ever)
    assert [block for block in blocks if ends(block)[1]] == on_disk
    assert on_cpu in (None, [block for block in blocks if ends(block)[0]])
    assert sum(stream["pool_events"] for stream in client.streams()) >= pool.last_seq
