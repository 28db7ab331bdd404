"""Builds the replies that grow with the fleet, such as `/status`, without holding up queries.

They are built on a thread, which gives up Python's lock only between two calls into C. So no call may take
long: lists are encoded an item at a time, and the garbage collector waits.
"""

import asyncio
import gc
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

_ROWS_A_TURN = 16
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


class SharedBuild:
    """Readers who wait at the same time get one reply, which is begun after the last of them has asked."""

    def __init__(self, build: Callable[[], bytes], turn: asyncio.Lock) -> None:
        self._build = build
        self._turn = turn
        self._next: asyncio.Task[bytes] | None = None

    async def read(self) -> bytes:
        if self._next is None:
            self._next = asyncio.create_task(self._build_in_turn())
        return await asyncio.shield(self._next)

    async def _build_in_turn(self) -> bytes:
        async with self._turn:
            self._next = None
            return await asyncio.to_thread(self._build)


def giving_way[T](rows: Iterable[T]) -> Iterator[T]:
    """Sleeps now and then, for rows that come from the core.

    Each call into the core lets go of Python's lock for an instant. That is too short for the event loop to
    take it, and restarts the time after which the loop would demand it.
    """
    for number, row in enumerate(rows):
        if number % _ROWS_A_TURN == 0:
            time.sleep(1e-5)
        yield row


def without_collections(build: Callable[[], bytes]) -> Callable[[], bytes]:
    """Thousands of short-lived rows would start a collection that walks every stream's objects."""

    def paused() -> bytes:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return build()
        finally:
            if was_enabled:
                gc.enable()

    return paused


def consume_as_json(document: Mapping[str, Any]) -> bytes:
    """A value may be an iterator. One that is a list is emptied, since freeing it at once takes long too."""
    fields = []
    for name, value in document.items():
        if isinstance(value, list | Iterator):
            items = _drain(value) if isinstance(value, list) else value
            encoded = b"[%b]" % b",".join([_encode(item).encode() for item in items])
        else:
            encoded = _encode(value).encode()
        fields.append(b"%b:%b" % (_encode(name).encode(), encoded))
    return b"{%b}" % b",".join(fields)


def _drain(items: list[Any]) -> Iterator[Any]:
    items.reverse()
    while items:
        yield items.pop()
