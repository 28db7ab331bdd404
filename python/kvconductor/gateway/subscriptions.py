"""Keeps the conductor's registrations equal to the event sockets that the engines name."""

import contextlib
import re
from collections import Counter
from collections.abc import Mapping
from typing import Literal, NamedTuple

from kvconductor._common.registration import WorkerKey
from kvconductor.conductor import Conductor
from kvconductor.errors import InvalidInputError, UnavailableError, UnknownInstanceError
from kvconductor.gateway.discovery import Description

type EventState = Literal["followed", "connecting", "off", "unreachable", "ambiguous"]

# A stream that is down for longer, while its engine answers over HTTP, is taken to be out of reach.
_CONNECT_SECS = 3
_ENGINE_TYPES = {"vllm": "vLLM", "sglang": "SGLang"}
_ENGINE_NAME = re.compile(r"([\d.]+|\[.+\]):\d+(/.*)?")


class _Subscription(NamedTuple):
    model: str
    block_size: int
    engine_type: str
    events: str
    replay: str | None


class Subscriptions:
    """Its methods block, so they belong on a thread."""

    def __init__(self, conductor: Conductor) -> None:
        self._conductor = conductor
        # A snapshot may have brought back engines that have left since. The user's own pools are not ours.
        self._made: dict[WorkerKey, _Subscription | None] = {
            (member["instance_id"], member["dp_rank"]): None
            for member in conductor.members()
            if _ENGINE_NAME.fullmatch(member["instance_id"])
        }

    def update(
        self, engines: Mapping[str, Description], *, are_all_known: bool
    ) -> dict[WorkerKey, EventState]:
        """Until `are_all_known`, restored workers stay: their engines may be about to answer."""
        states: dict[WorkerKey, EventState] = {}
        wanted: dict[WorkerKey, _Subscription] = {}
        # Containers on one host may all say tcp://*:5557, and the port is at most one of theirs.
        claims = Counter(rank.events for engine in engines.values() for rank in engine.ranks)
        for name, engine in engines.items():
            for number, events, replay in engine.ranks:
                states[name, number] = "unreachable" if events else "off"
                if events and claims[events] > 1:
                    states[name, number] = "ambiguous"
                elif events:
                    engine_type = _ENGINE_TYPES[engine.kind]
                    wanted[name, number] = _Subscription(
                        engine.names[0], engine.block_size, engine_type, events, replay
                    )

        for key in self._made.keys() - wanted.keys():
            if are_all_known or key in states or self._made[key]:
                self._remove(key)
        for key, subscription in wanted.items():
            if self._made.get(key) != subscription:
                self._add(key, subscription)

        for stream in self._conductor.streams():
            if (key := (stream["instance_id"], stream["dp_rank"])) in wanted:
                if stream["state"] == "live":
                    states[key] = "followed"
                elif stream["state"] == "replaying" or stream["state_seconds"] < _CONNECT_SECS:
                    states[key] = "connecting"
        return states

    def _add(self, key: WorkerKey, subscription: _Subscription) -> None:
        try:
            self._conductor.register(
                key[0],
                dp_rank=key[1],
                model=subscription.model,
                block_size=subscription.block_size,
                engine_type=subscription.engine_type,
                endpoints={"npu": subscription.events},
                replay_endpoint=subscription.replay,
            )
        except InvalidInputError, UnavailableError:  # it shows as unreachable, and is tried again
            self._remove(key)
        else:
            self._made[key] = subscription

    def _remove(self, key: WorkerKey) -> None:
        self._made.pop(key, None)
        with contextlib.suppress(UnknownInstanceError):
            self._conductor.unregister(*key)
