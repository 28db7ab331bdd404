"""The members and their streams, as `/workers`, `/streams` and the status page show them."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from kvconductor._common.registration import Registration, WorkerKey
from kvconductor._core import Index
from kvconductor.conductor.members import Member, Members

type WorkerState = Literal["up", "connecting", "down"]
type WorkerStates = Mapping[WorkerKey, tuple[WorkerState, int]]  # the number is the block size in use


def workers(index: Index, members: list[Member]) -> dict[str, Any]:
    """The body that MindIE-Motor reads. A coordinator registers whatever is missing from it."""
    instances: dict[tuple[str, str, str, int], dict[str, Any]] = {}
    for own in (member.registration for member in members if _is_listed(member)):
        instance = instances.setdefault(
            (own.instance_id, own.model, own.tenant_id, own.block_size),
            {**_names(own), "block_size": own.block_size, "endpoints": {}},
        )
        instance["endpoints"][str(own.dp_rank)] = {
            "medium_endpoints": own.urls_by_tier,
            "engine_type": own.engine_type,
            "dp_rank": own.dp_rank,
            "replay_endpoint": own.replay_endpoint,
        }
    indexer = [
        {
            "model_name": model["model"],
            "tenant_id": model["tenant_id"],
            "worker_count": model["holders"],
            "total_blocks": sum(model["blocks"].values()),
        }
        for model in index.model_status()
    ]
    return {"workers": list(instances.values()), "indexer": indexer}


def streams(members: list[Member]) -> Iterator[dict[str, Any]]:
    for member in members:
        own = member.registration
        for stream, tier in member.streams.items():
            if status := stream.status():
                is_engine = member.role == "central_pool" and status["engine_events"]
                yield {
                    **_names(own),
                    "dp_rank": own.dp_rank,
                    "role": "worker" if is_engine else member.role,
                    "tier": tier,
                    "registered_block_size": own.block_size,
                    **status,
                }


def members(index: Index, members: list[Member]) -> Iterator[dict[str, Any]]:
    for member in members:
        if status := index.member_status(member.number):
            yield {**_names(member.registration), "dp_rank": member.registration.dp_rank, **status}


class WorkerStatesCache:
    """What a router reads for every request. Any thread may use it."""

    def __init__(self, index: Index, members: Members) -> None:
        self._index = index
        self._members = members
        self._by_model: dict[tuple[str, str], WorkerStates] = {}

    def invalidate(self) -> None:
        # A new dict, so that a reader which is filling the old one cannot leave a stale entry here.
        self._by_model = {}

    def of(self, model: str, tenant_id: str) -> WorkerStates:
        by_model = self._by_model
        if (states := by_model.get((model, tenant_id))) is None:
            states = {
                member.registration.key: _state(member)
                for member in self._members.of_model(model, tenant_id)
                if self._is_worker(member)
            }
            if states:
                by_model[model, tenant_id] = states
        return states

    def _is_worker(self, member: Member) -> bool:
        if member.role != "central_pool":
            return member.role == "worker"
        status = self._index.member_status(member.number)
        return status is not None and status["role"] == "worker"


def _state(member: Member) -> tuple[WorkerState, int]:
    stream = next(iter(member.streams), None)  # the first is the engine's
    if stream is None:
        return "up", member.registration.block_size
    if not stream.ever_connected:
        return "connecting", stream.block_size
    return "down" if stream.state == "disconnected" else "up", stream.block_size


def _names(registration: Registration) -> dict[str, str]:
    return {
        "instance_id": registration.instance_id,
        "model_name": registration.model,
        "tenant_id": registration.tenant_id,
    }


def _is_listed(member: Member) -> bool:
    """A restored worker may have moved, so it is missing until it connects."""
    if member.restored and member.streams:
        return next(iter(member.streams)).ever_connected
    return not member.implicit
