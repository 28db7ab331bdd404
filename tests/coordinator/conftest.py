import itertools

import pytest

from kvconductor import Router
from tests.support import follow, settle, stored


class Fleet:
    """Four workers on real streams, routers over them, and a clock that moves when told."""

    def __init__(self, conductor, publishers):
        self.conductor = conductor
        self.now = 0.0
        self.engines = {(f"w{number}", 0): publishers(replay=False) for number in (1, 2, 3, 4)}
        self.workers = list(self.engines)
        self._fresh = itertools.count(1000)
        for (instance_id, _), engine in self.engines.items():
            follow(conductor, engine, instance_id)

    def router(self, workers=None, **options):
        options = {"clock": lambda: self.now, "seed": 0, **options}
        return Router(self.conductor, "m", workers or self.workers, **options)

    def fresh(self, length):
        return list(itertools.islice(self._fresh, length))

    def store(self, worker, tokens, **fields):
        hashes = itertools.accumulate(
            zip(*[iter(tokens)] * 4, strict=False), lambda *both: hash(both), initial=0
        )
        self.engines[worker].send(stored(list(hashes)[1:], tokens[: len(tokens) // 4 * 4], **fields))
        settle(self.conductor, self.engines[worker])

    def book(self, router, worker, length, *, decoding=False):
        lease = router.route(self.fresh(length), worker=worker)
        if decoding:
            lease.observe({})
        return lease


@pytest.fixture
def fleet(conductor, publishers):
    return Fleet(conductor, publishers)
