"""Simulated caches below the device, and the ways in which engines look prompts up in them."""

from tests.matching.simulated.device import Request


class Cache:
    """Evicts mostly the least recently used key, and now and then any, so that holes appear."""

    def __init__(self, capacity, random):
        self.capacity, self.random, self.keys = capacity, random, {}

    def __contains__(self, key):
        return key in self.keys

    def put(self, key, value=None):
        """Returns (key, value) of those that made room."""
        self.keys[key] = self.keys.pop(key, value)
        evicted = []
        while len(self.keys) > self.capacity:
            victim = (
                self.random.choice([*self.keys][:-1]) if self.random.random() < 0.3 else next(iter(self.keys))
            )
            evicted.append((victim, self.keys.pop(victim)))
        return evicted


class Offloading:
    """vLLM's own CPU tier, in chunks of `blocks` blocks that are known by their last hash."""

    def __init__(self, device, random, blocks=1, described=False):
        self.device, self.blocks, self.described = device, blocks, described
        self.cache = Cache(device.capacity * 2 // blocks, random)

    def hit(self, request, local):
        groups, step = self.device.groups, self.device.alignment * self.blocks
        base, kinds = local - local % self.device.alignment, {group.kind for group in groups}
        limit = len(request.tokens) - (kinds != {"full_attention"})
        longest = limit if "mamba" in kinds else len(request.tokens)

        def serves(number, group, end):
            chunk = group.size * self.blocks
            needed = [at for at in group.needs(end, chunk, slack=0) if at > base]
            needed += [end + chunk] * (self.device.gives_back and group.kind != "mamba")
            return all((number, request.hash(at)) in self.cache for at in needed)

        for end in range(longest - longest % step, base, -step):
            if all(serves(number, group, end) for number, group in enumerate(groups)):
                gain = min(end, limit) - base
                return base + gain if gain >= max(group.size for group in groups) * self.blocks else 0
        return 0

    def store(self, request, resumed_at):
        for number, group in enumerate(self.device.groups):
            chunk = group.size * self.blocks
            ends = range(chunk, request.hashed + 1, chunk)
            for end in (
                ends if group.kind != "mamba" else sorted({at - at % chunk for at in resumed_at} & {*ends})
            ):
                is_new, event = (
                    (number, request.hash(end)) not in self.cache,
                    self.event(request, number, end),
                )
                for (of, _), listed in self.cache.put((number, request.hash(end)), event["block_hashes"]):
                    self.device.events.append(
                        {"type": "BlockRemoved", "block_hashes": listed, "medium": "CPU", "group_idx": of}
                    )
                if is_new:
                    self.device.events.append(event)

    def event(self, request, number, end):
        group, fields = self.device.groups[number], {"medium": "CPU", "group_idx": number}
        if self.described and group.kind == "full_attention":
            return request.stored(end - group.size * self.blocks, end, group.size, **fields)
        return {
            "type": "BlockStored",
            "block_hashes": [request.hash(end)],
            "token_ids": [],
            "block_size": 0,
        } | fields

    def reset(self):
        self.cache.keys.clear()


class LMCache:
    """Its multi-process form. The cache is split by salt, but its hashes and events know only tokens."""

    def __init__(self, device, random, blocks):
        self.device, self.chunk = device, device.alignment * blocks
        self.cache = Cache(device.capacity * 2 // blocks, random)

    def chunks(self, request):
        own = Request(request.tokens, "its own hashes", 0)
        return own, range(self.chunk, len(request.tokens) + 1, self.chunk)

    def hit(self, request, local):
        own, ends = self.chunks(request)
        missing = next((end for end in ends if (request.salt, own.hash(end)) not in self.cache), None)
        return min(len(request.tokens) - 1, missing - self.chunk if missing else len(ends) * self.chunk)

    def store(self, request, resumed_at):
        own, ends = self.chunks(request)
        for end in ends:
            is_new = (request.salt, own.hash(end)) not in self.cache
            for (_, victim), _ in self.cache.put((request.salt, own.hash(end))):
                self.device.events.append({"type": "BlockRemoved", "block_hashes": [victim], "medium": "CPU"})
            if is_new:
                self.device.events.append(own.stored(end - self.chunk, end, self.chunk, medium="CPU"))

    def reset(self):
        """It outlives the engine's resets."""


class Pool:
    """Holds one object for each block and group. `key` is their form, or None if its events have no keys."""

    def __init__(self, capacity, random, key):
        self.cache, self.key, self.events = Cache(capacity, random), key, []

    def publish(self, kind, number, block):
        event = {"event_type": kind, "medium": "cpu", "backend_id": "127.0.0.2"}
        named = (
            {"object_key": self.key.format(number, f"{block:064x}")} if self.key else {"seq_hashes": [block]}
        )
        self.events.append(event | named)

    def put(self, number, block):
        is_new = (number, block) not in self.cache
        for victim, _ in self.cache.put((number, block)):
            self.publish("removed", *victim)
        if is_new:
            self.publish("stored", number, block)
        return is_new


class PoolConnector:
    def __init__(self, device, pool):
        self.device, self.pool = device, pool

    def hit(self, request, local):
        step, limit = self.device.alignment, len(request.tokens) - 1
        start = 0 if "@tp_rank:" in (self.pool.key or "") else local - local % step
        for end in range(limit - limit % step, start, -step):
            needed = (
                (number, at) for number, group in enumerate(self.device.groups) for at in group.needs(end)
            )
            if all((number, request.hash(at)) in self.pool.cache for number, at in needed if at > start):
                return end
        return 0

    def store(self, request, resumed_at):
        for number, group in enumerate(self.device.groups):
            aligned = (at - at % self.device.alignment for at in resumed_at)
            for end in sorted({end for at in aligned for end in group.needs(at) if end <= request.hashed}):
                if self.pool.put(number, request.hash(end)):
                    event = request.stored(end - group.size, end, group.size, medium="cpu", group_idx=number)
                    self.device.events.append(event)

    def reset(self):
        """It outlives the engine's resets."""
