"""Applies the steps of a history to the core and to the naive model, and compares their answers."""

from collections import Counter

import msgpack

from kvconductor import _core
from tests.matching import naive
from tests.matching.naive import Answer
from tests.matching.naive_events import Prompt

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
        self.models = self.cautious, self.generous = naive.Model(False, segments), naive.Model(True, segments)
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
        for model in self.models:
            model.workers[name] = naive.Worker(model, host, block_size, **options)

    def add_pool(self, name, host, block_size, reach):
        if reach in self.members:
            self.streams[name] = self.index.add_stream(self.members[reach], f"tcp://{host}:5558", "cpu")
        else:
            self.add_member(name, host, block_size, reach, "cpu" if reach == "node_pool" else "npu")
        for model in self.models:
            model.pools[name] = naive.Pool(model, host, model.workers.get(reach, reach))

    def leave(self, name):
        if name in self.members:
            self.index.remove_member(self.members.pop(name))
        else:
            self.index.remove_stream(self.streams[name])
        for model in self.models:
            model.leave(name)

    def send(self, name, batch):
        payload = msgpack.packb(batch)
        self.index.ingest([(self.streams[name], payload)])
        self.index.maintain()
        for model in self.models:
            model.stream(name).ingest(payload)

    def mark(self, name, what):
        self.index.mark(self.streams[name], what)
        for model in self.models:
            model.stream(name).mark(what)

    def save_and_restore(self):
        snapshot, self.index = self.index.save(b"attached"), _core.Index(**self.settings)
        assert self.index.load(snapshot) == (b"attached", True)
        for name, worker in self.cautious.workers.items():
            self.index.mark(self.streams[name], "away" if worker.away else "back")

    def ask(self, fields, named_size):
        prompt = Prompt(*fields)
        matches = self.index.query(MODEL, **prompt._asdict())
        named = self.index.query(MODEL, **prompt._asdict(), block_size=named_size)
        assert {name for name, _ in [*matches, *named]} <= self.cautious.workers.keys()
        assert all(match.matched_tokens or match.shared_end for match in [*matches.values(), *named.values()])
        for name, worker in self.cautious.workers.items():
            answer = as_answer(matches.get((name, 0)))
            self.compare(name, answer, self.cautious.answer(name, prompt), self.generous.answer(name, prompt))
            if not self.expiring:
                self.compare_named(as_answer(named.get((name, 0))), named_size, answer, worker.block_size)

    def compare(self, name, answer, least, most):
        worker = self.cautious.workers[name]
        story = f"{name}: the core gives {answer}\nat least {least}\nat most {most}"
        if self.expiring:
            least = Answer()
        bounds = zip(*(reaches(each, worker.block_size) for each in (least, answer, most)), strict=True)
        assert all(low <= figure <= high for low, figure, high in bounds), story
        if least == most:
            # In a hybrid model it is open whether a copy that lacks another group's state shows in the ends.
            fields = len(answer) if len(worker.groups) < 2 else 2 if self.cautious.segments else 4
            assert answer[:fields] == most[:fields], story
        if most != Answer():
            self.seen["exact" if least == most else "bounded"] += 1
            self.seen.update(field for field, figure in answer._asdict().items() if figure)

    def compare_named(self, named, named_size, answer, size):
        story = f"in blocks of {named_size} the core gives {named}\nin blocks of {size} it gives {answer}"
        end, *ends = (n * size // named_size for n in (answer.matched_tokens // size, *answer[4:7]))
        shared_end = (answer.shared_end or 0) * size // named_size
        assert named.matched_tokens == end * named_size, story
        assert named.shared_end == (shared_end if shared_end > end else None), story
        assert [named.npu_end, named.cpu_end, named.disk_end] == ends or named == Answer(), story
        assert named.npu_blocks == named.npu_end, story
        if not self.cautious.segments:
            assert named.npu_blocks + named.cpu_blocks + named.disk_blocks == end, story

    def leftovers(self):
        self.index.maintain()
        return {
            table: n for status in self.index.model_status() for table, n in status["tables"].items() if n
        }
