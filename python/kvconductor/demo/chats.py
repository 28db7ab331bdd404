"""Agent traffic as chat requests, and a client that sends it."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import aiohttp

from kvconductor.errors import UnavailableError

type Chat = list[bytes]
"""The body of each of its turns."""


@dataclass(frozen=True)
class ChatShape:
    """Agents start with one of a few long headers, and each turn repeats the one before and adds to it."""

    headers: int
    header_words: int
    first_words: int
    turn_words: int
    turns: int
    reply_tokens: int = 4
    stream: bool = True

    def chats(self, model: str, words: Sequence[str], seed: int) -> Iterator[Chat]:
        chance = random.Random(seed)

        def text(count: int) -> str:
            return " ".join(chance.choices(words, k=count))

        headers = [text(self.header_words) for _ in range(self.headers)]
        options: dict[str, object] = {"model": model, "max_tokens": self.reply_tokens}
        if self.stream:
            options |= {"stream": True, "stream_options": {"include_usage": True}}
        while True:
            messages = [
                {"role": "system", "content": chance.choice(headers)},
                {"role": "user", "content": text(self.first_words)},
            ]
            chat = []
            for _ in range(self.turns):
                chat.append(json.dumps({**options, "messages": messages}).encode())
                messages.append({"role": "assistant", "content": text(self.turn_words // 4)})
                messages.append({"role": "user", "content": text(self.turn_words - self.turn_words // 4)})
            yield chat


@dataclass
class Outcome:
    first_token_secs: list[float] = field(default_factory=list)  # of each request

    @property
    def mean_first_token_secs(self) -> float:
        return sum(self.first_token_secs) / len(self.first_token_secs)


async def send_chats(
    chats: Iterable[Chat], urls: Sequence[str], *, at_once: int, pause_secs: float, seed: int = 0
) -> Outcome:
    """Each request goes to the next of `urls`. An agent waits `pause_secs` on average before a turn."""
    waiting, next_url, outcome = iter(chats), itertools.cycle(urls).__next__, Outcome()

    async def agent(session: aiohttp.ClientSession, chance: random.Random) -> None:
        for chat in waiting:
            for body in chat:
                await asyncio.sleep(chance.uniform(0, 2 * pause_secs))
                outcome.first_token_secs.append(await ask(session, next_url(), body))

    async with new_session() as session, asyncio.TaskGroup() as agents:
        for number in range(at_once):
            agents.create_task(agent(session, random.Random(f"{seed} {number}")))
    return outcome


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), headers={"content-type": "application/json"}
    )


async def ask(session: aiohttp.ClientSession, url: str, body: bytes) -> float:
    """Reads the whole reply, and returns the seconds until its first byte."""
    start = time.monotonic()
    async with session.post(f"{url}/v1/chat/completions", data=body) as reply:
        if reply.status != 200:
            raise UnavailableError(f"{url} answered {reply.status}: {await reply.text()}")
        await reply.content.readany()
        first_byte = time.monotonic()
        await reply.read()
    return first_byte - start
