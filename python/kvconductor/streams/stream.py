"""One subscription: a link's messages, put in order, for one stream of the core."""

import itertools
import logging
import time
from collections import Counter
from typing import Any, Literal

from kvconductor.streams.intake import Intake
from kvconductor.streams.ordering import Mark, Ordering, Position
from kvconductor.streams.replay import Replay, Replays
from kvconductor.streams.standby import Standby
from kvconductor.streams.transport.link import Link
from kvconductor.streams.transport.receive import Message

type State = Literal["connecting", "live", "replaying", "disconnected"]

# While a replay runs, live batches beyond these limits wait in the socket and then at the publisher.
_MOST_HELD = 1000
_MOST_HELD_BYTES = 8 << 20
_SLOW_REPLAY_SECS = 1

_MARK_NOTICES = {
    "gap": "batches are missing for good",
    "restarted": "the publisher has restarted",
}
_ids = itertools.count(1)


class Stream:
    """It belongs to the loop. Other threads may call `status` and `replay_seconds`, and read attributes.

    Whatever changes it lists it in `Intake.changed`, so that `on_applied` follows at the end of the round.
    """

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
        self.number = number  # in the index
        self.link = link
        self.replay_url = replay_url
        self.ordering = Ordering(self, can_replay=replay_url is not None, position=position)
        self.state: State = "connecting"
        self.ever_connected = False
        self.ever_live = False
        self._id = next(_ids)
        self._intake = intake
        self._replays = replays
        self._owner = owner
        self._connected = False
        self._dropped = False
        self._reconnects = 0
        self._malformed = 0
        self._last_seq = self.ordering.last
        self._state_since = time.monotonic()
        self._backlog = False
        self._behind_since: float | None = None
        self._replay: Replay | None = None
        self._last_request_unanswered = False
        self._replayed_events = 0
        self._replayed_skipped: Counter[str] = Counter()
        self._read_block_size()

    def status(self) -> dict[str, Any] | None:
        """Ours and the core's, unless the stream has gone."""
        with self._intake.counting:
            own = self._own_status()  # first, so that the core's figures are no older than `last_seq`
            status = self._intake.index.stream_status(self.number)
        return None if status is None else own | status

    def _own_status(self) -> dict[str, Any]:
        # The state is read first and written last, so `live` never comes with an older number.
        state, behind_since, now = self.state, self._behind_since, time.monotonic()
        return {
            "stream_id": self._id,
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
            "replay_seconds": self.replay_seconds(),
            "replay_unanswered": self._last_request_unanswered and state == "live",
            "replayed_events": self._replayed_events,
            "replayed_skipped": dict(self._replayed_skipped),
            **vars(self.ordering.counters),
        }

    def replay_seconds(self) -> float:
        """How long the current replay has run, with its repeated requests."""
        return round(time.monotonic() - self._state_since, 3) if self.state == "replaying" else 0.0

    def drop(self) -> None:
        """Hides the blocks. Whoever publishes next must prove to be the same publisher."""
        self._intake.changed[self.number] = self
        self._connected, self._dropped, self._backlog = False, True, False
        self._last_request_unanswered = False
        self.ordering.disconnected()

    def move(self, link: Link, replay_url: str | None) -> None:
        """The caller then has the link listen to it."""
        self.drop()
        self.link, self.replay_url = link, replay_url
        self.ordering.can_replay = replay_url is not None

    def stand_by(self) -> Standby:
        """Stops applying batches, and keeps those that come for `resume`."""
        ordering = self.ordering
        is_current = self._connected and not ordering.hidden and not ordering.held
        if self._connected:
            self.drop()
        standby = Standby(self.link)
        standby.position_right_at = time.monotonic() if is_current else None
        return standby

    def resume(self, standby: Standby) -> None:
        following = standby.following(self.ordering.position)
        if following is not None:
            self.ordering.same_publisher()
        self.link.listen(self)
        self.on_messages(list(standby.messages) if following is None else following)

    def close(self) -> None:
        """Its link is left to the caller, who may give it to another stream."""
        self.stop_asking()
        self._intake.changed.pop(self.number, None)
        self.state = "disconnected"

    # What the link calls.

    def on_connected(self) -> None:
        self._intake.changed[self.number] = self
        self._reconnects += self.ever_connected
        self._connected = self.ever_connected = True
        self.ordering.connected()

    def on_messages(self, messages: list[Message]) -> bool:
        self._intake.changed[self.number] = self
        live, from_bytes = self.ordering.live, int.from_bytes
        for frames in messages:
            if len(frames) >= 3 and len(frames[1]) == 8:
                live(from_bytes(frames[1]), frames[2])
            else:
                self._malformed += 1
                self._say("skipped a message that is not [topic, sequence number, payload]")
        return not self.ordering.held or self._can_hold_more()

    def on_backlog(self, waiting: bool) -> None:
        self._intake.changed[self.number] = self
        self._backlog = waiting

    def on_lost(self, unread: list[Message], *, mixed: bool) -> None:
        try:
            if not (mixed and self.ordering.can_replay):  # a replay tells the two publishers apart
                self.on_messages(unread)
        finally:
            self.drop()
        self._say("the connection dropped")

    # What a replay calls.

    def on_replayed(self, number: int, payload: bytes) -> None:
        self._intake.changed[self.number] = self
        self._last_request_unanswered = False
        self.ordering.replayed(number, payload)

    def on_replay_ended(self) -> None:
        self._intake.changed[self.number] = self
        self._last_request_unanswered = False
        self.ordering.replay_ended()

    def on_replay_stalled(self, *, answered: bool) -> None:
        self._intake.changed[self.number] = self
        self._last_request_unanswered = not answered
        self.ordering.replay_stalled()
        # Not said sooner, since the first sign of an engine's death may be a request that it leaves open.
        if not self.ordering.replaying:
            self._say("a replay did not come to its end" if answered else "the replay socket does not answer")

    # What the intake calls.

    def on_reason(self, reason: str) -> None:
        if reason == "became_worker":
            self._intake.on_state_change()
            self._say("carries an engine's events, so it is a worker and no pool", logging.INFO)
        elif reason == "block_size_adopted":
            self._read_block_size()
            self._intake.on_state_change()
            self._say(f"adopted the block size of its events, {self.block_size}")
        else:
            self._say(f"skipped an event: {reason}")

    def on_replay_applied(self, events: int, skipped: Counter[str]) -> None:
        self._replayed_events += events
        self._replayed_skipped = self._replayed_skipped + skipped  # a new one, since other threads read it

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
            self._enter(state)
        if self.link.paused and self._can_hold_more():
            self.link.resume()

    # What the ordering calls.

    def mark(self, what: Mark) -> None:
        if self.ordering.due:
            self._intake.ingest()
        self._intake.index.mark(self.number, what)
        if what in _MARK_NOTICES:
            self._say(_MARK_NOTICES[what])

    def ask(self, first: int) -> None:
        self.stop_asking()
        if self.replay_url is not None:
            self._replay = Replay(self._replays, self.replay_url, self.link.attempt, first, self)
            self._replays.ask(self._replay, after_silence=self._last_request_unanswered)

    def stop_asking(self) -> None:
        if self._replay is not None:
            self._replay.close()
            self._replay = None

    def _enter(self, state: State) -> None:
        self._state_since = time.monotonic()
        self.state = state
        self.ever_live |= state == "live"
        self._intake.on_state_change()
        if state == "replaying":
            self._watch_replay(self._state_since)

    def _watch_replay(self, began_at: float) -> None:
        def look() -> None:
            if self.state == "replaying" and self._state_since == began_at:
                self._watch_replay(began_at)
                self._intake.changed[self.number] = self
                self.ordering.replay_is_slow()

        self._replays.sockets.loop.later(_SLOW_REPLAY_SECS, look)

    def _can_hold_more(self) -> bool:
        held = self.ordering.held
        return len(held) < _MOST_HELD and sum(len(payload) for _, payload in held) < _MOST_HELD_BYTES

    def _read_block_size(self) -> None:
        status = self._intake.index.stream_status(self.number)
        self.block_size = status["block_size"] if status else 0  # the one in use

    def _say(self, subject: str, level: int = logging.WARNING) -> None:
        self._intake.notices.say(level, f"{self._owner} at {self.link.url}", subject)
