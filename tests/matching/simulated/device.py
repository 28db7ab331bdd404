"""A simulated engine's device cache, which works as vLLM's does and shares nothing with the index.

It has a fixed number of physical blocks for all its cache groups, frees them least recently used first, and
may hold several copies of one hash. Positions here count tokens.
"""

import hashlib
from collections import Counter
from math import ceil, lcm
from typing import NamedTuple


class Group(NamedTuple):
    kind: str
    size: int
    window: int | None = None

    def needs(self, end, step=None, slack=1):
        """The ends of the blocks, of `step` tokens, that it needs to resume at `end`."""
        ends = range(step or self.size, end + 1, step or self.size)
        if self.kind == "full_attention":
            return ends
        return ends[-1:] if self.kind == "mamba" else ends[-ceil((self.window - slack) / ends.step) :]


class Request:
    def __init__(self, tokens, salt, lookahead):
        self.tokens, self.salt, self.lookahead = list(tokens), salt, lookahead

    @property
    def hashed(self):
        """No block has a hash before the tokens after it are known."""
        return len(self.tokens) - self.lookahead

    def hash(self, end):
        text = repr((self.salt, end, self.tokens[: end + self.lookahead])).encode()
        return (
            int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) if 0 < end <= self.hashed else None
        )

    def stored(self, start, stop, size, ends=None, **fields):
        ends = range(start + size, stop + 1, size) if ends is None else ends
        event = {
            "type": "BlockStored",
            "block_hashes": [self.hash(end) for end in ends],
            "parent_block_hash": self.hash(start),
            "token_ids": self.tokens[start:stop],
            "block_size": size,
        }
        if self.lookahead:
            event["lookahead_token_ids"] = [self.tokens[end : end + self.lookahead] for end in ends]
        if self.salt and fields.get("medium") == "GPU":
            event["extra_keys"] = [[self.salt] if end == size else None for end in ends]
        return event | fields


class Device:
    """With a `unit`, hits may end inside a block. `sparse` keeps a window only at a prompt's end."""

    def __init__(self, groups, capacity, unit=None, gives_back=False, sparse=True):
        self.groups, self.capacity, self.unit = groups, capacity, unit
        self.gives_back, self.sparse = gives_back, sparse
        self.alignment = lcm(*(group.size for group in groups))
        self.blocks = []  # (group number, hash) of each physical block; the next to be evicted comes first
        self.copies = Counter()
        self.events = []

    def has(self, number, request, end):
        return self.copies[number, request.hash(end)] > 0

    def serves(self, number, request, end):
        group = self.groups[number]
        if group.kind == "mamba":
            return self.has(number, request, end)
        after = [end + group.size] if self.gives_back else []
        # Attention serves a position inside a block if it has that block, whole or up to a tail.
        farthest = min(end - end % group.size + group.size, len(request.tokens) - 1)
        inside = not end % group.size or any(
            self.has(number, request, at) for at in range(end, farthest + 1, self.unit)
        )
        return inside and all(self.has(number, request, at) for at in [*group.needs(end), *after])

    def hit(self, request):
        step, limit = self.unit or self.alignment, len(request.tokens) - 1
        limit -= self.alignment * (self.gives_back and len(self.groups) == 1)
        ends = range(limit - limit % step, 0, -step)
        return next(
            (end for end in ends if all(self.serves(n, request, end) for n in range(len(self.groups)))), 0
        )

    def touch(self, request):
        """The request's blocks become the last to be evicted, those near its end first."""
        order = {request.hash(end): -end for end in range(1, request.hashed + 1)}
        self.blocks.sort(key=lambda block: (block[1] in order, order.get(block[1], 0)))

    def announce(self, number, request, start, stop, size, ends=None):
        group = self.groups[number]
        fields = {"kv_cache_spec_kind": group.kind, "kv_cache_spec_sliding_window": group.window}
        self.events.append(request.stored(start, stop, size, ends, medium="GPU", group_idx=number, **fields))

    def report(self, request, hit):
        """A full report lists every block up to the hit, whether it is held or not."""
        for number, group in enumerate(self.groups):
            if 0 < (stop := ceil(hit / group.size) * group.size) <= request.hashed:
                self.announce(number, request, 0, stop, group.size)

    def compute(self, request, start, stop, resumed_at):
        """Caches the whole blocks between two positions. Sparse groups keep what serves `resumed_at`."""
        start, stop = (at - at % self.alignment for at in (start, min(stop, request.hashed)))
        for number, group in enumerate(self.groups if start < stop else []):
            ends = range(start + group.size, stop + 1, group.size)
            if group.kind == "mamba" or (group.window and self.sparse):
                kept = {end for at in resumed_at for end in group.needs(at - at % self.alignment)}
                ends = [end for end in ends if end in kept]
            self.allocate(number, request, ends)
            self.announce(number, request, start, stop, group.size, ends)

    def cache_tail(self, request, hit):
        end = min(len(request.tokens) - 1, request.hashed) // self.unit * self.unit
        for number in range(len(self.groups) if end > hit and end % self.alignment else 0):
            self.allocate(number, request, [end])
            self.announce(number, request, end - self.unit, end, self.unit)

    def allocate(self, number, request, ends):
        in_use = {request.hash(end) for end in range(1, request.hashed + 1)}
        for end in ends:
            if len(self.blocks) >= self.capacity:
                # A running request keeps one copy of each of its blocks.
                free = (b for b in self.blocks if b[1] not in in_use or self.copies[b] > 1)
                group, victim = next(free)
                self.blocks.remove((group, victim))
                self.copies[group, victim] -= 1
                self.events.append(
                    {"type": "BlockRemoved", "block_hashes": [victim], "medium": "GPU", "group_idx": group}
                )
            self.blocks.append((number, request.hash(end)))
            self.copies[self.blocks[-1]] += 1

    def clear(self):
        self.blocks, self.copies = [], Counter()
        self.events.append({"type": "AllBlocksCleared"})
