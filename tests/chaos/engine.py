"""An engine whose true cache is known."""

import itertools
from collections import OrderedDict

from tests.support import cleared, removed, stored

BLOCK_SIZE = 4
_CAPACITY = 40
# Prompts share prefixes, as paths through a binary tree do.
PROMPTS = list(itertools.product((0, 1), repeat=6))


def tokens_of(path):
    return [token for depth, turn in enumerate(path) for token in [2 * depth + turn] * BLOCK_SIZE]


class Engine:
    """An LRU cache of prefixes. As in vLLM, a prompt that is wholly cached gets a second copy of its end."""

    def __init__(self, publisher, random):
        self.publisher = publisher
        self._random = random
        self._copies = OrderedDict()
        self._seed = 0

    def truth(self, path):
        return BLOCK_SIZE * self._cached_blocks(path)

    def serve(self, *, drop=False):
        path = self._random.choice(PROMPTS)[: self._random.randint(1, 6)]
        start = min(self._cached_blocks(path), len(path) - 1)
        prefixes = [path[:end] for end in range(1, len(path) + 1)]
        for prefix in prefixes[start:]:
            self._copies[prefix] = self._copies.get(prefix, 0) + 1
        for prefix in reversed(prefixes):
            self._copies.move_to_end(prefix)
        parent = self._hash(path[:start]) if start else None
        events = [stored(map(self._hash, prefixes[start:]), tokens_of(path)[BLOCK_SIZE * start :], parent)]
        while sum(self._copies.values()) > _CAPACITY:
            oldest = next(iter(self._copies))
            self._copies[oldest] -= 1
            if not self._copies[oldest]:
                del self._copies[oldest]
            events.append(removed([self._hash(oldest)]))
        self.publisher.send(*events, drop=drop)

    def clear(self, *, drop):
        self._copies.clear()
        self.publisher.send(cleared(), drop=drop)

    def restart(self):
        self._copies.clear()
        self._seed += self._random.randint(0, 1)  # some engines hash alike in every life
        self.publisher.restart()

    def _cached_blocks(self, path):
        return next((end for end in range(len(path)) if path[: end + 1] not in self._copies), len(path))

    def _hash(self, prefix):
        return self._seed << 8 | int("1" + "".join(map(str, prefix)), 2)
