"""What one worker's events mean, for the naive model."""

from collections import Counter, defaultdict
from itertools import accumulate, groupby
from math import ceil
from typing import NamedTuple

from tests.matching.naive_events import engine_events

FULL = "full_attention"
SURE, LOST = 0, "lost batches"  # as doubts; any other is the number of clears that blocks may have outlived


class Group(NamedTuple):
    kind: str
    block_size: int
    window: int | None


class Placed(NamedTuple):
    parent: int | None
    place: str


class Edge(NamedTuple):
    parent: int
    content: str
    firm: bool


class Worker:
    def __init__(
        self,
        model,
        host,
        block_size,
        sglang=False,
        count_copies=True,
        restores_all_groups=False,
        older_drafter=False,
    ):
        self.model, self.host, self.block_size, self.older_drafter = model, host, block_size, older_drafter
        self.sglang, self.count_copies, self.restores_all_groups = sglang, count_copies, restores_all_groups
        self.start_over()

    def start_over(self):
        self.complete, self.away, self.eagle, self.full_reports = True, False, False, False
        self.groups, self.window_slack = {}, 1
        self.held = defaultdict(Counter)  # (tier, group, doubt) -> hash -> copies, placed or waiting
        self.placed, self.edges = {}, {}
        self.evicted, self.announced, self.cleared = set(), set(), set()

    @property
    def gives_back(self):
        return self.older_drafter and not self.eagle

    def full_groups(self):
        return [number for number, group in self.groups.items() if group.kind == FULL] or [0]

    def holds(self, block):
        return any(block in held for held in self.held.values())

    def is_on_device(self, block, group):
        return block in self.placed and block in self.held["npu", group, SURE]

    def own(self, tier):
        shown = [
            (group, held) for (on, group, doubt), held in self.held.items() if (on, doubt) == (tier, SURE)
        ]
        pairs = {(self.placed[b].place, group) for group, held in shown for b in held if b in self.placed}
        return set() if self.away else pairs

    def mark(self, what):
        if what == "restarted":
            self.start_over()
        elif what in ("away", "back"):
            self.away = what == "away"
        else:
            self.complete = False
            self.doubt(lambda tier, doubt: LOST)

    def doubt(self, change):
        """`change` gives the blocks of a tier their new doubt, or None to drop them. Returns those."""
        before, self.held, dropped = self.held, defaultdict(Counter), set()
        for (tier, group, doubt), held in before.items():
            if (new := change(tier, doubt)) is None:
                dropped |= held.keys() & self.placed.keys()
            else:
                self.held[tier, group, new] |= held if new == doubt else Counter(held.keys())
        return dropped

    def ingest(self, payload):
        events, just_cleared, repeats = list(engine_events(payload)), False, []
        for event in events:
            if event.type == "BlockStored" and event.tier == "npu":
                kind = (
                    event.kv_cache_spec_kind
                    if event.kv_cache_spec_kind in ("mamba", "sliding_window")
                    else FULL
                )
                self.groups[event.group] = Group(kind, event.block_size, event.kv_cache_spec_sliding_window)
                self.eagle |= event.eagle
        if self.groups:
            self.block_size = min(self.groups[number].block_size for number in self.full_groups())
        for (kind, tier, group), alike in groupby(events, lambda e: (e.type, e.tier, e.group)):
            if kind == "BlockRemoved":
                self.remove(tier, group, [b for event in alike for b in event.block_hashes], just_cleared)
            elif kind == "AllBlocksCleared":
                self.clear()
                just_cleared = True
            else:
                for event in alike:
                    if event.tier != "npu":
                        self.store_below(event)
                        continue
                    if not any(event is part for part in repeats):
                        following = next(events[at:] for at, other in enumerate(events) if other is event)
                        repeats = self.repeat_in(following[: len(self.groups)])
                    self.store_on_device(event, is_repeat=bool(repeats))
        self.model.pools.join()

    def clear(self):
        def after(tier, doubt):
            if tier == "npu" or self.sglang or doubt == 3:
                return None
            return doubt if doubt == LOST else doubt + 1

        self.complete = True
        self.cleared = self.doubt(after) or self.cleared
        kept = self.evicted | self.announced | self.cleared
        self.placed = {block: at for block, at in self.placed.items() if block in kept or self.holds(block)}

    def clears_since(self, tier, group, blocks):
        """The fewest since any of the blocks was stored there."""
        return min(
            (
                0 if doubt == LOST else doubt
                for (on, of, doubt), held in self.held.items()
                if on == tier and (None in (of, group) or of == group)
                if any(block in held and block in self.placed for block in blocks)
            ),
            default=0,
        )

    def remove(self, tier, group, blocks, just_cleared):
        if tier != "npu" and not just_cleared and (outlived := self.clears_since(tier, group, blocks)):
            self.doubt(lambda on, doubt: max(doubt - outlived, 0) if on == tier and doubt != LOST else doubt)
        unnamed = {None, *self.full_groups()}
        for (on, of, _), held in self.held.items():
            if on == tier and (of == group or (None in (of, group) and {of, group} <= unnamed)):
                for block in blocks:
                    if held[block] == 1 and block in self.placed:
                        self.evicted.add(block)
                    held.subtract([block])
                    if held[block] <= 0:
                        del held[block]

    def repeat_in(self, parts):
        """The stores, if they may be a full report's."""
        is_each_group = [part.group for part in parts] == sorted(self.groups)
        if not is_each_group or not all(
            part.tier == "npu" and part.is_dense and part.parent_block_hash is None and not part.as_array
            for part in parts
        ):
            return []
        main = next(p for p in parts if p.group in self.full_groups() and p.block_size == self.block_size)
        first, last, count = main.block_hashes[0], main.block_hashes[-1], len(main.block_hashes)
        if self.full_reports or count < 2 + self.gives_back:
            return parts if self.full_reports else []
        if self.is_on_device(first, main.group) and self.is_on_device(last, main.group):
            root, *contents = self.placed[last].place.split("/")
            places = list(accumulate(contents, "{}/{}".format, initial=root))[1:]
            self.full_reports = self.model.device_hit(self, places, gives_back=False) == count
        if self.full_reports:
            for held in self.held.values():
                for block in held:
                    if block in self.placed and self.placed[block].parent is None:
                        held[block] = 1
        return parts if self.full_reports or not (self.complete or self.gives_back) else []

    def store_on_device(self, event, is_repeat):
        group, blocks = self.groups[event.group], event.block_hashes
        if (
            group.kind == FULL
            and event.parent_block_hash is not None
            and (self.full_reports or not self.complete)
        ):
            self.confirm(event.parent_block_hash, event.group, is_prefill=len(blocks) > 1)
        if is_repeat and group.kind != FULL:
            blocks = blocks[-ceil((group.window - 1) / group.block_size) if group.window else -1 :]
        elif event.is_dense and event.block_size == self.block_size:
            self.describe(event, firm=True)
        held = self.held["npu", event.group, SURE]
        for block in blocks:
            held[block] = held[block] + 1 if self.count_copies and not is_repeat else held[block] or 1

    def store_below(self, event):
        tier, blocks = event.tier, event.block_hashes
        if tier == "cpu":
            self.window_slack = int(event.group is None and event.is_dense)
        if tier and (since := self.clears_since(tier, event.group, blocks[-1:])):
            self.cleared |= self.doubt(lambda on, d: None if on == tier and d != LOST and d >= since else d)
        if not tier:  # an announcement may build on what the pools know
            for block in blocks:
                if block not in self.placed and (known := self.model.pools.known(block)):
                    self.place(block, known)
        if event.is_dense:
            self.describe(event, firm=False)
        if tier:
            self.held[tier, event.group, SURE] |= Counter(blocks)
        else:
            self.announced.update(blocks)
            if event.group is not None and len(self.groups) > 1:
                self.model.pools.announce(blocks, event.group)
        self.attach()

    def describe(self, event, firm):
        """Places the event's blocks, or has them wait."""
        parent = event.parent_block_hash
        if parent is None:
            above = event.root() if firm or self.complete else None
        else:
            known = self.placed.get(parent) or (not event.tier and self.model.pools.known(parent))
            above = known.place if known else None
        for block, content in zip(event.block_hashes, event.contents(), strict=True):
            if (known := self.placed.get(block)) and firm:
                fits = known.parent == parent and known.place.endswith(content)
                if not (known.place == above + content if above else fits):
                    self.displace(block)
            edge = self.edges.get(block)
            if block in self.placed:
                pass
            elif above and (firm or not (edge and edge.firm)):
                self.place(block, Placed(parent, above + content))
            elif parent is not None and (firm or not edge):
                self.edges[block] = Edge(parent, content, firm)
            if block not in self.placed:
                self.attach()
            parent, above = block, self.placed[block].place if block in self.placed else None
        self.attach()

    def place(self, block, at):
        if self.edges.pop(block, None) and not self.holds(block) and block not in self.announced:
            self.evicted.add(block)
        self.placed[block] = at

    def attach(self):
        while ready := [(block, edge) for block, edge in self.edges.items() if edge.parent in self.placed]:
            for block, edge in ready:
                self.place(block, Placed(edge.parent, self.placed[edge.parent].place + edge.content))

    def displace(self, block):
        """A device store has given a known hash another place."""
        moved = [block]
        if not any(block in held for (tier, *_), held in self.held.items() if tier == "npu"):
            for parent in moved:
                below = self.placed[parent].place + "/"
                moved += [
                    b for b, at in self.placed.items() if at.parent == parent and at.place.startswith(below)
                ]
            if self.holds(block) or block in self.announced:  # a lower tier had only misplaced them
                for each in moved[1:]:
                    parent, place = self.placed[each]
                    self.edges[each] = Edge(parent, place[place.rindex("/") :], firm=False)
                self.forget(moved)
                return
        for held in self.held.values():
            for each in moved:
                del held[each]
        self.announced -= set(moved)
        self.forget(moved)

    def forget(self, blocks):
        self.placed = {block: at for block, at in self.placed.items() if block not in blocks}
        self.evicted -= set(blocks)
        self.cleared -= set(blocks)

    def confirm(self, parent, group, is_prefill):
        if parent in self.placed:
            look_up, groups = self.placed.get, [group]
            if not is_prefill and self.is_on_device(parent, group):
                return
        elif self.model.known(parent) and not self.complete:
            look_up, groups = self.model.known, self.full_groups()
        else:
            return
        chain, block = {}, parent
        while known := look_up(block):
            chain[block], block = known, known.parent
        for block, known in chain.items():
            self.place(block, known)
        self.attach()
        for number in groups:
            span = self.groups[number].block_size // self.block_size
            ends = Counter(block for block, known in chain.items() if known.place.count("/") % span == 0)
            self.held["npu", number, SURE] |= ends
            self.held["npu", number, LOST] -= ends
