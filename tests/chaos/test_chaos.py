"""Real servers under seeded faults: KVCONDUCTOR_CHAOS_FAULTS=1000 KVCONDUCTOR_CHAOS_SEED=1 pytest -s."""

import collections
import contextlib
import itertools
import os
import random
import threading
import time

import pytest

from kvconductor import Client, UnavailableError, UnknownInstanceError
from tests.chaos.engine import BLOCK_SIZE, PROMPTS, Engine, tokens_of
from tests.chaos.node import Node
from tests.support import listed, register, stored, wait_until

FAULTS = int(os.environ.get("KVCONDUCTOR_CHAOS_FAULTS", "25"))
SEED = int(os.environ.get("KVCONDUCTOR_CHAOS_SEED", "0"))
PUBLISHERS = {
    "replay-new": {},
    "replay-old": {"topic_in_replay": False},
    "short-buffer": {"buffer_steps": 6},
    "no-replay": {"replay": False},
}
EXACT = ("replay-new", "replay-old")
GUESTS = [f"guest-{number}" for number in range(4)]  # they come and go, and are fed over HTTP
# A deck is shuffled anew for each 25 faults, so that the shortest run has every kind.
COMMON = {"drop": 4, "cut": 3, "restart": 3, "lossy_replay": 1, "lose_clear": 1, "come_or_go": 6}
COMMON |= {"register_anew": 1, "fill_the_disk": 2}
ALONE = COMMON | {"kill": 3, "kill_while_saving": 1}
REPLICATED = COMMON | {"kill": 1, "wipe_etcd": 2, "restart_the_site": 1}


class HttpFeed:
    """Stands in for a Publisher."""

    def __init__(self, client, name):
        self.send = lambda *events, drop: client.apply_events(name, events)


