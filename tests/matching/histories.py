"""Seeded random histories of a small fleet, as steps for a `Trial`."""

import hashlib
import random
from dataclasses import dataclass, field
from itertools import groupby

from tests.matching.naive_events import ARRAY_FIELDS, Prompt, low_64_bits

HOSTS = ["127.0.0.2", "127.0.0.3"]
BACKENDS = [*HOSTS, "127.0.0.2:9000", "tcp://127.0.0.3:9000", "127.0.0.9", "store-a", ""]
KEY_FORMS = [None, None, "m@head_or_tp_rank:0@group:{}@{}", "m@tp_rank:0@group:{}@{}"]
OWN_MEDIA = {"cpu": ["CPU", "CPU_PINNED"], "disk": ["STORAGE", "DISK"]}
# (kind, block size in base blocks, window in base blocks)
FULL = ("full_attention", 1, None)
OTHER_GROUPS = [
    ("sliding_window", 1, 1),
    ("sliding_window", 1, 3),
    ("mamba", 1, None),
    ("mamba", 2, None),
    ("full_attention", 1, None),
    ("full_attention", 4, None),
]


@dataclass
class Engine:
    """How one worker spells its events."""

    name: str
    size: int
    hashing: str
    groups: list
    sglang: bool
    eagle: bool
    arrays: bool
    names_groups: bool
    lower_hashing: str | None
    past: list = field(default_factory=list)

    def digests(self, prompt, hashing=None):
        hashing = hashing or self.hashing
        places = prompt.places(self.size, self.eagle)
        if hashing == "colliding":  # the names that the others give to the prompt with tokens 1 and 2 swapped
            hashing, places = "common", [place.translate(str.maketrans("12", "21")) for place in places]
        return [hashlib.sha256((hashing + place).encode()).digest() for place in places]


