"""Keeps what a link receives while its stream's saved position is being fetched."""

from collections import deque

from kvconductor.streams.ordering import Position, digest
from kvconductor.streams.transport.link import Link
from kvconductor.streams.transport.receive import Message

_MOST_BYTES = 8 << 20  # beyond that the oldest go, since a snapshot that is yet to come will hold them


class Standby:
    """`needed` is the number that a snapshot must have reached for the kept batches to go on from it."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.needed: int | None = None
        self.messages: deque[Message] = deque()
        self.position_right_at: float | None = None  # when the stream's position was known to be current
        self._bytes = 0
        link.listen(self)

    def following(self, position: Position | None) -> list[Message] | None:
        """The messages after `position`, if the link is known to have met its publisher. Otherwise None."""
        right_at, connected_at = self.position_right_at, self.link.connected_at
        if position is None or right_at is None or connected_at is None or connected_at > right_at:
            return None
        messages = list(self.messages)
        if not messages or _number(messages[0]) == position.number + 1:
            return messages
        for at, frames in enumerate(messages):
            if _number(frames) == position.number and digest(frames[2]) == position.sha256:
                return messages[at + 1 :]
        return None

    def on_connected(self) -> None:
        pass

    def on_backlog(self, waiting: bool) -> None:
        pass

    def on_messages(self, messages: list[Message]) -> bool:
        for frames in messages:
            if self.needed is None and (number := _number(frames)) is not None:
                self.needed = number - 1
            self.messages.append(frames)
            self._bytes += _size(frames)
        while self._bytes > _MOST_BYTES and len(self.messages) > 1:
            self._bytes -= _size(self.messages.popleft())
        return True

    def on_lost(self, unread: list[Message], *, mixed: bool) -> None:
        self.messages.clear()
        self.needed, self._bytes = None, 0


def _number(frames: Message) -> int | None:
    return int.from_bytes(frames[1]) if len(frames) >= 3 and len(frames[1]) == 8 else None


def _size(frames: Message) -> int:
    return sum(frame.__sizeof__() for frame in frames)
