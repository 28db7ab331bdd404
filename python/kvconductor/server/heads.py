"""Recognises a query's head without parsing it: a client sends the same one each time, but for the length."""

from collections.abc import Iterable
from typing import NamedTuple

_MOST_DIGITS = 18


class QueryHead(NamedTuple):
    """What the index needs of it."""

    by_hash: bool
    content_type: bytes
    query_string: bytes
    accept: bytes


class UsualHead:
    """A head that the parser and the guard have passed, written out again around its length."""

    __slots__ = ("_after", "_before", "_max_length", "head")

    def __init__(
        self, head: QueryHead, url: bytes, headers: Iterable[tuple[bytes, bytes]], max_length: int
    ) -> None:
        self.head = head
        self._max_length = max_length
        lines = [b"POST %b HTTP/1.1\r\n" % url]
        for name, value in headers:
            if name.lower() == b"content-length":
                self._before, lines = b"".join(lines) + name + b": ", [b"\r\n"]
            else:
                lines.append(b"%b: %b\r\n" % (name, value))
        self._after = b"".join(lines) + b"\r\n"

    def strip_from(self, data: bytes) -> tuple[int, bytes] | None:
        """If `data` begins with such a head, the body's length and what follows the head."""
        if not data.startswith(self._before):
            return None
        start, after = len(self._before), self._after
        end = data.find(after, start, start + _MOST_DIGITS + len(after))
        if (
            end > 0
            and (digits := data[start:end]).isdigit()
            and 0 < (length := int(digits)) <= self._max_length
        ):
            return length, data[end + len(after) :]
        return None
