"""A deliberately naive model of the matching rules: dictionaries, and everything worked out again per query.

The rules leave a few things open, such as whether a hash stays known after a clear. The model therefore
has two readings. The cautious one gives what must be reported, and the generous one what may be.
"""

import re
from collections import defaultdict
from math import ceil
from typing import NamedTuple

from tests.matching.naive_events import engine_events, pool_events

UNCONFIRMED = 0  # as a number of copies


class Answer(NamedTuple):
    matched_tokens: int = 0
    npu_blocks: int = 0
    cpu_blocks: int = 0
    disk_blocks: int = 0
    npu_end: int = 0
    cpu_end: int = 0
    disk_end: int = 0
    shared_end: int | None = None


class Group(NamedTuple):
    kind: str
    block_size: int
    window: int | None


class Worker:
    def __init__(self, model, host, block_size, sglang=False, count_copies=True, restores_all_groups=False):
        self.model, self.generous, self.host, self.block_size = model, model.generous, host, block_size
        self.sglang, self.count_copies, self.restores_all_groups = sglang, count_copies, restores_all_groups
        self.eagle = False
        self.groups = {}
        self.start_over()

    def start_over(self):
        self.complete, self.away = True, False
        self.held = defaultdict(dict)  # (tier, group) -> hash -> copies
        self.device_links = {}  # hash -> (parent hash or root, content)
        self.lower_links = {}
        self.declared = set()  # by a device store or an announcement, so a pool may join them
        self.mentioned = set()
        self.places = {}

    def place(self, block):
        if isinstance(block, str):
            return block
        if block not in self.places:
            self.places[block] = None
            for links in (self.lower_links, self.device_links):
                if block in links and (above := self.place(links[block][0])):
                    self.places[block] = above + links[block][1]
            if self.generous and not self.places[block] and block in self.model.ever_pooled:
                self.places[block] = self.model.joined.get(block)
        return self.places[block]

    def lineage(self, block):
        """The block and its ancestors, as far as their links are known."""
        while isinstance(block, int):
            yield block
            block = (self.device_links.get(block) or self.lower_links.get(block) or [None])[0]

    def holds(self, block):
        return any(block in held for held in self.held.values())

    def forget(self, blocks):
        for table in (self.device_links, self.lower_links, *self.held.values()):
            for block in blocks:
                table.pop(block, None)
        self.declared -= set(blocks)
        self.places = {}

    def mark(self, what):
        if what == "restarted":
            self.start_over()
        elif what in ("away", "back"):
            self.away = what == "away"
        else:
            self.complete = False
            for held in self.held.values():
                held.update(dict.fromkeys(held, UNCONFIRMED))
            if not self.generous:
                self.forget([block for block in self.mentioned if not self.place(block)])

    def ingest(self, payload):
        by_hash_alone = []
        for event in engine_events(payload):
            if event.type == "AllBlocksCleared":
                self.clear()
            elif event.type == "BlockRemoved":
                self.remove(event)
            elif not self.store(event):
                by_hash_alone += event.block_hashes
            self.mentioned.update(event.block_hashes)
        if not self.generous:
            self.forget([block for block in by_hash_alone if not self.place(block)])

    def clear(self):
        self.complete = True
        for tier, group in list(self.held):
            if tier == "npu" or self.sglang:
                del self.held[tier, group]
        if not self.generous:
            self.forget([block for block in self.mentioned if not self.holds(block)])

    def shelf(self, event):
        return self.held[event.tier, (event.group_idx or 0) if event.tier == "npu" else event.group_idx]

    def remove(self, event):
        held = self.shelf(event)
        for block in event.block_hashes:
            if held.get(block, 0) > 1:
                held[block] -= 1
            else:
                held.pop(block, None)
            if not self.generous and not self.holds(block) and not self.place(block):
                self.forget([block])

    def store(self, event):
        """Returns whether the event said what its blocks are."""
        on_device, group = event.tier == "npu", event.group_idx or 0
        if on_device:
            kind = event.kv_cache_spec_kind or "full_attention"
            self.groups[group] = Group(kind, event.block_size, event.kv_cache_spec_sliding_window)
            self.block_size = min(
                (self.groups[g].block_size for g in self.full_groups()), default=self.block_size
            )
            self.eagle |= event.eagle
        full_attention = event.group_idx not in self.groups or group in self.full_groups()
        if on_device and full_attention and not self.complete and event.parent_block_hash is not None:
            self.confirm(event.parent_block_hash, group)
        describes = full_attention and bool(event.token_ids) and event.block_size == self.block_size
        if describes:
            self.link(event)
        self.model.join()
        if event.tier:
            held = self.shelf(event)
            for block in event.block_hashes:
                held[block] = held.get(block, 0) + 1 if on_device and self.count_copies else 1
        return describes

    def link(self, event):
        parent = event.root() if event.parent_block_hash is None else event.parent_block_hash
        before = {block: self.place(block) for block in event.block_hashes}
        for block, content in zip(event.block_hashes, event.contents(), strict=True):
            placed = before[block] and (block in self.device_links or block in self.lower_links)
            if event.tier == "npu":
                self.device_links[block] = parent, content
            elif not placed and (self.complete or not isinstance(parent, str)):
                self.lower_links[block] = parent, content
            self.model.ever_linked.setdefault(block, (parent, content))
            parent = block
        self.places = {}
        if self.generous or event.tier in ("npu", None):
            self.declared.update(event.block_hashes)
        moved = {block for block, place in before.items() if place and place != self.place(block)}
        if moved and not self.generous:
            self.forget([b for b in self.mentioned if b not in before and moved & set(self.lineage(b))])
            # A hash that nothing holds may have come back for other tokens.
            reused = {block for block in moved if not self.holds(block)}
            for held in self.held.values():
                for block in [block for block in held if reused & set(self.lineage(block))]:
                    del held[block]

    def confirm(self, parent, group):
        held = self.held["npu", group]
        if self.generous:
            self.borrow(parent, self.model.ever_linked)
            # A running request holds its prefix in every full-attention group.
            for held in (self.held["npu", number] for number in self.full_groups()):
                for block in self.lineage(parent):
                    held[block] = held.get(block) or 1
        elif held.get(parent) in (None, UNCONFIRMED):
            unconfirmed = parent in held and self.place(parent)
            for block in self.lineage(parent):
                if held.get(block) or (unconfirmed and block in held):
                    held[block] = 1
            for lender in self.model.workers.values():
                prefix = list(lender.lineage(parent))
                lent = lender.place(parent) and not lender.away and len(lender.groups) == 1
                if lent and all(lender.held["npu", 0].get(b) and b not in self.mentioned for b in prefix):
                    self.borrow(parent, lender.lower_links | lender.device_links)
                    held.update(dict.fromkeys(prefix, 1))

    def borrow(self, parent, links):
        for block in self.lineage(parent):
            if block in links and block not in self.lower_links:
                self.device_links.setdefault(block, links[block])
            self.mentioned.add(block)
        self.places = {}

    def full_groups(self):
        return [number for number, group in self.groups.items() if group.kind == "full_attention"]

    def own(self, tier, group):
        """The places that this worker's own events put on a tier, for one cache group."""
        names = [group]
        if tier != "npu" and (self.restores_all_groups or group in (self.full_groups() or [0])):
            names.append(None)
        blocks = [block for name in names for block, copies in self.held[tier, name].items() if copies]
        return set() if self.away else {self.place(block) for block in blocks}


