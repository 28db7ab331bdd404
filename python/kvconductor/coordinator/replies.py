"""Follows an engine's reply, however it is cut into frames, as far as a router needs to."""

import json
import re
from collections.abc import Buffer, Mapping

from kvconductor.coordinator.usage import Body, shows_output, usage_in

type Frame = Body | str | Buffer
"""A reply or a part of it: a parsed body or event, or any stretch of JSON text or of server-sent events."""

# A longer event or body is passed over, so that no reply makes the router hold more.
_LONGEST_BODY = 16 * 2**20
_DATA = b"data:"
_OTHER_FIELDS = (b":", b"event:", b"id:", b"retry:")
_LINE_END = re.compile(rb"[\r\n]")
# Every key that holds a count ends so, which spares nearly all events the parser.
_MAY_HOLD_COUNT = b'_tokens"'
_parse_first = json.JSONDecoder().raw_decode


class Reply:
    __slots__ = ("_pending", "cached_tokens", "has_output", "is_settled", "prompt_tokens")

    def __init__(self) -> None:
        self.has_output = False
        """Whether the prefill has ended."""
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.is_settled = False
        """Whether `cached_tokens` is the engine's last word."""
        self._pending = bytearray()

    def read(self, frame: Frame) -> bool:
        """Returns False if the frame cannot have changed anything."""
        if self.is_settled:
            return False
        if type(frame) is not bytes:
            if isinstance(frame, Mapping):
                self._read_body(frame)
                return True
            frame = frame.encode(errors="replace") if isinstance(frame, str) else bytes(frame)
        is_whole_events = not self._pending and frame.startswith((_DATA, b"event:")) and frame[-1] == 10
        if is_whole_events and self.has_output and frame.find(_MAY_HOLD_COUNT) < 0:
            return False
        self._read_text(frame)
        return True

    def _read_text(self, text: bytes) -> None:
        pending = self._pending
        if text.startswith(_DATA) and pending.startswith(_OTHER_FIELDS):
            pending.clear()  # The caller hands over lines without their ends.
        start = len(pending)
        pending += text if pending else text.lstrip()
        while pending and self._take(start):
            start = 0
        if len(pending) > _LONGEST_BODY:
            self.has_output = True
            pending.clear()

    def _take(self, start: int) -> bool:
        """Reads the first line or body of what is pending, if it is complete. No line ends before `start`."""
        pending = self._pending
        if pending.startswith(b"{"):
            return self._take_json(0)
        if end := _LINE_END.search(pending, start):
            self._read_line(pending[: end.start()])
            del pending[: end.end()]
            return True
        if pending.startswith(_DATA):
            return self._take_json(len(_DATA))
        if not any(field.startswith(pending[: len(field)]) for field in (_DATA, *_OTHER_FIELDS)):
            self.has_output = True  # It is neither JSON nor an event, but the engine is answering.
            pending.clear()
        return False

    def _read_line(self, line: bytearray) -> None:
        if line.startswith(_OTHER_FIELDS) or (self.has_output and _MAY_HOLD_COUNT not in line):
            return
        data = line.removeprefix(_DATA).strip()
        if data.startswith(b"{"):
            self._read_json(data)
        elif data and data != b"[DONE]":
            self.has_output = True

    def _take_json(self, start: int) -> bool:
        """Only the parser can tell whether JSON without a line end is complete."""
        pending = self._pending
        if not pending[-8:].rstrip().endswith(b"}") or (rest := self._read_json(pending[start:])) is None:
            return False
        pending[:] = rest.lstrip().encode()
        return True

    def _read_json(self, data: bytearray) -> str | None:
        """Returns what follows the first value, or None if there is no whole one."""
        text = data.decode(errors="replace").lstrip()
        try:
            body, end = _parse_first(text)
        except ValueError, RecursionError:  # Accounting must never break a response.
            return None
        if isinstance(body, dict):
            self._read_body(body)
        return text[end:]

    def _read_body(self, body: Body) -> None:
        if self.is_settled or not shows_output(body):
            return
        self.has_output = True
        if usage := usage_in(body):
            self.prompt_tokens = usage.prompt_tokens or self.prompt_tokens
            if usage.cached_tokens is not None:
                self.cached_tokens, self.is_settled = usage.cached_tokens, usage.is_settled
