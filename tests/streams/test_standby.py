"""Whether the batches that a link has kept go on from a snapshot's position."""

from types import SimpleNamespace

import pytest

from kvconductor.streams.ordering import Position, digest
from kvconductor.streams.standby import Standby


def message(number, life="a"):
    return [b"", number.to_bytes(8), f"{life} {number}".encode()]


@pytest.mark.parametrize(
    ("kept", "life", "connected_at", "expected"),
    [
        ([], "a", 1, []),
        ([6, 7], "a", 1, [6, 7]),
        ([4, 5, 6], "a", 1, [6]),
        ([7, 8], "a", 1, None),
        ([4, 5, 6], "restarted", 1, None),
        ([0, 1], "restarted", 1, None),
        ([6, 7], "a", 3, None),
    ],
)
def test_following(kept, life, connected_at, expected):
    standby = Standby(SimpleNamespace(listen=lambda _: None, connected_at=connected_at))
    standby.position_right_at = 2
    standby.on_messages([message(number, life) for number in kept])
    following = standby.following(Position(5, digest(b"a 5")))
    assert following == (expected and [message(number) for number in expected])
    assert standby.needed == (kept[0] - 1 if kept else None)