class Pool:
    def __init__(self, model, host, reach):
        """`reach` is `node_pool`, `central_pool` or the worker whose own registration named the stream."""
        self.model, self.host, self.reach = model, host, reach
        self.held = defaultdict(dict)  # (backend, tier) -> hash -> confirmed
        self.stored_since_restart = []

    def mark(self, what):
        if what == "restarted":
            self.stored_since_restart = []
            for held in self.held.values():
                kept = [block for block in held if self.model.generous or block in self.model.joined]
                held.clear()
                held.update(dict.fromkeys(kept, False))

    def ingest(self, payload):
        for kind, backend, tiers, hashes in pool_events(payload):
            for held in (self.held[backend, tier] for tier in tiers):
                if kind == "stored":
                    held.update(dict.fromkeys(hashes, True))
                    self.stored_since_restart += hashes
                    self.model.join()
                    self.confirm_ancestors(hashes, held)
                else:
                    for block in list(held) if kind == "cleared" else hashes:
                        held.pop(block, None)
        self.model.join()

    def confirm_ancestors(self, hashes, held):
        joined = self.model.joined
        for block in [block for block in held if not held[block] and block in joined]:
            held[block] = any(joined.get(stored, "").startswith(joined[block] + "/") for stored in hashes)

    def audience(self, backend):
        """A host, one worker, or None for shared blocks."""
        if isinstance(self.reach, Worker):
            return self.reach
        if address := re.search(r"\d+\.\d+\.\d+\.\d+", backend):
            return address[0]
        return self.host if self.reach == "node_pool" else None


