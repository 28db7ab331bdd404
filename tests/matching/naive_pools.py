"""What the pools' events mean, for the naive model."""

import re
from collections import defaultdict

from tests.matching.naive_events import pool_events
from tests.matching.naive_worker import FULL, Worker


class Backend:
    def __init__(self, audience):
        self.audience = audience  # a host, one worker, or None for shared blocks
        self.from_start = self.names_groups = False
        self.held = defaultdict(dict)  # (tier, group) -> hash -> confirmed
        self.pending = set()  # (hash, tier, group)
        self.placed, self.evicted = {}, set()

    def own(self, tier):
        shown = [(group, held) for (on, group), held in self.held.items() if on == tier]
        return {(self.placed[block].place, group) for group, held in shown for block in held if held[block]}

    def remove(self, tier, group, blocks):
        def is_removed(block, on, of):
            return block in blocks and on == tier and (None in (of, group) or of == group)

        self.pending = {wait for wait in self.pending if not is_removed(*wait)}
        for key, held in self.held.items():
            for block in [block for block in held if is_removed(block, *key)]:
                del held[block]
                self.evicted.add(block)

    def clear(self, tiers):
        """What an earlier clear left known is forgotten."""
        kept = self.evicted.union(*self.held.values())
        self.placed = {block: at for block, at in self.placed.items() if block in kept}
        self.pending = {wait for wait in self.pending if wait[1] not in tiers}
        for key in [key for key in self.held if key[0] in tiers]:
            del self.held[key]


class PoolStream:
    def __init__(self, pools, host, reach):
        """`reach` is `node_pool`, `central_pool` or the worker whose own registration named the stream."""
        self.pools, self.host, self.reach, self.backends = pools, host, reach, {}

    def audience(self, label):
        if isinstance(self.reach, Worker):
            return self.reach
        if address := re.search(r"\d+\.\d+\.\d+\.\d+", label):
            return address[0]
        return self.host if self.reach == "node_pool" else None

    def mark(self, what):
        if what == "restarted":
            for backend in self.backends.values():
                backend.pending.clear()
                for held in backend.held.values():
                    held.update(dict.fromkeys(held, False))

    def ingest(self, payload):
        for event in pool_events(payload):
            backend = self.backends.get(event.backend)
            if event.kind == "stored":
                backend = self.backends.setdefault(event.backend, Backend(self.audience(event.backend)))
                backend.from_start |= event.from_start
                backend.names_groups |= event.group is not None
                backend.pending |= {(block, event.tiers[0], event.group) for block in event.hashes}
                self.pools.join()
            elif backend and event.kind == "cleared":
                backend.clear(event.tiers)
            elif backend:
                backend.remove(event.tiers[0], event.group, event.hashes)
                for block in event.hashes if event.group is None else ():
                    self.pools.announced.pop(block, None)


class Pools:
    def __init__(self, model):
        self.model, self.streams = model, {}
        self.announced = defaultdict(set)  # hash -> groups
        self.sparse_groups = set()

    def add(self, name, host, reach):
        self.streams[name] = PoolStream(self, host, reach)

    def leave(self, name, worker):
        self.streams = {key: s for key, s in self.streams.items() if key != name and s.reach is not worker}

    def backends(self):
        return [backend for stream in self.streams.values() for backend in stream.backends.values()]

    def known(self, block):
        return next((backend.placed[block] for backend in self.backends() if block in backend.placed), None)

    def announce(self, blocks, group):
        self.join()
        for block in blocks:
            self.announced[block].add(group)
            for backend in (backend for backend in self.backends() if not backend.names_groups):
                for (tier, of), held in list(backend.held.items()):
                    if block in held:
                        named = backend.held[tier, group]
                        named[block] = (held.pop(block) if of is None else held[block]) or named.get(
                            block, False
                        )

    def join(self):
        for worker in self.model.workers.values():
            self.sparse_groups |= {number for number, group in worker.groups.items() if group.kind != FULL}
        for backend in self.backends():
            for block, tier, group in list(backend.pending):
                if known := self.model.known(block):
                    backend.pending.remove((block, tier, group))
                    backend.placed[block] = known
                    for each in (group is None and self.announced.get(block)) or [group]:
                        backend.held[tier, each][block] = True
                    self.confirm_ancestors(backend, known.place)

    def confirm_ancestors(self, backend, place):
        for (_, group), held in backend.held.items():
            for block in [block for block in held if not held[block] and group not in self.sparse_groups]:
                held[block] = place.startswith(backend.placed[block].place + "/")
