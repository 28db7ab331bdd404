"""Made-up agent traffic: chats that share a long header of instructions and tools, and grow at every turn."""

import itertools
import random
from dataclasses import dataclass, fields

from kvconductor.errors import InvalidInputError
from kvconductor.simulation.trace import Request

_TOKENS_PER_ID = 64
# The spread of sizes: nine in ten lie between a third of the mean and twice it.
_SIGMA = 0.55


@dataclass(slots=True)
class _Chat:
    number: int
    turns_left: int
    length: int
    hash_ids: list[int]


@dataclass(frozen=True, kw_only=True)
class AgentTraffic:
    """`turns` and the sizes of messages are means. Each chat varies around them."""

    chats: int = 400
    at_once: int = 100
    """Chats under way at any time. When one ends, the next begins."""
    turns: int = 8
    headers: int = 1
    """Different agents. The second has half as many chats as the first, the third a third, and so on."""
    header_tokens: int = 6000
    first_tokens: int = 2000
    turn_tokens: int = 500
    """What each later turn adds, the last answer included."""
    seed: int = 0

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            least = 0 if name in ("header_tokens", "seed") else 1
            if getattr(self, name) < least:
                raise InvalidInputError(f"{name}: must be at least {least}, got {getattr(self, name)}")

    def trace(self) -> list[Request]:
        chance, fresh = random.Random(self.seed), itertools.count(1)
        headers = [
            list(itertools.islice(fresh, self.header_tokens // _TOKENS_PER_ID)) for _ in range(self.headers)
        ]
        popularity = [1 / rank for rank in range(1, self.headers + 1)]

        def around(mean: float) -> int:
            return max(1, round(mean * chance.lognormvariate(-(_SIGMA**2) / 2, _SIGMA)))

        def begin(number: int) -> _Chat:
            [header] = chance.choices(headers, popularity)
            return _Chat(
                number, around(self.turns), self.header_tokens + around(self.first_tokens), [*header]
            )

        waiting = map(begin, range(self.chats))
        under_way = list(itertools.islice(waiting, self.at_once))
        requests, moment = [], 0.0
        while under_way:
            moment += chance.expovariate()
            chat = under_way[at := chance.randrange(len(under_way))]
            chat.hash_ids += itertools.islice(fresh, chat.length // _TOKENS_PER_ID - len(chat.hash_ids))
            added = around(self.turn_tokens)
            requests.append(
                Request(
                    timestamp=moment,
                    input_length=chat.length,
                    output_length=added // 4,
                    hash_ids=[*chat.hash_ids],
                    tokens_per_id=_TOKENS_PER_ID,
                    conversation=chat.number,
                )
            )
            chat.length += added
            chat.turns_left -= 1
            if not chat.turns_left:
                under_way[at : at + 1] = itertools.islice(waiting, 1)
        return requests
