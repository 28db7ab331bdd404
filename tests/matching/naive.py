"""A deliberately naive model of docs/matching.md: dictionaries, and everything worked out again per query.

It gives one answer, and the core must give the same. It covers the bookkeeping, under events that no engine
would send: waiting, copies, gaps, clears and pools. It knows no lifetimes, tails, chunks or finer groups; the
simulated engines and the recordings check those.
"""

from math import ceil
from typing import NamedTuple

from tests.matching.naive_pools import Pools
from tests.matching.naive_worker import FULL, Group

LOWER = ("cpu", "disk")


class Answer(NamedTuple):
    matched_tokens: int = 0
    npu_blocks: int = 0
    cpu_blocks: int = 0
    disk_blocks: int = 0
    npu_end: int = 0
    cpu_end: int = 0
    disk_end: int = 0
    shared_end: int | None = None


class Lookup:
    """One search of a prompt's `places`, in the blocks that `held(tier)` gives as (place, group) pairs."""

    def __init__(self, worker, places, held, tiers, start=0, slack=1, gives_back=None):
        self.worker, self.places, self.tiers, self.start, self.slack = worker, places, tiers, start, slack
        self.gives_back = worker.gives_back if gives_back is None else gives_back
        self.groups = worker.groups or {0: Group(FULL, worker.block_size, None)}
        self.held = {tier: held(tier) for tier in tiers}

    def has(self, position, number, tiers):
        """Whether a group has the block that ends at this position."""
        if position > len(self.places):
            return False
        takes_unnamed = self.groups[number].kind == FULL or self.worker.restores_all_groups
        names = [number, None] if takes_unnamed else [number]
        return any((self.places[position - 1], name) in self.held[tier] for tier in tiers for name in names)

    def is_main(self, group):
        return group.kind == FULL and group.block_size == self.worker.block_size

    def reach(self, tier, position):
        main = [number for number, group in self.groups.items() if self.is_main(group)]
        while all(self.has(position + 1, number, [tier]) for number in main):
            position += 1
        return position

    def serves(self, end, number, group):
        span = group.block_size // self.worker.block_size
        needed = list(range(span, end + 1, span))
        if group.kind == "mamba":
            needed = needed[-1:]
        elif group.kind == "sliding_window":
            needed = needed[-ceil((group.window - self.slack) / group.block_size) :]
        if self.gives_back and group.kind != "mamba":
            needed.append(end + span)
        return end % span == 0 and all(self.has(at, number, self.tiers) for at in needed if at > self.start)

    def steps(self):
        """The tier of each block up to the hit; None for those before the start."""
        steps = [None] * self.start
        while any(self.reach(tier, len(steps)) > len(steps) for tier in self.tiers):
            for tier in self.tiers:
                steps += [tier] * (self.reach(tier, len(steps)) - len(steps))
        others = [item for item in self.groups.items() if not self.is_main(item[1])]
        ends = range(len(steps) - self.gives_back, self.start, -1)
        return steps[: next((end for end in ends if all(self.serves(end, *g) for g in others)), self.start)]


class Model:
    """One model of one tenant."""

    def __init__(self, segments=False):
        self.segments, self.workers, self.pools = segments, {}, Pools(self)

    def stream(self, name):
        return self.workers.get(name) or self.pools.streams[name]

    def leave(self, name):
        self.pools.leave(name, self.workers.pop(name, None))

    def known(self, block):
        """Where any worker or pool has placed this hash."""
        owners = [*self.workers.values(), *self.pools.backends()]
        return next((owner.placed[block] for owner in owners if block in owner.placed), None)

    def device_hit(self, worker, places, gives_back=None):
        return len(Lookup(worker, places, worker.own, ["npu"], gives_back=gives_back).steps())

    def pool_lookup(self, worker, places, device, audiences):
        backends = [backend for backend in self.pools.backends() if backend.audience in audiences]
        if any(backend.from_start for backend in backends):
            return Lookup(worker, places, lambda tier: set().union(*(b.own(tier) for b in backends)), LOWER)
        slack = worker.window_slack if any(map(worker.own, LOWER)) else 1

        def held(tier):
            return worker.own(tier).union(*(backend.own(tier) for backend in backends))

        return Lookup(worker, places, held, LOWER, device, slack)

    def answer(self, name, prompt):
        worker = self.workers[name]
        places = prompt.places(worker.block_size, worker.eagle)
        device = self.device_hit(worker, places)
        lookups = [
            self.pool_lookup(worker, places, device, [worker, worker.host]),
            Lookup(worker, places, worker.own, LOWER, device, worker.window_slack),
        ]
        steps = ["npu"] * device + max((lookup.steps() for lookup in lookups), key=len)[device:]
        counts, ends = [], []
        for tier in LOWER:
            taken = [position for position, step in enumerate(steps, 1) if step == tier]
            from_start = min(max(lookup.reach(tier, 0) for lookup in lookups), len(steps))
            counts.append(max(len(taken), from_start) if self.segments else len(taken))
            ends.append(max([*taken, from_start]))
        far = len(self.pool_lookup(worker, places, device, [worker, worker.host, None]).steps())
        shared_end = far if far > len(steps) else None
        return Answer(len(steps) * worker.block_size, device, *counts, device, *ends, shared_end)