class History:
    """`features` is any of: colliding, tiers, relabelling, pools, groups, faults."""

    def __init__(self, seed, features, trial):
        self.random, self.features, self.trial = random.Random(seed), features, trial
        self.size = self.random.choice([1, 2, 2, 4])
        self.length = self.random.choice([4, 8, 8, 16, 150])
        self.prompts, self.engines, self.names = [], {}, iter(range(10**6))
        self.steps = []
        self.key_form = self.random.choice(KEY_FORMS)
        for _ in range(self.random.randint(2, 8)):
            self.prompts.append(self.new_prompt())

    def do(self, *step):
        self.steps.append(step)
        self.trial.run([step])

    def chance(self, probability, feature=None):
        return (feature is None or feature in self.features) and self.random.random() < probability

    def play(self, steps):
        for _ in range(self.random.randint(1, 4)):
            self.add_worker()
        moves = {self.store_on_device: 8, self.remove: 6, self.clear: 0.3, self.turn_over: 0.2}
        moves[lambda: self.do("save_and_restore")] = 0.3
        if "tiers" in self.features:
            moves[self.store_below] = 8
        if "pools" in self.features:
            moves |= {self.announce: 3, self.pool_event: 12, self.replace_pool: 0.2}
            for _ in range(3):
                self.add_pool()
        if "faults" in self.features:
            moves[self.fault] = 1.5
        if "relabelling" in self.features:
            del moves[self.clear]
        for _ in range(steps):
            self.random.choices(list(moves), moves.values())[0]()
            self.ask(self.random.choice(self.prompts))
        for prompt in self.prompts:
            self.ask(prompt)

    def new_prompt(self):
        choice, tokens = self.random.choice, []
        prompt = Prompt([])
        if self.prompts and self.chance(0.85):
            prompt = choice(self.prompts)
            tokens = prompt.token_ids[: self.random.randint(0, len(prompt.token_ids))]
        while (
            len(tokens) <= self.size * self.random.randint(self.length // 2, self.length)
            or len(tokens) < 9 * self.size // 2
        ):
            tokens += self.random.choices([1, 2, 300, 70000], k=self.size * self.length // 4 + 1)
        if self.chance(0.5 if "relabelling" in self.features else 0.2):
            prompt = Prompt([], choice([None, "x", "y"]), choice([None, "x", "s"]))
        if self.chance(0.15):
            item = {
                "id": choice(["cat", "dog"]),
                "offset": choice(range(len(tokens))),
                "length": choice([1, 5]),
            }
            prompt = prompt._replace(media=[item])
        media = [item for item in prompt.media or [] if item["offset"] + item["length"] <= len(tokens)]
        return prompt._replace(token_ids=tokens, media=media or None)

    def ask(self, prompt):
        if self.chance(0.2):
            prompt = prompt._replace(
                token_ids=prompt.token_ids[: self.random.randint(0, len(prompt.token_ids))]
            )
        if self.chance(0.2):
            prompt = prompt._replace(**{self.random.choice(["lora_name", "cache_salt", "media"]): None})
        self.do("ask", tuple(prompt), self.random.choice([1, 2, 3, 4, 8]))

    def new_hashing(self):
        if self.chance(0.3, "colliding"):
            return "colliding"
        return "common" if self.chance(0.7) else f"own-{next(self.names)}"

    def add_worker(self):
        groups = [
            FULL,
            *self.random.sample(OTHER_GROUPS, self.random.randint(1, 2) * self.chance(0.8, "groups")),
        ]
        self.random.shuffle(groups)
        plain = len(groups) == 1
        sglang = plain and self.chance(0.3)
        engine = Engine(
            name=f"worker-{next(self.names)}",
            size=self.size * (2 if self.chance(0.15) else 1),
            hashing=self.new_hashing(),
            groups=groups,
            sglang=sglang,
            eagle=sglang and self.chance(0.4),
            arrays=not sglang and self.chance(0.4),
            names_groups=not sglang and self.chance(0.5),
            lower_hashing=f"lower-{next(self.names)}" if plain and self.chance(0.2) else None,
        )
        self.engines[engine.name] = engine
        options = {
            "sglang": sglang,
            "count_copies": self.chance(0.8),
            "restores_all_groups": self.chance(0.4),
            "older_drafter": self.chance(0.15),
        }
        registered = engine.size * 2 if plain and self.chance(0.2) else engine.size
        self.do("add_worker", engine.name, self.random.choice(HOSTS), registered, options)
        self.introduce(engine)

    def introduce(self, engine):
        """An engine's first request shows its block size, its groups, and that it offloads single blocks."""
        prompt = Prompt([9] * (4 * engine.size + 1))
        self.send(engine, self.device_events(engine, prompt, 0, 4))
        if "tiers" in self.features:
            self.send(engine, [self.stored(engine, prompt, 0, 1, "CPU")])

    def add_pool(self):
        taken = [pool.reach for pool in self.trial.model.pools.streams.values()]
        free = [name for name, worker in self.trial.model.workers.items() if worker not in taken]
        reach = self.random.choice(["central_pool", "central_pool", "node_pool", *free[:1]])
        self.do("add_pool", f"pool-{next(self.names)}", self.random.choice(HOSTS), self.size, reach)

    def replace_pool(self):
        self.do("leave", self.pick_pool())
        self.add_pool()

    def turn_over(self):
        leaving = self.pick_engine()
        self.add_worker()
        self.do("leave", self.engines.pop(leaving.name).name)

    def pick_engine(self):
        return self.random.choice(list(self.engines.values()))

    def pick_pool(self):
        if not self.trial.model.pools.streams:
            self.add_pool()
        return self.random.choice(list(self.trial.model.pools.streams))

    def pick_range(self, engine):
        """Part of a prompt: from the root, on from an earlier part, or anywhere."""
        prompt = self.random.choice(self.prompts)
        start = self.random.choice([0, 0, self.random.randrange(self.length)])
        if engine.past and self.chance(0.5):
            prompt, start = self.random.choice(engine.past[-4:])
        blocks = len(prompt.places(engine.size, engine.eagle))
        start %= blocks
        stop = self.random.choice([start + 1, blocks, self.random.randint(start + 1, blocks)])
        engine.past.append((prompt, stop))
        return prompt, start, stop

    def spell(self, digest):
        number = low_64_bits(digest)
        return self.random.choice([number, number, number - 2**64 * (number >> 63), digest, digest.hex()])

    def stored(self, engine, prompt, start, stop, medium, hashing=None, span=1):
        size, tokens = engine.size, prompt.token_ids
        digests = engine.digests(prompt, hashing)
        positions = range(start * size, stop * size)
        extra_keys = []
        for first in range(start * size, stop * size, size * span):
            keys = [prompt.lora_name] if prompt.lora_name else []
            keys += [
                [item["id"], item["offset"] - first] for item in prompt.media_in(first, first + size * span)
            ]
            keys += [prompt.cache_salt] if prompt.cache_salt and first == 0 and not engine.sglang else []
            extra_keys.append(keys or None)
        return {
            "type": "BlockStored",
            "block_hashes": [self.spell(digest) for digest in digests[start + span - 1 : stop : span]],
            "parent_block_hash": self.spell(digests[start - 1]) if start else None,
            "token_ids": [tokens[i : i + 2] if engine.eagle else tokens[i] for i in positions],
            "block_size": size * span,
            "medium": medium,
            "lora_name": prompt.lora_name,
            "extra_keys": extra_keys,
        } | ({"cache_salt": prompt.cache_salt} if engine.sglang else {})

    def device_events(self, engine, prompt, start, stop):
        events = []
        for number, (kind, span, window) in enumerate(engine.groups):
            first, last = start // span * span, stop // span * span
            if first == last:
                continue
            event = self.stored(engine, prompt, first, last, "GPU", span=span)
            if not engine.sglang:
                event |= {"group_idx": number, "kv_cache_spec_kind": kind}
            if window:
                event["kv_cache_spec_sliding_window"] = max(2, window * engine.size)
            if kind != "full_attention":
                kept = [self.chance(0.7) for _ in event["block_hashes"]]
                for key in ("block_hashes", "extra_keys"):
                    event[key] = [value for value, keep in zip(event[key], kept, strict=True) if keep]
            events.append(event)
        return events

    def send(self, engine, events):
        if engine.arrays:
            events = [[event["type"], *map(event.get, ARRAY_FIELDS[event["type"]])] for event in events]
        self.do("send", engine.name, [1.5, events, self.random.choice([None, 0, 3])])

    def store_on_device(self):
        engine = self.pick_engine()
        self.send(engine, self.device_events(engine, *self.pick_range(engine)))

    def lower_event(self, engine, medium, hashing):
        prompt, start, stop = self.pick_range(engine)
        event = self.stored(engine, prompt, start, stop, medium, hashing)
        worker = self.trial.model.workers[engine.name]
        placed = all(low_64_bits(block) in worker.placed for block in event["block_hashes"])
        misleading = "relabelling" in self.features
        if self.trial.expiring:  # only a block that is held is sure to be known still
            placed = placed and all(worker.holds(low_64_bits(block)) for block in event["block_hashes"])
            misleading = False
        if not hashing and (placed or misleading) and self.chance(0.5):
            event |= {"lora_name": None, "extra_keys": None} | ({"cache_salt": None} if engine.sglang else {})
            if placed and self.chance(0.5):
                event["parent_block_hash"] = None
        return event

    def store_below(self):
        engine = self.pick_engine()
        medium = self.random.choice(OWN_MEDIA[self.random.choice(["cpu", "cpu", "disk"])])
        event = self.lower_event(engine, medium, engine.lower_hashing)
        without_tokens = {"token_ids": [], "parent_block_hash": None, "block_size": 0, "extra_keys": None}
        if not engine.lower_hashing and self.chance(0.4):
            event |= without_tokens
        events = [event]
        if engine.names_groups:
            events = [
                event | {"group_idx": number} | ({} if group == FULL else without_tokens)
                for number, group in enumerate(engine.groups)
                if self.chance(0.85)
            ]
        self.send(engine, events)

    def announce(self):
        engine = self.pick_engine()
        event = self.lower_event(engine, self.random.choice(["cpu", "disk"]), None)
        if engine.names_groups:
            event |= {"group_idx": self.random.randrange(len(engine.groups))}
            event |= {} if engine.groups[event["group_idx"]] == FULL else {"token_ids": []}
        self.send(engine, [event])

    def removals(self, tier, group, blocks):
        medium = "GPU" if tier == "npu" else self.random.choice(OWN_MEDIA[tier])
        event = {"type": "BlockRemoved", "medium": medium, "group_idx": group}
        parts = [blocks] if self.chance(0.3) else [[block] for block in blocks]
        return [event | {"block_hashes": part} for part in parts]

    def some_of(self, blocks):
        start = self.random.randrange(len(blocks))
        run = blocks[start : start + self.random.choice([1, 2, self.length])]
        return self.random.choice([run, run[::-1], self.random.sample(blocks, min(len(blocks), 3))])

    def remove(self):
        engine = self.pick_engine()
        holdings = [(key, held) for key, held in self.trial.model.workers[engine.name].held.items() if held]

        if holdings:
            (tier, group, _), held = self.random.choice(holdings)
            blocks = self.some_of(list(held))
            if self.chance(0.1):
                blocks = self.some_of(
                    [low_64_bits(d) for d in engine.digests(self.random.choice(self.prompts))]
                )
            self.send(engine, self.removals(tier, group, blocks))

    def clear(self):
        self.send(self.pick_engine(), [{"type": "AllBlocksCleared"}])

    def fault(self):
        if self.chance(0.3, "pools"):
            self.do("mark", self.pick_pool(), self.random.choice(["gap", "began_at_one", "restarted"]))
            return
        engine = self.pick_engine()
        what = self.random.choice(["gap", "gap", "restarted", "away"])
        self.do("mark", engine.name, what)
        if what == "away":
            self.ask(self.random.choice(self.prompts))
            what = self.random.choice(["back", "restarted"])
            self.do("mark", engine.name, what)
        if what == "restarted":
            engine.hashing = self.new_hashing()
            self.introduce(engine)

    def send_to_pool(self, pool, kind, backend, medium, digests, group=0):
        event = {"event_type": kind, "backend_id": backend, "medium": medium}
        if kind == "cleared":
            events = [event]
        elif self.key_form:
            keys = [self.key_form.format(group, f"{low_64_bits(digest):064x}") for digest in digests]
            events = [event | {"seq_hashes": [], "object_key": key} for key in keys]
        else:
            events = [event | {"seq_hashes": [low_64_bits(digest)]} for digest in digests]
        self.do("send", pool, {"events": events} if self.chance(0.3) else [1500, events, 0])

    def pool_event(self):
        pool = self.pick_pool()
        holdings = self.pool_holdings(pool)
        backend, tier = self.random.choice(BACKENDS), self.random.choice(["cpu", "cpu", "disk"])
        if holdings and self.chance(0.35):
            backend, tier, group, held = self.random.choice(holdings)
            if self.chance(0.15):
                self.send_to_pool(pool, "cleared", backend, self.random.choice([tier, None]), [])
            else:
                self.send_to_pool(pool, "removed", backend, tier, self.some_of(held), group)
            return
        engine = self.pick_engine()
        prompt, start, stop = self.pick_range(engine)
        digests = engine.digests(prompt)[start:stop]
        if self.chance(0.3):
            self.random.shuffle(digests)
        medium = None if tier == "cpu" and self.chance(0.2) else tier
        for group in range(len(engine.groups)):
            if self.chance(0.85):
                self.send_to_pool(pool, "stored", backend, medium, digests, group)

    def pool_holdings(self, pool):
        """(backend, tier, group, hashes), whether they have met their engine event or not."""
        holdings = []
        for label, backend in self.trial.model.pools.streams[pool].backends.items():
            holdings += [(label, *key, list(held)) for key, held in backend.held.items() if held]
            for key, waits in groupby(
                sorted(backend.pending, key=lambda wait: str(wait[1:])), lambda w: w[1:]
            ):
                holdings.append((label, *key, sorted(block for block, *_ in waits)))
        return holdings

    def remove_everything(self):
        for name, worker in self.trial.model.workers.items():
            while left := next(((key, held) for key, held in worker.held.items() if held), None):
                (tier, group, _), held = left
                self.send(self.engines[name], self.removals(tier, group, list(held)))
        for name in self.trial.model.pools.streams:
            for backend, tier, group, held in self.pool_holdings(name):
                self.send_to_pool(name, "removed", backend, tier, held, group)
        for prompt in self.prompts:
            self.ask(prompt)
