"""The rules that turn live and replayed batches into one history, each batch once. No sockets, no clock."""

import hashlib
from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

type Mark = Literal["gap", "began_at_one", "restarted", "away", "back"]

# Requests in a row that bring nothing, before batches count as missing for good.
ATTEMPTS = 3
# An engine drops replies once 1,000 are queued, the last ones too, and may still send the end marker.
LONG_REPLAY = 500
# Below this number, a restarted engine could be first heard at exactly the next one by chance.
BEYOND_CHANCE = 1000


class Sink(Protocol):
    """What an `Ordering` acts on."""

    def mark(self, what: Mark) -> None:
        """Tells the core, after the payloads that are `due`."""

    def ask(self, first: int) -> None:
        """Requests a replay, in place of any that is open."""

    def stop_asking(self) -> None: ...


class Position(NamedTuple):
    """The last batch dealt with. The digest tells its publisher from another that has reached that number."""

    number: int
    sha256: str


@dataclass
class Counters:
    gaps: int = 0
    missed_batches: int = 0
    duplicates: int = 0
    restarts: int = 0
    replays: int = 0
    replayed_batches: int = 0


class Ordering:
    """Its input is what the sockets bring. Its output is `due`, and calls of the sink.

    After a reconnect the publisher may be another process. Its blocks are then *hidden* until it is *proven*
    to be the one that sent batch `last`, and has caught up.
    """

    def __init__(self, sink: Sink, *, can_replay: bool, position: Position | None = None) -> None:
        self.can_replay = can_replay
        self.counters = Counters()
        self.due: list[bytes] = []  # payloads for the core, in order; the sink takes them
        self.due_by_replay: set[int] = set()  # the places in `due` of those that were replayed
        self.held: deque[tuple[int, bytes]] = deque()  # live batches that wait for earlier ones
        self.last, self._saved_digest = position or (-1, "")
        self.replaying = False
        self.hidden = False
        self._sink = sink
        self._payload: bytes | None = None  # of `last`; hashed only when somebody asks
        self._last_live = self._live_when_connected = -1
        self._proven = True
        self._mid_replay = False  # the core has the start of a replay whose end never came
        self._attempts = 0
        self._last_when_asked = -1

    @property
    def position(self) -> Position | None:
        if self.last < 0:
            return None
        return Position(self.last, self._saved_digest if self._payload is None else digest(self._payload))

    def connected(self) -> None:
        self._live_when_connected = self._last_live
        if self.can_replay and not self.replaying:
            self._ask()

    def disconnected(self) -> None:
        self._stop_asking()
        self.held.clear()
        self._last_live = self.last
        if self.last >= 0:
            self._proven = False
            self._hide()

    def same_publisher(self) -> None:
        """The caller has proof of its own that nothing was missed since `disconnected`."""
        self._proven = True
        self._caught_up()

    def live(self, number: int, payload: bytes) -> None:
        if number == self.last + 1 and not self.held and not self.hidden:
            self.last = self._last_live = number
            self._payload = payload
            self.due.append(payload)
            return
        if number <= self._last_live or (number == self.last and not self._is_last(payload)):
            self.held.clear()
            self._start_over()
        if number > max(self.last, self._last_live) + 1 and (number, self.last) != (1, -1):
            self.counters.gaps += 1
        if number == self.last + 1 and not (self.can_replay or self._proven):
            self._proven = number >= BEYOND_CHANCE
            self.counters.gaps += not self._proven
        self._last_live = number
        self.held.append((number, payload))
        self._release_held()
        if self.replaying:
            return
        if not self.held:
            self._caught_up()
        elif self.can_replay:
            self._ask()
        else:
            self._give_up()

    def replayed(self, number: int, payload: bytes) -> None:
        if number == self.last and not self._proven:
            if self._is_last(payload):
                self._proven = True
                self._release_held()
            else:
                self._start_over()
                self._ask()
            return
        if number <= self.last:
            self.counters.duplicates += 1
            return
        live_has_no_gap = self._proven and not self.held and self._last_live > self._live_when_connected
        if number > self.last + 1 and live_has_no_gap:
            return  # the replay has overtaken batches that are still in the socket
        if (number > self.last + 1 or not self._proven) and self._may_ask_again():
            self._ask()
            return
        while self.held and self.held[0][0] < number:
            self._apply_across_gap(*self.held.popleft())
        self._apply_across_gap(number, payload)
        self.due_by_replay.add(len(self.due) - 1)
        self.counters.replayed_batches += 1
        self._mid_replay = True
        self._release_held()

    def replay_ended(self) -> None:
        if not self._proven:  # this publisher has not got as far as `last`
            self._start_over()
            self._ask()
        elif self.held:
            self._ask_again_or_give_up()
        elif self.last - max(self._last_when_asked, self._last_live) >= LONG_REPLAY:
            self._ask()
        else:
            self._caught_up()

    def replay_stalled(self) -> None:
        if not self.held and self._last_live > self._last_when_asked:  # the live stream has taken over
            self._caught_up()
        else:
            self._ask_again_or_give_up()

    def replay_is_slow(self) -> None:
        """Batches are known to be outstanding, and they may remove anything."""
        if self.held or self._mid_replay:
            self._hide()

    def _is_last(self, payload: bytes) -> bool:
        return self.position == (self.last, digest(payload))

    def _release_held(self) -> None:
        while self._proven and self.held and self.held[0][0] <= self.last + 1:
            self._apply_across_gap(*self.held.popleft())

    def _apply_across_gap(self, number: int, payload: bytes) -> None:
        if number <= self.last:
            self.counters.duplicates += 1
            return
        if (number, self.last) == (1, -1):
            self._sink.mark("began_at_one")
        elif number > self.last + 1 or not self._proven:
            self.counters.missed_batches += number - self.last - 1
            self._sink.mark("gap")
        self._proven = True
        self.last, self._payload = number, payload
        self.due.append(payload)

    def _may_ask_again(self) -> bool:
        return self.last != self._last_when_asked or self._attempts < ATTEMPTS

    def _ask(self) -> None:
        self._attempts = self._attempts + 1 if self.last == self._last_when_asked else 1
        self._last_when_asked = self.last
        self.replaying = True
        self.counters.replays += 1
        self._sink.ask(self.last + 1 if self._proven else self.last)

    def _ask_again_or_give_up(self) -> None:
        if self._may_ask_again():
            self._ask()
        else:
            self._give_up()

    def _give_up(self) -> None:
        if self.held:
            while self.held:
                self._apply_across_gap(*self.held.popleft())
            self._caught_up()
            return
        self._stop_asking()
        if self._mid_replay:  # later batches may have removed anything; the next live one will tell
            self._hide()

    def _stop_asking(self) -> None:
        self._attempts = 0
        if self.replaying:
            self.replaying = False
            self._sink.stop_asking()

    def _caught_up(self) -> None:
        self._stop_asking()
        self._mid_replay = False
        if self.hidden:
            self.hidden = False
            self._sink.mark("back")

    def _hide(self) -> None:
        if not self.hidden:
            self.hidden = True
            self._sink.mark("away")

    def _start_over(self) -> None:
        self._stop_asking()
        self._sink.mark("restarted")
        self.counters.restarts += 1
        self.last, self._payload = -1, None
        self._last_live = self.held[-1][0] if self.held else -1
        self._proven = True
        self.hidden = self._mid_replay = False
        self._release_held()


def digest(payload: bytes) -> str:
    return hashlib.sha256(payload).hexdigest()
