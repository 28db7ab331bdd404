"""A short notation for examples, on the core alone.

Blocks have four tokens. `A` is tokens 1-4, `B` is 5-8 and so on, and `a`, `b`, ... are their engine hashes.
"""

import msgpack

from kvconductor import _core
from tests.support import events, wait_until

MODEL = "model"
HOST, OTHER_HOST = "127.0.0.2", "127.0.0.3"
CLEARED = events.cleared()
MOMENT = 0.05  # a lifetime that a test can wait for


def tokens(blocks):
    if not isinstance(blocks, str):
        return list(blocks)
    return [4 * (ord(block) - ord("A")) + offset for block in blocks for offset in (1, 2, 3, 4)]


def hashes(names):
    return [ord(name) * 0x0101010101010101 for name in names] if isinstance(names, str) else list(names)


def stored(blocks, names=None, *, parent=None, **fields):
    parent = hashes(parent)[0] if isinstance(parent, str) else parent
    return events.stored(hashes(blocks.lower() if names is None else names), tokens(blocks), parent, **fields)


def placeholder(names, medium="CPU", **fields):
    return stored("", names, medium=medium, block_size=0, **fields)


def removed(names, medium="GPU", **fields):
    return events.removed(hashes(names), medium=medium, **fields)


def pooled(names, kind="stored", *, backend=HOST, **fields):
    return events.pool_event(kind, hashes(names), backend_id=backend, **fields)


class Stream:
    def __init__(self, fleet, name, member, url, tier):
        self.fleet, self.index, self.name, self.member = fleet, fleet.index, name, member
        self.stream = self.index.add_stream(member, url, tier)

    def ingest(self, payload):
        """Returns the reasons that are worth logging."""
        return [reason for _, reason in self.index.ingest([(self.stream, payload)])]

    def send(self, *batch):
        return self.ingest(msgpack.packb([1500, batch, 0]))

    def mark(self, what):
        self.index.mark(self.stream, what)

    def leave(self):
        self.index.remove_member(self.member)

    def status(self):
        return self.index.stream_status(self.stream)

    def skipped(self):
        return self.status()["skipped"]


class Worker(Stream):
    def __init__(self, fleet, name, host, model, tenant, block_size, role):
        member = fleet.index.add_member(
            name, 0, model=model, tenant_id=tenant, block_size=block_size, role=role
        )
        super().__init__(fleet, name, member, f"tcp://{host}:5557", "cpu" if role == "node_pool" else "npu")
        self.model, self.tenant = model, tenant

    def match(self, prompt, **query):
        return self.index.query(self.model, tokens(prompt), self.tenant, **query).get((self.name, 0))

    def hit(self, prompt, **query):
        match = self.match(prompt, **query)
        return match.matched_tokens if match else 0

    def counts(self, prompt, **query):
        match = self.match(prompt, **query)
        return (match.npu_blocks, match.cpu_blocks, match.disk_blocks) if match else (0, 0, 0)

    def ends(self, prompt, **query):
        match = self.match(prompt, **query)
        return (match.npu_end, match.cpu_end, match.disk_end) if match else (0, 0, 0)

    def rank_pool(self, tier="cpu"):
        return Stream(self.fleet, self.name, self.member, f"tcp://{HOST}:5558", tier)


class Fleet:
    def __init__(self, **settings):
        self.index = _core.Index(**{"maintenance_interval_secs": MOMENT} | settings)
        self.size = 0

    def join(self, role, host, model=MODEL, tenant="default", block_size=4):
        self.size += 1
        return Worker(self, f"{role}-{self.size}", host, model, tenant, block_size, role)

    def worker(self, host=HOST, *, model=MODEL, tenant="default", block_size=4, **options):
        worker = self.join("worker", host, model, tenant, block_size)
        defaults = {"sglang": False, "count_copies": True, "offload": "auto", "restores_all_groups": False}
        self.index.set_options(worker.member, **defaults | options)
        return worker

    def central_pool(self, **registration):
        return self.join("central_pool", "127.0.0.9", **registration)

    def node_pool(self, host=HOST):
        return self.join("node_pool", host)

    def status(self):
        return next(status for status in self.index.model_status() if status["model"] == MODEL)

    def maintain_until(self, condition):
        wait_until(lambda: self.index.maintain() or condition())

    def wait_until_empty(self):
        self.maintain_until(lambda: not any(self.status()["tables"].values()))
