"""Notices that an engine's prompts differ from ours, because its template or tokenizer does."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from kvconductor._core import Request
from kvconductor.errors import InvalidInputError, NotRenderableError, UnavailableError
from kvconductor.rendering.engine import CHAT, COMPLETIONS
from kvconductor.rendering.files import Json

_log = logging.getLogger(__name__)

# So many differing counts among the latest are drift. A single odd request is not.
_DIFFERING_COUNTS, _LATEST_COUNTS = 3, 32
_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS = 60, 3600
_UNREACHABLE_PAUSE_SECS = 10

_TEXT = "Tide at 14:15 is 1234567.89 m, isn't it?\n\n\tdef f(x):  return  cafe\u0301 潮汐 🌊 "
_ASK = {"role": "user", "content": _TEXT}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": '{"port":"Öban"}'}}
_SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
_TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": _SCHEMA}}]
_PROBES: list[tuple[str, str, Json]] = [
    ("a plain text", COMPLETIONS, {"prompt": _TEXT}),
    ("a first turn", CHAT, {"messages": [_ASK]}),
    (
        "a second turn",
        CHAT,
        {
            "messages": [
                {"role": "system", "content": "Be brief."},
                _ASK,
                {"role": "assistant", "content": "Yes.", "reasoning_content": "Look it up."},
                {
                    "role": "user",
                    "content": [{"type": "text", "text": "And"}, {"type": "text", "text": "then?"}],
                },
            ]
        },
    ),
    (
        "a tool call",
        CHAT,
        {
            "messages": [
                _ASK,
                {"role": "assistant", "content": "", "tool_calls": [_CALL]},
                {"role": "tool", "content": "4.2", "tool_call_id": "call00001"},
            ],
            "tools": _TOOLS,
        },
    ),
    ("tools that must not be called", CHAT, {"messages": [_ASK], "tools": _TOOLS, "tool_choice": "none"}),
    ("a reasoning effort", CHAT, {"messages": [_ASK], "reasoning_effort": "high"}),
]

type Render = Callable[[Request, str], Sequence[int]]


def first_difference(ours: Sequence[int], theirs: Sequence[int]) -> int | None:
    differing = (at for at, (one, other) in enumerate(zip(ours, theirs, strict=False)) if one != other)
    return next(differing, None if len(ours) == len(theirs) else min(len(ours), len(theirs)))


def probe(here: Render, engine: Render, model: str | None) -> str | None:
    """Renders a few requests in both places, and says which came out differently."""
    for name, route, body in _PROBES:
        request = Request(body | {"model": model} if model else body)
        try:
            theirs = engine(request, route)
        except InvalidInputError, NotRenderableError:  # such as tools, for an engine without a tool parser
            continue
        try:
            if (at := first_difference(here(request, route), theirs)) is not None:
                return f"the engine renders {name} differently, from token {at} on"
        except InvalidInputError:
            return f"the engine renders {name}, which the template here refuses"
        except NotRenderableError:
            continue
    return None


class Drift:
    """Once noticed, drift stands for a pause that doubles each time. Then the probes decide again."""

    def __init__(self, model: str) -> None:
        self.reason: str | None = None
        self.due = math.inf  # by time.monotonic: when to probe next
        self.counts_compared = self.counts_differed = 0
        self._model = model
        self._latest: deque[bool] = deque(maxlen=_LATEST_COUNTS)
        self._pause = _FIRST_PAUSE_SECS
        self._lock = threading.Lock()

    def compare_counts(self, ours: int, theirs: int) -> None:
        with self._lock:
            if self.reason is not None:
                return
            self.counts_compared += 1
            self._latest.append(ours != theirs)
            if ours != theirs:
                self.counts_differed += 1
                if sum(self._latest) >= _DIFFERING_COUNTS:
                    self._notice(
                        f"the engine's prompts have other lengths, last {theirs} tokens for our {ours}"
                    )

    def check(self, probe: Callable[[], str | None]) -> None:
        try:
            difference = probe()
        except UnavailableError as error:
            _log.info("%s: cannot compare prompts with the engine's yet: %s", self._model, error)
            self.due = time.monotonic() + _UNREACHABLE_PAUSE_SECS
            return
        with self._lock:
            if difference is not None:
                self._notice(difference)
            elif self.reason is not None and self.due == math.inf:  # else counts have differed meanwhile
                _log.info("%s: rendering requests here again", self._model)
                self.reason = None

    def check_in_background(self, probe: Callable[[], str | None]) -> None:
        with self._lock:
            if self.due > time.monotonic():  # another thread came first
                return
            self.due = math.inf
        threading.Thread(target=self.check, args=[probe], name="kvconductor-probe", daemon=True).start()

    def _notice(self, difference: str) -> None:
        reason = f"{difference}; its template, tokenizer or flags differ from ours"
        if self.reason is None:
            _log.warning("%s: %s. Requests are not rendered here until that ends.", self._model, reason)
        self.reason, self.due = reason, time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECS)
        self._latest.clear()
