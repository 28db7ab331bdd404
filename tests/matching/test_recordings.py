"""Recorded engines and pools, through real sockets and HTTP."""

import hashlib

import httpx
import msgpack
import pytest

from kvconductor import Client
from tests.matching import naive
from tests.matching.naive_events import Prompt, pool_events
from tests.support import follow, frames_of, read_recording, serve, settle, stored
from tests.support.recordings import CAPTURES

REPORT_FULL = "vllm-0.36-report-full"
ENGINES = sorted(
    path.name.removesuffix(".jsonl.gz")
    for path in CAPTURES.iterdir()
    if path.name.startswith(("vllm", "sglang"))
)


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


def hold_to_engine(name, lines, block_size, send, ask):
    answers, truths = [], []
    for line in lines:
        if "frames" in line:
            send(frames_of(line["frames"])[2])
        else:
            query = line["query"]
            tokens = query["token_ids"][:-1]
            answers.append(ask(Prompt(tokens, query.get("lora_name"), query.get("cache_salt"))))
            truths.append(min(line["engine_cached_tokens"], len(tokens) // block_size * block_size))
    assert sum(map(bool, truths)) > 50
    if name == REPORT_FULL:
        assert all(answer <= truth for answer, truth in zip(answers, truths, strict=True))
        assert sum(answer == truth for answer, truth in zip(answers, truths, strict=True)) == 380
    else:
        # The vLLM 0.11 recording warns of two late CPU stores. Both are last blocks, which no query covers.
        assert answers == truths


@pytest.mark.parametrize("generous", [False, True])
@pytest.mark.parametrize("name", ENGINES)
def test_the_naive_model_gives_the_engines_own_counts(name, generous):
    first, *lines = read_recording(name)
    size, model = first["meta"]["block_size"], naive.Model(generous)
    worker = model.workers["w"] = naive.Worker(model, "", size, "sglang" in name, name != REPORT_FULL)
    hold_to_engine(name, lines, size, worker.ingest, lambda prompt: model.answer("w", prompt).matched_tokens)


@pytest.mark.parametrize("name", ENGINES)
def test_the_server_gives_the_engines_own_counts(server, client, publishers, name):
    first, *lines = read_recording(name)
    size, publisher = first["meta"]["block_size"], publishers(replay=False)
    engine_type = "SGLang" if "sglang" in name else "vLLM"
    follow(client, publisher, block_size=size, engine_type=engine_type, count_copies=name != REPORT_FULL)

    def ask(prompt):
        settle(client, publisher)
        reply = http.post("/query", json={"model": "m", "block_size": size, **prompt._asdict()})
        return reply.raise_for_status().json()["default"].get("w1", {"longest_matched": 0})["longest_matched"]

    with httpx.Client(base_url=server.url, trust_env=False) as http:
        hold_to_engine(name, lines, size, publisher.send_payload, ask)
    [stream] = client.streams()
    assert stream["complete"]
    assert name == REPORT_FULL or not stream["skipped"]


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
    engine, model = publishers(replay=False), naive.Model(generous=False)
    model.workers["w1"] = naive.Worker(model, "127.0.0.1", 128)
    model.pools["pool"] = naive.Pool(model, "127.0.0.1", "node_pool")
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
            model.pools["pool"].ingest(payload)
            settle(client, engine, pool)
            touched = {
                by_hash[each] for *_, hashes in pool_events(payload) for each in hashes if each in by_hash
            }
            seen |= {block for block in touched if any(ends(block))}
    assert seen == set(ever)
    assert [block for block in blocks if ends(block)[1]] == on_disk
    assert on_cpu in (None, [block for block in blocks if ends(block)[0]])
    assert sum(stream["pool_events"] for stream in client.streams()) >= pool.last_seq
