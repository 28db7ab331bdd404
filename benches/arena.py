"""A fleet and the sides that follow it: feeds and asks them in turn, and checks every answer."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from random import Random
from statistics import fmean, median

from .figures import Figure
from .sides.baseline import BASELINE, chosen_baseline
from .sides.embedded import Embedded
from .sides.servers import DynamoServer, OurServer, Server
from .sides.side import OURS, Asking, Side
from .workload.fleet import Answer, Fleet, Step
from .workload.prompts import Prompt
from .workload.rounds import Round, Rounds
from .workload.wire import POOL, Message, Wire

Readings = dict[str, float]  # by side

DYNAMO_THREADS = (1, 4)
_ROUND_BYTES = 4 << 20  # small, so that receive queues are no part of resident memory
_TURN_TOKENS = 150_000  # of the prompts that one side gets before the next side's turn
_TURN_PROMPTS = 25
_PATIENCE_SECS = 120
_SHARE_OF_BASELINE = 0.9  # a change may cost a tenth


class WrongAnswerError(Exception):
    pass


class Arena[S: Side]:
    def __init__(self, fleet: Fleet, sides: list[S]) -> None:
        self.fleet = fleet
        self.sides = sides
        self.rounds = Rounds(fleet)
        self._turns = deque(sides)
        self._wrong: Counter[str] = Counter()
        for side in sides:
            pools = [POOL] if self._wire(side).pool else []
            for stream in [*range(fleet.workers), *pools]:
                side.register(stream, side.publishers.open(stream))
            side.publishers.wait_for_subscribers()
            side.process.wait_until_idle()
        self._empty = {side.name: side.process.resident_bytes() for side in sides}

    def in_turn(self) -> list[S]:
        """The sides, with another one first each time."""
        self._turns.rotate()
        return list(self._turns)

    def feed(self, steps: Iterable[Step], messages_per_sec: float = float("inf")) -> Readings:
        """CPU nanoseconds per stored block."""
        cpu: Counter[str] = Counter()
        blocks = 0
        for round_ in self.rounds.split(steps, _ROUND_BYTES * max(self.fleet.workers // 64, 1)):
            blocks += round_.blocks
            messages_for = self.encode(round_)
            for side in self.in_turn():
                messages = messages_for(side)
                cpu[side.name] -= side.process.cpu_ns()
                side.publishers.send(messages, len(messages) / messages_per_sec)
                cpu[side.name] += self._cpu_once_applied(side, round_)
        return {side.name: cpu[side.name] / blocks for side in self.sides}

    def encode(self, round_: Round) -> Callable[[Side], list[Message]]:
        encode = cache(round_.messages)
        return lambda side: encode(self._wire(side))

    def flood(self, side: Side, round_: Round, messages: list[Message], seconds: float = 0) -> float:
        """Seconds from the first message until the last is applied."""
        start = time.perf_counter()
        side.publishers.send(messages, seconds)
        while not self._applied(side, round_, start):
            time.sleep(0.005)
        return time.perf_counter() - start

    def memory(self) -> Readings:
        """Resident bytes beyond those of the empty index with its streams."""
        return {side.name: side.process.resident_bytes() - self._empty[side.name] for side in self.sides}

    def latency(self, prompts: Sequence[Prompt], how: Asking | None = None, passes: int = 3) -> Readings:
        """Microseconds: the mean over the prompts of each one's median."""
        return self.latencies([prompts], how or Asking(), passes)[0]

    def latencies(self, groups: Sequence[Sequence[Prompt]], how: Asking, passes: int) -> list[Readings]:
        """The latency of each group, with the groups' queries mixed so that they can be compared."""
        prompts = [prompt for group in groups for prompt in group]
        tokens = {prompt: prompt.tokens for prompt in prompts}
        truths = {prompt: self.fleet.truth(prompt) for prompt in prompts}
        samples: dict[str, dict[Prompt, list[int]]] = {s.name: {p: [] for p in prompts} for s in self.sides}
        order = [*prompts] * passes
        Random(7).shuffle(order)
        per_turn = min(max(round(_TURN_TOKENS / fmean(p.length for p in prompts)), 3), _TURN_PROMPTS)
        for first in range(0, len(order), per_turn):
            turn = order[first : first + per_turn]
            for side in self.in_turn():
                timed = side.time([tokens[prompt] for prompt in turn], how)
                for prompt, (nanoseconds, answer) in zip(turn, timed, strict=True):
                    samples[side.name][prompt].append(nanoseconds)
                    truth = truths[prompt]
                    self.check(side, answer, {w: truth.get(w, 0) for w in answer} if how.choose else truth)
        return [
            {name: fmean(median(taken[prompt]) for prompt in group) / 1000 for name, taken in samples.items()}
            for group in groups
        ]

    def check(self, side: Side, answer: Answer, truth: Answer) -> None:
        """A wrong answer of ours ends the case. A peer's is noted beside the next figure."""
        if answer == truth:
            return
        if side.name == OURS:
            worker = min(w for w in answer | truth if answer.get(w) != truth.get(w))
            raise WrongAnswerError(
                f"worker {worker} holds {truth.get(worker)} tokens, not {answer.get(worker)}"
            )
        self._wrong[side.name] += 1

    def figure(
        self, name: str, unit: str, readings: Readings, at_least: float | None = 1, aim: float | None = None
    ) -> Figure:
        peers = {side: value for side, value in readings.items() if side != OURS}
        note = "; ".join(f"{side} gave {count} wrong answers" for side, count in self._wrong.items())
        self._wrong.clear()
        if BASELINE in peers:
            at_least, aim = _SHARE_OF_BASELINE, None
        return Figure(name, unit, readings[OURS], peers, at_least if peers else None, aim, note=note)

    def _wire(self, side: Side) -> Wire:
        """Dynamo knows no pools, so it gets a pool's blocks as the writer's own CPU tier."""
        fleet = self.fleet
        return Wire(
            fleet.block_size, fleet.hybrid, pool=fleet.offload == "pool" and side.name in (OURS, BASELINE)
        )

    def _cpu_once_applied(self, side: Side, round_: Round) -> int:
        """Reads the clock before the query for the marker, which is no part of ingest."""
        start = time.perf_counter()
        while True:
            side.process.wait_until_idle()
            cpu = side.process.cpu_ns()
            if self._applied(side, round_, start):
                side.process.wait_until_idle()
                return cpu

    def _applied(self, side: Side, round_: Round, since: float) -> bool:
        [(_, answer)] = side.time([round_.marker.tokens], Asking())
        if answer != round_.applied and time.perf_counter() - since > _PATIENCE_SECS:
            raise TimeoutError(f"{side.name} does not show the marker that ends a round of events")
        return answer == round_.applied


@contextmanager
def servers(fleet: Fleet, *flags: str, peer: bool = True) -> Iterator[Arena[Server]]:
    """Ours comes first."""
    with ExitStack() as stack:
        sides: list[Server] = [OurServer(stack, fleet.block_size, flags)]
        if peer and (checkout := chosen_baseline()):
            sides.append(OurServer(stack, fleet.block_size, flags, checkout))
        elif peer:
            sides += [DynamoServer(stack, fleet.block_size, threads) for threads in DYNAMO_THREADS]
        yield Arena(fleet, sides)


@contextmanager
def embedded(fleet: Fleet, peer: bool = True) -> Iterator[Arena[Embedded]]:
    with ExitStack() as stack:
        sides = [Embedded(stack, fleet.block_size)]
        if peer and (checkout := chosen_baseline()):
            sides.append(Embedded(stack, fleet.block_size, checkout=checkout))
        elif peer:
            sides += [Embedded(stack, fleet.block_size, threads) for threads in DYNAMO_THREADS]
        yield Arena(fleet, sides)
