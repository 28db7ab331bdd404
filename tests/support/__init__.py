"""Real publishers, real server processes and waiting, for every test."""

from tests.support.events import A, B, C, D, X, cleared, pool_event, removed, stored
from tests.support.publisher import Publisher
from tests.support.recordings import frames_of, read_recording
from tests.support.server import Server, free_port, serve
from tests.support.waiting import (
    follow,
    listed,
    matched,
    register,
    settle,
    stream_of,
    wait_for_stream,
    wait_until,
)

__all__ = [
    "A",
    "B",
    "C",
    "D",
    "Publisher",
    "Server",
    "X",
    "cleared",
    "follow",
    "frames_of",
    "free_port",
    "listed",
    "matched",
    "pool_event",
    "read_recording",
    "register",
    "removed",
    "serve",
    "settle",
    "stored",
    "stream_of",
    "wait_for_stream",
    "wait_until",
]