class Chaos:
    def __init__(self, stack, publishers, directory, etcd):
        self.random = random.Random(SEED)
        self.tally = collections.Counter()
        self.engines = {name: Engine(publishers(**how), self.random) for name, how in PUBLISHERS.items()}
        self._guests = {}  # the engines of those that are registered, or may be
        self._in_doubt = set()  # the guests whose last change "may" have applied
        self._etcd = etcd
        self._barriers = itertools.count(1)
        flags = ("--etcd", etcd.url) if etcd else ()
        self._nodes = [Node(directory / f"state-{n}", flags, self.random) for n in range(3 if etcd else 1)]
        for node in self._nodes:
            stack.callback(node.close)
        self._start(self._nodes)
        self._client = stack.enter_context(Client([node.url for node in self._nodes], query_timeout=20))
        for name in self.engines:
            self._follow(name)
        for name in GUESTS[:2]:
            self._come(name)
        if not etcd:  # makes a snapshot take long enough to be hit
            self._client.apply_events("ballast", [stored(range(50_000), range(200_000))], model="other")

    def traffic(self, *, over_http=True):
        fed = [engine for name, engine in self._guests.items() if over_http and name not in self._in_doubt]
        for engine in [*self.engines.values(), *fed]:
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

    def come_or_go(self, _):
        name = self.random.choice(GUESTS)
        try:
            (self._go if name in self._guests and name not in self._in_doubt else self._come)(name)
        except UnavailableError as error:
            self.tally["refused changes"] += 1
            if "may" in str(error):
                self._in_doubt.add(name)
                self._guests.setdefault(name, Engine(HttpFeed(self._client, name), self.random))

    def register_anew(self, engine):
        self._free_the_disks()
        (name,) = (name for name, each in self.engines.items() if each is engine)
        with contextlib.suppress(UnknownInstanceError):  # as in `_go`
            self._insist(lambda: self._client.unregister(name))
        self._follow(name)

    def fill_the_disk(self, _):
        for node in self.random.sample(self._nodes, self.random.randint(1, len(self._nodes))):
            node.server.fill_the_disk()

    def kill(self, _):
        node = self.random.choice(self._nodes)
        node.kill()
        self.traffic(over_http=len(self._nodes) > 1)
        self._start([node])

    def kill_while_saving(self, _):
        self.tally["kills that left a snapshot unfinished"] += self._nodes[0].kill_while_saving()
        self._start(self._nodes)

    def wipe_etcd(self, _):
        self._etcd.kill(lose_data=True)
        self.traffic()
        self._etcd.start()

    def restart_the_site(self, _):
        """Every replica is killed and etcd is new. They start in any order, perhaps one with no state."""
        loses_a_directory = self.random.random() < 0.5
        if loses_a_directory:  # which must not hold the only copy of a change
            self._wait_for_the_registrations()
        for node in self._nodes:
            node.kill()
        if loses_a_directory:
            self.random.choice(self._nodes).lose_the_directory()
        self._etcd.kill(lose_data=True)
        self._etcd.start()
        self.traffic(over_http=False)
        first, *others = self.random.sample(self._nodes, len(self._nodes))
        self._start([first])
        self._start(others)

    def check(self):
        self._wait_for_the_registrations()
        # Until the client has sent a replica what it missed, only that client knows not to ask it.
        wait_until(lambda: not any(thread.name == "kvconductor-backlog" for thread in threading.enumerate()))
        self._settle()
        for node, path in itertools.product(self._nodes, PROMPTS):
            matches = node.client.query("m", tokens_of(path), block_size=BLOCK_SIZE)
            for name in [*self.engines, *GUESTS]:
                engine = self.engines.get(name) or self._guests.get(name)
                answer = matches[name, 0].matched_tokens if (name, 0) in matches else 0
                truth = engine.truth(path) if engine else 0
                assert answer == truth if name in EXACT else answer <= truth, (name, path, answer, truth)
                kind = name if name in self.engines else "guests" if engine else "absent guests"
                self.tally[f"answers of {kind}"] += 1
                self.tally[f"exact answers of {kind}"] += answer == truth

    def logs(self):
        return "\n".join(f"{node.url}:\n{node.server.log()[-3000:]}" for node in self._nodes)

    def _start(self, nodes):
        for node in nodes:
            node.start()
        for node in nodes:
            node.wait()

    def _follow(self, name):
        publisher = self.engines[name].publisher
        urls = {"endpoints": {"npu": publisher.url}, "replay_endpoint": publisher.replay_url}
        self._insist(lambda: register(self._client, name, **urls))

    def _come(self, name):
        register(self._client, name)
        self._guests.setdefault(name, Engine(HttpFeed(self._client, name), self.random))
        self._in_doubt.discard(name)

    def _go(self, name):
        try:
            self._client.unregister(name)
        except UnknownInstanceError:
            # A replica with a full disk may have made the change before the client asked another.
            assert self._etcd
            self._in_doubt.add(name)
        else:
            del self._guests[name]

    def _insist(self, change):
        def is_acknowledged():
            with contextlib.suppress(UnavailableError):
                change()
                return True

        wait_until(is_acknowledged, explain=self.logs)

    def _free_the_disks(self):
        for node in self._nodes:
            node.server.fill_the_disk(full=False)

    def _wait_for_the_registrations(self):
        """Every replica has the acknowledged ones and no others, and has followed each change until now."""
        self._free_the_disks()
        barrier = f"barrier-{next(self._barriers)}"
        self._insist(lambda: register(self._client, "barrier", model=barrier))
        expected = {"barrier", *self.engines, *self._guests} - self._in_doubt

        def has_them(client):
            workers = {each["instance_id"]: each["model_name"] for each in client.workers()["workers"]}
            return workers.get("barrier") == barrier and workers.keys() - self._in_doubt == expected

        for node in self._nodes:
            wait_until(
                lambda node=node: has_them(node.client),
                explain=lambda node=node: f"wanted {expected}, have {listed(node.client)}\n{self.logs()}",
            )
        self.tally["registrations checked"] += len(expected) * len(self._nodes)

    def _settle(self):
        """Only a later batch can show that the last one was lost, so empty ones follow until all is there."""

        def positions(node):
            return {each["instance_id"]: (each["state"], each["last_seq"]) for each in node.client.streams()}

        def settled():
            wanted = {name: ("live", engine.publisher.send()) for name, engine in self.engines.items()}
            for _ in range(20):
                if all(positions(node) == wanted for node in self._nodes):
                    return True
                time.sleep(0.005)
            return False

        wait_until(settled, 60, explain=lambda: f"{list(map(positions, self._nodes))}\n{self.logs()}")


@pytest.mark.timeout(240 + 5 * FAULTS)
@pytest.mark.parametrize("site", ["alone", "replicated"])
def test_no_answer_is_above_the_truth_and_no_registration_is_lost(request, publishers, tmp_path, site):
    etcd = request.getfixturevalue("etcd") if site == "replicated" else None
    cards = list(collections.Counter(REPLICATED if etcd else ALONE).elements())
    with contextlib.ExitStack() as stack:
        chaos = Chaos(stack, publishers, tmp_path, etcd)
        deck = []
        for _ in range(FAULTS):
            deck = deck or chaos.random.sample(cards, len(cards))
            fault = deck.pop()
            chaos.traffic()
            getattr(chaos, fault)(chaos.random.choice(list(chaos.engines.values())))
            chaos.tally[f"fault: {fault}"] += 1
            chaos.traffic()
            if chaos.random.random() < 0.3:  # else the faults pile up
                chaos.check()
        chaos.check()
    assert not list(tmp_path.glob("*/*.set-aside-*"))
    print(*(f"\n{count:>8} {what}" for what, count in sorted(chaos.tally.items())))
