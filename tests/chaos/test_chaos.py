"""A real server under seeded faults: KVCONDUCTOR_CHAOS_FAULTS=1000 KVCONDUCTOR_CHAOS_SEED=1 pytest -s."""

import collections
import contextlib
import os
import random
import time

import pytest

from kvconductor import Client
from tests.chaos.engine import BLOCK_SIZE, PROMPTS, Engine, tokens_of
from tests.support import follow, serve, stored, wait_until

FAULTS = int(os.environ.get("KVCONDUCTOR_CHAOS_FAULTS", "40"))
SEED = int(os.environ.get("KVCONDUCTOR_CHAOS_SEED", "0"))
PUBLISHERS = {
    "replay-new": {},
    "replay-old": {"topic_in_replay": False},
    "short-buffer": {"buffer_steps": 6},
    "no-replay": {"replay": False},
}
EXACT = ("replay-new", "replay-old")
# Shuffled anew for each twenty faults, so that the shortest run has every kind.
DECK = ["drop"] * 6 + ["cut"] * 5 + ["restart"] * 4 + ["lossy_replay", "lossy_replay", "lose_clear"]
DECK += ["kill", "kill_while_saving"]


class Chaos:
    def __init__(self, stack, publishers, directory):
        self.random = random.Random(SEED)
        self.tally = collections.Counter()
        self.engines = {name: Engine(publishers(**how), self.random) for name, how in PUBLISHERS.items()}
        self._stack = stack
        self._directory = directory
        self._start(port=None)
        self._client = stack.enter_context(Client(self._server.url, query_timeout=20))
        for name, engine in self.engines.items():
            follow(self._client, engine.publisher, name)
        # Makes a snapshot take long enough to be hit.
        self._client.apply_events("ballast", [stored(range(50_000), range(200_000))], model="other")
        self._wait_for_a_snapshot()

    def traffic(self):
        for engine in self.engines.values():
            for _ in range(self.random.randrange(6)):
                engine.serve()

    def drop(self, engine):
        for _ in range(self.random.randint(1, 8)):
            engine.serve(drop=True)

    def lose_clear(self, engine):
        engine.clear(drop=True)

    def lossy_replay(self, engine):
        self.drop(engine)
        if not engine.publisher.replay_faults:
            engine.publisher.replay_faults.append(lambda replies: replies[:1] + replies[2:-1] + replies[-1:])

    def cut(self, engine):
        engine.publisher.cut()

    def restart(self, engine):
        engine.restart()
        if not engine.publisher.replay_url:
            # Nothing tells a new engine from the old if it is first heard at exactly the next number.
            engine.publisher.wait_for_subscriber()
            self.settle()
            self._wait_for_a_snapshot()

    def kill(self, _):
        self._server.kill()
        self.traffic()
        self._start(self._server.port)

    def kill_while_saving(self, _):
        unfinished = self._directory / "snapshot.unfinished"
        self._wait_for_a_snapshot()
        deadline = time.monotonic() + 20
        while not unfinished.exists():
            assert time.monotonic() < deadline
        self._server.kill()
        self.tally["kills that left a snapshot unfinished"] += unfinished.exists()
        self._start(self._server.port)

    def settle(self):
        """Only a later batch can show that the last one was lost, so empty ones follow until all is there."""
        while True:
            wanted = {name: ("live", engine.publisher.send()) for name, engine in self.engines.items()}
            for _ in range(20):
                streams = self._client.streams()
                if wanted == {each["instance_id"]: (each["state"], each["last_seq"]) for each in streams}:
                    return
                time.sleep(0.005)

    def check(self):
        self.settle()
        for path in PROMPTS:
            matches = self._client.query("m", tokens_of(path), block_size=BLOCK_SIZE)
            for name, engine in self.engines.items():
                answer = matches[name, 0].matched_tokens if (name, 0) in matches else 0
                truth = engine.truth(path)
                assert answer == truth if name in EXACT else answer <= truth, (name, path, answer, truth)
                self.tally[f"answers of {name}"] += 1
                self.tally[f"exact answers of {name}"] += answer == truth

    def _start(self, port):
        flags = ("--state-dir", self._directory, "--snapshot-interval-secs", 0.1)
        self._server = self._stack.enter_context(serve(*flags, port=port, wait_for="/streams"))

    def _wait_for_a_snapshot(self):
        """One that began after this call."""
        snapshot = self._directory / "snapshot.kvc"
        wait_until(snapshot.exists)
        for _ in range(2):
            before = snapshot.stat().st_mtime_ns
            wait_until(lambda before=before: snapshot.stat().st_mtime_ns != before)


@pytest.mark.timeout(120 + 2 * FAULTS)
def test_no_answer_is_above_the_truth_and_with_replay_each_equals_it(publishers, tmp_path):
    with contextlib.ExitStack() as stack:
        chaos = Chaos(stack, publishers, tmp_path)
        deck = []
        for _ in range(FAULTS):
            deck = deck or chaos.random.sample(DECK, len(DECK))
            fault = deck.pop()
            chaos.traffic()
            getattr(chaos, fault)(chaos.random.choice(list(chaos.engines.values())))
            chaos.tally[f"fault: {fault}"] += 1
            chaos.traffic()
            if chaos.random.random() < 0.4:  # else the faults pile up
                chaos.check()
        chaos.check()
    assert not list(tmp_path.glob("*.set-aside-*"))
    print(*(f"\n{count:>8} {what}" for what, count in sorted(chaos.tally.items())))
