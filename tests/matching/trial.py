"""Applies the steps of a history to the core and to the naive model, and compares their answers."""

import operator
from collections import Counter

import msgpack

from kvconductor import _core
from tests.matching.naive import Answer, Model
from tests.matching.naive_events import Prompt
from tests.matching.naive_worker import Worker

MODEL = "model"
LIFETIMES = ("pending_ttl_secs", "content_ttl_secs", "offload_ttl_secs", "pool_ttl_secs")


def as_answer(match):
    return Answer(*(getattr(match, field) for field in Answer._fields)) if match else Answer()


def reaches(answer, size):
    """The figures that can only grow when a worker holds more."""
    return answer.npu_end, answer.matched_tokens, answer.shared_end or answer.matched_tokens // size


class Trial:
    """A step is the name of a method and its arguments, so a failing history can be printed and replayed.

    With `lifetime`, entries expire while the history runs, and an answer may be too low but never too high.
    """

    def __init__(self, segments=False, lifetime=None):
        self.expiring = lifetime is not None
        self.settings = dict.fromkeys(LIFETIMES, lifetime or 3600) | {
            "tier_counts": "segments" if segments else "steps",
            "maintenance_interval_secs": lifetime or 3600,
        }
        self.index = _core.Index(**self.settings)
        self.model = Model(segments)
        self.members, self.streams = {}, {}
        self.seen = Counter()

    def run(self, steps):
        for method, *arguments in steps:
            getattr(self, method)(*arguments)

    def add_member(self, name, host, block_size, role, tier):
        member = self.index.add_member(
            name, 0, model=MODEL, tenant_id="default", block_size=block_size, role=role
        )
        self.members[name] = member
        self.streams[name] = self.index.add_stream(member, f"tcp://{host}:5557", tier)

    def add_worker(self, name, host, block_size, options):
        self.add_member(name, host, block_size, "worker", "npu")
        self.index.set_options(self.members[name], offload="auto", **options)
        self.model.workers[name] = Worker(self.model, host, block_size, **options)

    def add_pool(self, name, host, block_size, reach):
        if reach in self.members:
            self.streams[name] = self.index.add_stream(self.members[reach], f"tcp://{host}:5558", "cpu")
        else:
            self.add_member(name, host, block_size, reach, "cpu" if reach == "node_pool" else "npu")
        self.model.pools.add(name, host, self.model.workers.get(reach, reach))

    def leave(self, name):
        if name in self.members:
            self.index.remove_member(self.members.pop(name))
        else:
            self.index.remove_stream(self.streams[name])
        self.model.leave(name)

    def send(self, name, batch):
        payload = msgpack.packb(batch)
        self.index.ingest([(self.streams[name], payload)])
        self.index.maintain()
        self.model.stream(name).ingest(payload)

    def mark(self, name, what):
        self.index.mark(self.streams[name], what)
        self.model.stream(name).mark(what)

    def save_and_restore(self):
        snapshot, self.index = self.index.save(b"attached"), _core.Index(**self.settings)
        assert self.index.load(snapshot) == (b"attached", True)
        for name, worker in self.model.workers.items():
            self.index.mark(self.streams[name], "away" if worker.away else "back")

    def ask(self, fields, named_size):
        prompt = Prompt(*fields)
        matches = self.index.query(MODEL, **prompt._asdict())
        named = self.index.query(MODEL, **prompt._asdict(), block_size=named_size)
        assert {name for name, _ in [*matches, *named]} <= self.model.workers.keys()
        assert all(match.matched_tokens or match.shared_end for match in [*matches.values(), *named.values()])
        for name, worker in self.model.workers.items():
            answer = as_answer(matches.get((name, 0)))
            self.compare(name, answer, self.model.answer(name, prompt))
            if not self.expiring:
                self.compare_named(as_answer(named.get((name, 0))), named_size, answer, worker.block_size)

    def compare(self, name, answer, expected):
        story = f"{name}: the core gives {answer}\nand the naive model {expected}"
        if self.expiring:
            size = self.model.workers[name].block_size
            assert all(map(operator.le, reaches(answer, size), reaches(expected, size), strict=True)), story
        else:
            assert answer == expected, story
        self.seen.update(field for field, figure in answer._asdict().items() if figure)

    def compare_named(self, named, named_size, answer, size):
        story = f"in blocks of {named_size} the core gives {named}\nin blocks of {size} it gives {answer}"
        end, *ends = (n * size // named_size for n in (answer.matched_tokens // size, *answer[4:7]))
        shared_end = (answer.shared_end or 0) * size // named_size
        assert named.matched_tokens == end * named_size, story
        assert named.shared_end == (shared_end if shared_end > end else None), story
        assert [named.npu_end, named.cpu_end, named.disk_end] == ends or named == Answer(), story
        assert named.npu_blocks == named.npu_end, story
        if not self.model.segments:
            assert named.npu_blocks + named.cpu_blocks + named.disk_blocks == end, story

    def leftovers(self):
        self.index.maintain()
        return {
            table: n for status in self.index.model_status() for table, n in status["tables"].items() if n
        }