class Model:
    """One model of one tenant."""

    def __init__(self, generous, segments=False):
        self.generous, self.segments = generous, segments
        self.workers, self.pools = {}, {}
        self.joined = {}  # hash -> place
        self.ever_pooled, self.ever_linked = set(), {}

    def stream(self, name):
        return self.workers.get(name) or self.pools[name]

    def leave(self, name):
        gone = self.workers.pop(name, None) or self.pools.pop(name)
        self.pools = {name: pool for name, pool in self.pools.items() if pool.reach is not gone}
        self.join()

    def join(self):
        if not self.pools:
            self.joined = self.joined if self.generous else {}
            return
        pooled = {block for pool in self.pools.values() for held in pool.held.values() for block in held}
        known = len(self.joined), len(self.ever_pooled)
        self.ever_pooled |= pooled
        if not self.generous:
            self.joined = {block: place for block, place in self.joined.items() if block in pooled}
        for worker in self.workers.values():
            for block in (
                worker.declared if self.generous else worker.declared & pooled
            ) - self.joined.keys():
                if place := worker.place(block):
                    self.joined[block] = place
        if self.generous and known != (len(self.joined), len(self.ever_pooled)):
            for worker in self.workers.values():
                worker.places = {}
            self.join()

    def in_pools(self, tier, audiences):
        places = set()
        for pool in self.pools.values():
            for (backend, pool_tier), held in pool.held.items():
                if pool_tier == tier and pool.audience(backend) in audiences:
                    if self.generous:
                        pool.confirm_ancestors(pool.stored_since_restart, held)
                    places |= {self.joined.get(block) for block, confirmed in held.items() if confirmed}
        return places

    def answer(self, name, prompt):
        worker = self.workers[name]
        if worker.away and not self.generous:
            return Answer()
        places = prompt.places(worker.block_size, worker.eagle)
        near = self.walk(worker, places, [worker, worker.host])
        far = self.walk(worker, places, [worker, worker.host, None]).matched_tokens
        return near._replace(shared_end=far // worker.block_size) if far > near.matched_tokens else near

    def walk(self, worker, places, audiences):
        size = worker.block_size
        groups = worker.groups or {0: Group("full_attention", size, None)}
        full = {number: groups[number].block_size // size for number in worker.full_groups() or [0]}
        pools = {"npu": set(), **{tier: self.in_pools(tier, audiences) for tier in ("cpu", "disk")}}
        on = {(tier, number): worker.own(tier, number) | pools[tier] for tier in pools for number in groups}

        def usable(end, tiers):
            for number, group in groups.items():
                span = group.block_size // size
                needed = list(range(span, end + 1, span))
                if group.kind == "mamba":
                    needed = needed[-1:]
                elif group.kind == "sliding_window":
                    needed = needed[-ceil((group.window - 1) / group.block_size) :]
                if end % span or not all(any(places[k - 1] in on[t, number] for t in tiers) for k in needed):
                    return False
            return True

        def held(tier, position):
            """It is open whether a step needs every full-attention group on that very tier."""
            lasts = {number: position // span * span + span - 1 for number, span in full.items()}
            found = [places[last] in on[tier, number] for number, last in lasts.items() if last < len(places)]
            return any(found) if self.generous else all(found)

        def reach(tier, position):
            while position < len(places) and held(tier, position):
                position += 1
            return position

        npu_end = next(end for end in range(reach("npu", 0), -1, -1) if usable(end, ["npu"]))
        path = ["npu"] * npu_end
        while reach("cpu", len(path)) > len(path) or reach("disk", len(path)) > len(path):
            for tier in ("cpu", "disk"):
                path += [tier] * (reach(tier, len(path)) - len(path))
        while len(path) > npu_end and not usable(len(path), pools):
            path.pop()

        counts, ends = [], []
        for tier in ("cpu", "disk"):
            steps = [position + 1 for position, step in enumerate(path) if step == tier]
            counts.append(max(len(steps), reach(tier, 0)) if self.segments else len(steps))
            ends.append(max([*steps, reach(tier, 0)]))
        return Answer(len(path) * size, npu_end, *counts, npu_end, *ends)
