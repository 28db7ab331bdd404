"""Finds the cached-token count in an engine's response."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

type Frame = Mapping[str, Any] | str | bytes
"""A response or one chunk of it: parsed, as JSON text, or as whole lines of server-sent events."""

# The OpenAI APIs of vLLM and SGLang, SGLang's /generate, and a plain count.
_COUNT_PATHS = (
    ("usage", "prompt_tokens_details", "cached_tokens"),
    ("usage", "input_tokens_details", "cached_tokens"),
    ("meta_info", "cached_tokens"),
    ("num_cached_tokens",),
    ("cached_tokens",),
)


def cached_tokens(frame: Frame) -> int | None:
    """None for a frame that does not say."""
    for body in [frame] if isinstance(frame, Mapping) else _parse(frame):
        for path in _COUNT_PATHS:
            count = _dig(body, path)
            if type(count) is int and count >= 0:
                return count
        if _is_final_usage(body):
            return 0  # Engines leave the details out of a complete miss.
    return None


def _is_final_usage(body: Any) -> bool:
    usage = _dig(body, ("usage",))
    return isinstance(usage, Mapping) and ("prompt_tokens_details" in usage or body.get("choices") == [])


def _parse(frame: str | bytes) -> list[Any]:
    data = frame.encode(errors="replace") if isinstance(frame, str) else frame
    if b"usage" not in data and b"cached_tokens" not in data:
        return []
    events = [line[5:] for line in data.splitlines() if line.startswith(b"data:")]
    bodies = []
    for text in events or [data]:
        with suppress(ValueError):  # "[DONE]", for one; accounting must never break a response.
            bodies.append(json.loads(text))
    return bodies


def _dig(value: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
