"""One subscription: a link's messages, put in order, for one stream of the core."""

import dataclasses
import itertools
import logging
import time
from typing import Any, Literal

from kvconductor.streams.intake import Intake
from kvconductor.streams.ordering import Mark, Ordering, Position
from kvconductor.streams.replay import Replay, Replays
from kvconductor.streams.transport.link import Link

type State = Literal["connecting", "live", "replaying", "disconnected"]

# While a replay runs, later live batches wait in the socket and then at the publisher.
_MOST_HELD = 1000
_ids = itertools.count(1)

_MARK_NOTICES = {
    "gap": "batches are missing for good",
    "restarted": "the publisher has restarted",
}


class Stream:
    """Other threads may call `status`, and read `state`, `ever_connected` and `ever_live`."""

    def __init__(
        self,
        intake: Intake,
        replays: Replays,
        *,
        owner: str,
        number: int,
        link: Link,
        replay_url: str | None,
        position: Position | None = None,
    ) -> None:
        self.number = number
        self.link = link
        self.replay_url = replay_url
        self.ordering = Ordering(self, can_replay=replay_url is not None, position=position)
        self.due = self.ordering.due
        self.state: State = "connecting"
        self.ever_connected = False
        self.ever_live = False
        self._intake = intake
        self._replays = replays
        self._owner = owner
        self._replay: Replay | None = None
        self._connected = False
        self._dropped = False
        self._reconnects = 0
        self._malformed = 0
        self._last_seq = self.ordering.last
        self._state_since = time.monotonic()
        self._backlog = False
        self._behind_since: float | None = None
        self._id = next(_ids)
        self._read_block_size()

    def status(self) -> dict[str, Any]:
        # The state is read first and written last, so `live` never comes with an older number.
        state, behind_since, now = self.state, self._behind_since, time.monotonic()
        return {
            "stream_id": self._id,
            "replay_seconds": round(now - self._state_since, 3) if state == "replaying" else 0.0,
            "replay_unanswered": False,
            "replayed_events": 0,
            "replayed_skipped": {},
            "endpoint": self.link.url,
            "replay_endpoint": self.replay_url,
            "state": state,
            "last_seq": self._last_seq if self._last_seq >= 0 else None,
            "state_seconds": round(now - self._state_since, 3),
            "ever_connected": self.ever_connected,
            "hidden": self.ordering.hidden,
            "lag_seconds": 0.0 if behind_since is None else round(now - behind_since, 3),
            "held_batches": len(self.ordering.held),
            "reconnects": self._reconnects,
            "malformed_messages": self._malformed,
            **dataclasses.asdict(self.ordering.counters),
        }

    def drop(self) -> None:
        """Whoever publishes next must prove to be the same publisher."""
        self._intake.changed[self.number] = self
        self._connected, self._dropped, self._backlog = False, True, False
        self.ordering.disconnected()

    def move(self, link: Link, replay_url: str | None) -> None:
        self.drop()
        self.link, self.replay_url = link, replay_url
        self.ordering.can_replay = replay_url is not None
        link.listen(self)

    def close(self) -> None:
        """Its link is left to the caller, who may give it to another stream."""
        self.stop_asking()
        self._intake.changed.pop(self.number, None)
        self.state = "disconnected"

    def on_connected(self) -> None:
        self._intake.changed[self.number] = self
        self._reconnects += self.ever_connected
        self._connected = self.ever_connected = True
        self.ordering.connected()

    def on_messages(self, messages: list[list[bytes]]) -> bool:
        self._intake.changed[self.number] = self
        live, from_bytes = self.ordering.live, int.from_bytes
        for frames in messages:
            if len(frames) >= 3 and len(frames[1]) == 8:
                live(from_bytes(frames[1]), frames[2])
            else:
                self._malformed += 1
                self._say("skipped a message that is not [topic, sequence number, payload]")
        return len(self.ordering.held) < _MOST_HELD

    def on_backlog(self, waiting: bool) -> None:
        self._intake.changed[self.number] = self
        self._backlog = waiting

    def on_lost(self, unread: list[list[bytes]], *, mixed: bool) -> None:
        if not (mixed and self.ordering.can_replay):  # a replay tells the two publishers apart
            self.on_messages(unread)
        self.drop()
        self._say("the connection dropped")

    def on_replayed(self, number: int, payload: bytes) -> None:
        self._intake.changed[self.number] = self
        self.ordering.replayed(number, payload)

    def on_replay_over(self, *, stalled: bool) -> None:
        self._intake.changed[self.number] = self
        if stalled:
            self._say("the replay socket does not answer")
            self.ordering.replay_stalled()
        else:
            self.ordering.replay_ended()

    def on_reason(self, reason: str) -> None:
        if reason == "became_worker":
            self._say("carries an engine's events, so it is a worker and no pool", logging.INFO)
            self._intake.on_state_change()
        elif reason != "block_size_adopted":
            self._say(f"skipped an event: {reason}")
        else:
            self._read_block_size()
            self._intake.on_state_change()
            self._say(f"adopted the block size of its events, {self.block_size}")

    def _read_block_size(self) -> None:
        status = self._intake.index.stream_status(self.number)
        self.block_size = status["block_size"] if status else 0

    def on_applied(self) -> None:
        ordering = self.ordering
        self._last_seq = ordering.last
        if not (self._backlog or ordering.replaying):
            self._behind_since = None
        elif self._behind_since is None:
            self._behind_since = time.monotonic()
        state: State
        if self._connected:
            state = "replaying" if ordering.replaying else "live"
        else:
            state = "disconnected" if self._dropped else "connecting"
        if state != self.state:
            self._state_since = time.monotonic()
            self.state = state
            self.ever_live |= state == "live"
            self._intake.on_state_change()
        if self.link.paused and len(ordering.held) < _MOST_HELD:
            self.link.resume()

    def mark(self, what: Mark) -> None:
        if self.due:
            self._intake.ingest()
        self._intake.index.mark(self.number, what)
        if what in _MARK_NOTICES:
            self._say(_MARK_NOTICES[what])

    def ask(self, first: int) -> None:
        self.stop_asking()
        if self.replay_url is not None:
            self._replay = self._replays.ask(self.replay_url, self.link.attempt, first, self)

    def stop_asking(self) -> None:
        if self._replay is not None:
            self._replay.close()
            self._replay = None

    def _say(self, subject: str, level: int = logging.WARNING) -> None:
        self._intake.notices.say(level, f"{self._owner} at {self.link.url}", subject)
