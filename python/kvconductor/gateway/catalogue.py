"""`GET /v1/models`, merged. The engines are asked each time, since only they can judge a client's key."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import aiohttp

from kvconductor.gateway.engines import Engine
from kvconductor.gateway.fleet import Fleet
from kvconductor.gateway.refusals import RefusedError, no_engine


async def list_models(fleet: Fleet, credentials: Mapping[str, str], name: str | None) -> tuple[int, bytes]:
    """The status and the body of the list or, given a `name`, of that model's entry."""
    alike: defaultdict[tuple[str, ...], list[Engine]] = defaultdict(list)
    for engine in fleet.engines.values():
        if engine.is_up and engine.description:
            alike[*engine.description.names, *engine.description.adapters].append(engine)
    answers = await asyncio.gather(*(_ask_one_of(engines, credentials) for engines in alike.values()))
    replies = [answer for answer in answers if answer]
    if not replies:
        raise no_engine()
    lists = [_cards(body) for status, body in replies if status == 200]
    if not lists:
        return replies[0]
    cards = {card_id: card for each in lists for card_id, card in each.items()}
    if name is None:
        return 200, json.dumps({"object": "list", "data": list(cards.values())}).encode()
    if name not in cards:
        raise unknown_model()
    return 200, json.dumps(cards[name]).encode()


def unknown_model() -> RefusedError:
    return RefusedError(404, "No engine serves this model. GET /v1/models lists them.", "model_not_found")


async def _ask_one_of(engines: list[Engine], credentials: Mapping[str, str]) -> tuple[int, bytes] | None:
    for engine in engines:
        try:
            status, body = await engine.get("/v1/models", credentials)
        except aiohttp.ClientError, TimeoutError:
            continue
        if status < 500:
            return status, body
    return None


def _cards(body: bytes) -> dict[str, Any]:
    try:
        return {card["id"]: card for card in json.loads(body)["data"]}
    except ValueError, LookupError, TypeError:
        return {}
