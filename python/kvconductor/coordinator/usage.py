"""What one parsed reply, or one event of a streamed reply, says about the prefill."""

from collections.abc import Mapping
from typing import Any, NamedTuple

type Body = Mapping[str, Any]

# Engines send these events while the request still waits in their queue.
_EARLY_EVENTS = ("response.created", "response.queued", "response.in_progress", "ping", "error")


class Usage(NamedTuple):
    prompt_tokens: int | None
    cached_tokens: int | None
    is_settled: bool = True
    """If not, a later frame may still bring the count."""


def shows_output(body: Body) -> bool:
    """Whether the prefill must have ended for the engine to send this."""
    kind = body.get("type")
    if kind == "message_start":
        # vLLM sends it after the prefill, with the counts. Other servers send it at once, with zeros.
        usage = _part(_part(body, "message"), "usage")
        return bool(usage.get("input_tokens") or usage.get("cache_read_input_tokens"))
    return kind not in _EARLY_EVENTS and not body.get("error") and body.get("object") != "error"


def usage_in(body: Body) -> Usage | None:
    """Reads Chat, Completions, Responses and Messages, SGLang's /generate, and a plain count."""
    kind = body.get("type")
    usage = _part(body, "usage") or _part(_part(body, "response") or _part(body, "message"), "usage")
    if not usage:
        counts = _part(body, "meta_info") or body
        cached = _count(counts, "cached_tokens" if "cached_tokens" in counts else "num_cached_tokens")
        return None if cached is None else Usage(_count(counts, "prompt_tokens"), cached)
    if "cache_read_input_tokens" in usage or kind in ("message", "message_start", "message_delta"):
        return _messages_usage(usage, is_start=kind == "message_start")
    prompt_tokens = _count(usage, "prompt_tokens") or _count(usage, "input_tokens")
    details = _part(usage, "prompt_tokens_details") or _part(usage, "input_tokens_details")
    if (cached := _count(details, "cached_tokens")) is not None:
        return Usage(prompt_tokens, cached)
    # Engines leave the details out of a complete miss, but also out of the running usage of each chunk.
    choices = body.get("choices")
    if isinstance(choices, list) and any(map(_goes_on, choices)):
        return Usage(prompt_tokens, None, is_settled=False)
    # The last text of a streamed completion looks like a whole one, so only the closing usage settles it.
    return Usage(prompt_tokens, 0, is_settled=choices == [])


def _messages_usage(usage: Body, *, is_start: bool) -> Usage:
    """Here `input_tokens` leaves out what was read from the cache or written to it."""
    cached = _count(usage, "cache_read_input_tokens") or 0
    total = _count(usage, "input_tokens")
    if total is not None:
        total += cached + (_count(usage, "cache_creation_input_tokens") or 0)
    if is_start and not cached:
        return Usage(total, None, is_settled=False)
    return Usage(total, cached)


def _goes_on(choice: object) -> bool:
    return isinstance(choice, Mapping) and (
        "delta" in choice or ("text" in choice and choice.get("finish_reason") is None)
    )


def _part(body: Body, key: str) -> Body:
    part = body.get(key)
    return part if isinstance(part, Mapping) else {}


def _count(body: Body, key: str) -> int | None:
    count = body.get(key)
    return count if type(count) is int and count >= 0 else None
