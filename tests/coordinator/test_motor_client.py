"""MindIE-Motor's coordinator, unmodified, against a real server.

The requests are those of its client at pull request 601 (the older) and at revision afbbf228 (the newer):
the same fields, encodings and connection handling. The replies are read as its routing policy reads them.
"""

import msgpack
import pytest
import requests

from kvconductor import Client
from tests.support import A, B, C, D, X, pool_event, serve, settle, stored

PROMPT = A + B + C + D
BASE_IDENTITY = {"schema_version": 1, "adapter": {"kind": "base"}, "cache_salt": None}
CANDIDATES = ("vllm-prefill-1", "vllm-union-2")


class Motor:
    def __init__(self, url, newer):
        self.url = url
        self.newer = newer

    def call(self, method, path, headers=(), **body):
        reply = requests.request(
            method, self.url + path, headers={"Connection": "close", **dict(headers)}, timeout=15, **body
        )
        reply.raise_for_status()
        return reply

    def register(self, instance_id, dp_rank=0, *, backend="Mooncake", model="qwen", **urls):
        fields = {"instance_id": instance_id, "type": "vLLM", "store_backend": backend, "modelname": model}
        reply = self.call("POST", "/register", json=fields | {"block_size": 4, "dp_rank": dp_rank} | urls)
        assert (reply.status_code, reply.json()) == (201, {"status": "ok"})

    def unregister(self, instance_id, dp_rank=0):
        fields = {"instance_id": instance_id, "type": "vLLM", "modelname": "qwen", "block_size": 4}
        assert self.call("POST", "/unregister", json=fields | {"dp_rank": dp_rank}).json() == {"status": "ok"}

    def registered(self):
        workers = self.call("GET", "/workers").json()["workers"]
        return {(worker["instance_id"], int(rank)) for worker in workers for rank in worker["endpoints"]}

    def query(self, tokens, **identity):
        fields = {"model": "qwen", "block_size": 4, "token_ids": tokens, **identity}
        if not self.newer:
            return self.call("POST", "/query", json=fields).json()
        reply = self.call(
            "POST", "/query", {"Content-Type": "application/msgpack"}, data=msgpack.packb(fields)
        )
        assert reply.headers["Content-Type"] == "application/msgpack"
        assert reply.headers["x-kv-identity-protocol"] == "1"
        return msgpack.unpackb(reply.content)

    def hits(self, tokens, rank=0, **identity):
        """Each candidate's match, or None where the policy falls back to load balancing."""
        instances = self.query(tokens, **identity).get("default", {})
        if not instances.keys() & set(CANDIDATES):
            return None
        return {
            name: min(len(tokens), self._match(instances.get(name, {}).get("DP", {}).get(str(rank), 0)))
            for name in CANDIDATES
            if self.newer or name in instances
        }

    def _match(self, entry):
        if isinstance(entry, int):
            return entry
        if self.newer:
            return round(
                (entry["npu_blocks"] * 1.0 + entry["cpu_blocks"] * 1.0 + entry["disk_blocks"] * 0.0) * 4
            )
        return entry["matched_tokens"]


@pytest.fixture(params=["older", "newer"])
def motor(request):
    with serve() as server:
        yield Motor(server.url, newer=request.param == "newer")


def settled(motor, *publishers):
    with Client(motor.url) as client:
        settle(client, *publishers)


def test_a_mooncake_fleet(motor, publishers):
    pool, rank0, rank1 = publishers(replay=False, first_seq=1), publishers(), publishers()
    cold = publishers("127.0.0.2")
    motor.register("mooncake-pool", model="/weights/qwen", endpoint=pool.url)
    for name, rank, engine in (
        (CANDIDATES[0], 0, rank0),
        (CANDIDATES[0], 1, rank1),
        (CANDIDATES[1], 0, cold),
    ):
        motor.register(name, rank, medium_endpoints={"npu": engine.url}, replay_endpoint=engine.replay_url)
    for publisher in (pool, rank0, rank1, cold):
        publisher.wait_for_subscriber()
    assert motor.hits(PROMPT) is None

    rank0.send(stored([1], A))
    rank1.send(stored([1, 2], A + B), stored([3, 4], C + D, parent=2, medium="cpu"))
    pool.send(pool_event("stored", [3]), pool_event("stored", [4], medium="disk"))
    settled(motor, pool, rank0, rank1, cold)
    assert motor.hits(PROMPT) == {CANDIDATES[0]: 4, CANDIDATES[1]: 0}
    assert motor.hits(PROMPT, rank=1) == {CANDIDATES[0]: 12 if motor.newer else 16, CANDIDATES[1]: 0}
    assert motor.hits(X) is None

    assert motor.registered() == {
        ("mooncake-pool", 0),
        (CANDIDATES[0], 0),
        (CANDIDATES[0], 1),
        (CANDIDATES[1], 0),
    }
    motor.unregister(CANDIDATES[0], 1)
    assert motor.hits(PROMPT, rank=1)[CANDIDATES[0]] == 0
    motor.unregister(CANDIDATES[0], 0)
    assert motor.hits(PROMPT) is None


def test_a_yuanrong_fleet(motor, publishers):
    engine, pool = publishers(), publishers(replay=False, first_seq=1)
    device, lower = {"npu": engine.url}, {"cpu": pool.url, "disk": pool.url}
    if motor.newer:
        motor.register(CANDIDATES[0], backend="YuanRong", medium_endpoints=device)
        motor.register("yuanrong-pool-127.0.0.1-qwen", backend="YuanRong", medium_endpoints=lower)
    else:
        motor.register(CANDIDATES[0], backend="YuanRong", medium_endpoints=device | lower)
    engine.wait_for_subscriber()
    pool.wait_for_subscriber()
    engine.send(stored([1], A), stored([2], B, parent=1, medium="cpu"))
    pool.send(pool_event("stored", [2], backend_id="127.0.0.1:31501"))
    settled(motor, engine, pool)
    assert motor.hits(PROMPT)[CANDIDATES[0]] == 8


@pytest.mark.parametrize("spare", ["", "the engine's"])
def test_what_its_reconciliation_sends(motor, publishers, spare):
    engine = publishers()
    others = {} if motor.newer else dict.fromkeys(("cpu", "disk"), spare and engine.url)
    motor.register(CANDIDATES[0], medium_endpoints={"npu": engine.url} | others)
    engine.wait_for_subscriber()
    engine.send(stored([1, 2], A + B))
    settled(motor, engine)
    assert motor.hits(PROMPT)[CANDIDATES[0]] == 8


@pytest.mark.parametrize("motor", ["newer"], indirect=True)
def test_cache_identities(motor, publishers):
    engine = publishers()
    motor.register(CANDIDATES[0], medium_endpoints={"npu": engine.url})
    engine.wait_for_subscriber()
    engine.send(
        stored([1], A), stored([5, 6], A + B, lora_name="ada", extra_keys=[["ada", "pepper"], ["ada"]])
    )
    settled(motor, engine)
    salted = BASE_IDENTITY | {"adapter": {"kind": "lora", "name": "ada"}, "cache_salt": "pepper"}
    assert motor.hits(PROMPT, cache_identity=BASE_IDENTITY)[CANDIDATES[0]] == 4
    assert motor.hits(PROMPT, cache_identity=salted)[CANDIDATES[0]] == 8
    assert motor.hits(PROMPT, cache_identity=salted | {"cache_salt": None}) is None
