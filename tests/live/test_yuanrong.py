"""Joins the events of real YuanRong workers with an engine's."""

import hashlib
import itertools

import pytest

from kvconductor import Client
from tests.support import A, B, C, follow, free_port, matched, removed, serve, settle, stored, wait_until

HOSTS = ["127.0.0.2", "127.0.0.3"]


def digest(block):
    return hashlib.sha256(repr(block).encode()).digest()


def key(block, shard=0):
    """As vllm-ascend's store connector names an object."""
    ranks = f"pcp0@dcp0@head_or_tp_rank:{shard}@pp_rank:0"
    return f"weights@{ranks}@group:0@cache_role:kv@cache_family:default@{digest(block).hex()}"


def last_seq(client, url):
    return next(stream["last_seq"] for stream in client.streams() if stream["endpoint"] == url)


@pytest.mark.timeout(600)
def test_node_pools_join_with_engine_events(start, publishers):
    cluster = start("KVCONDUCTOR_TEST_YUANRONG_PYTHON", "yuanrong_workers.py")
    metastore_port, probes = free_port(), itertools.count()
    engines = [publishers(host) for host in HOSTS]
    with serve() as server, Client(server.url) as client:
        for node, host in enumerate(HOSTS):
            url = f"tcp://{host}:{free_port()}"
            events = {"bind_endpoint": url, "backend_id": f"worker-{node}"}
            cluster("add_worker", port=free_port(), metastore_port=metastore_port, events=events)
            follow(client, engines[node], f"w{node}", store_backend="YuanRong")
            client.register(
                f"pool-{node}", model="m", block_size=4, endpoints={"cpu": url}, store_backend="YuanRong"
            )

            def subscribed(node=node, url=url):  # a pool cannot replay what it sent before that
                cluster("put", worker=node, keys=[key(next(probes))])
                return last_seq(client, url)

            wait_until(subscribed)

        def expect(*hits):
            def answers():
                return tuple(matched(client, A + B + C, name) for name in ("w0", "w1"))

            settle(client, *engines)
            wait_until(lambda: answers() == hits, explain=answers)

        # The engine's event first; only the worker on that node reaches the blocks.
        engines[0].send(stored([digest(A), digest(B)], A + B), removed([digest(A), digest(B)]))
        expect(0, 0)
        cluster("put", worker=0, keys=[key(block, shard) for block in (A, B) for shard in (0, 1)])
        expect(8, 0)

        # The pool's event first.
        cluster("put", worker=0, keys=[key(C)])
        cluster("put", worker=1, keys=[key(A, shard=2)])
        expect(8, 4)
        engines[0].send(stored([digest(C)], C, digest(B), medium="cpu"))
        expect(12, 4)
        assert client.query("m", A + B + C)["w0", 0].cpu_blocks == 3

        # One shard of a block is deleted.
        cluster("delete", worker=0, keys=[key(B, shard=1)])
        expect(4, 4)

        # Memory pressure evicts the rest.
        for _ in range(300):
            cluster("put", worker=0, keys=[key(next(probes))], size=400_000)
        expect(0, 4)
        assert not all(cluster("readable", worker=0, key=key(A, shard)) for shard in (0, 1))
