"""The router's last choices, for the moment before an engine's events confirm them."""

from bisect import bisect_left, bisect_right
from collections import deque
from operator import attrgetter
from typing import NamedTuple

from kvconductor._common.registration import WorkerKey

_TOKEN_BYTES = 4
_MAX_BYTES = 64 * 2**20
_MAX_CHOICES = 8192
# How far a lookup goes to either side, in choices and in distinct workers.
_REACH = 32
_WORKERS_A_SIDE = 2
# A shorter common prefix than this share of the prompt changes no choice, so it is not measured.
_SMALLEST_SHARE = 1 / 8


class _Choice(NamedTuple):
    identity: str
    prompt: bytes
    worker: WorkerKey
    expires: float


_prompt_of = attrgetter("prompt")


class RecentChoices:
    """Packed prompts in sorted order, where those with the longest common prefix are neighbours.

    That needs no block size and no work per block or per worker, only a few comparisons of memory.
    """

    def __init__(self, lifetime_secs: float) -> None:
        self._lifetime_secs = lifetime_secs
        self._by_age: deque[_Choice] = deque()
        self._by_identity: dict[str, list[_Choice]] = {}
        self._bytes = 0

    def add(self, identity: str, prompt: bytes, worker: WorkerKey, now: float) -> None:
        choice = _Choice(identity, prompt, worker, now + self._lifetime_secs)
        choices = self._by_identity.setdefault(identity, [])
        # After its equals, so that the oldest of them is always the first.
        choices.insert(bisect_right(choices, prompt, key=_prompt_of), choice)
        self._by_age.append(choice)
        self._bytes += len(prompt)
        while self._bytes > _MAX_BYTES or len(self._by_age) > _MAX_CHOICES:
            self._forget_oldest()

    def shared_tokens(self, identity: str, prompt: bytes, now: float) -> dict[WorkerKey, int]:
        """The workers that were just sent the most of this prompt, and how many of its tokens."""
        while self._by_age and self._by_age[0].expires <= now:
            self._forget_oldest()
        choices = self._by_identity.get(identity)
        if not choices:
            return {}
        at = bisect_right(choices, prompt, key=_prompt_of)
        view = memoryview(prompt)
        least = int(len(prompt) * _SMALLEST_SHARE) // _TOKEN_BYTES + 1
        head = view[: least * _TOKEN_BYTES]
        shared: dict[WorkerKey, int] = {}
        for side in (reversed(choices[max(0, at - _REACH) : at]), choices[at : at + _REACH]):
            seen: set[WorkerKey] = set()
            for _, other, worker, _ in side:
                if worker in seen:
                    continue
                if len(seen) == _WORKERS_A_SIDE or not other.startswith(head):
                    break
                seen.add(worker)
                shared[worker] = _common_tokens(view, other, shared.get(worker, len(head) // _TOKEN_BYTES))
        return shared

    def _forget_oldest(self) -> None:
        identity, prompt, _, _ = self._by_age.popleft()
        choices = self._by_identity[identity]
        del choices[bisect_left(choices, prompt, key=_prompt_of)]
        if not choices:
            del self._by_identity[identity]
        self._bytes -= len(prompt)


def _common_tokens(prompt: memoryview, other: bytes, at_least: int) -> int:
    """The length of the common prefix, or `at_least` if that is more."""
    if other.startswith(prompt):
        return len(prompt) // _TOKEN_BYTES
    low, high = at_least, min(len(prompt), len(other)) // _TOKEN_BYTES
    if not other.startswith(prompt[: low * _TOKEN_BYTES]):
        return at_least
    while low < high:
        middle = (low + high + 1) // 2
        if other.startswith(prompt[low * _TOKEN_BYTES : middle * _TOKEN_BYTES], low * _TOKEN_BYTES):
            low = middle
        else:
            high = middle - 1
    return low
