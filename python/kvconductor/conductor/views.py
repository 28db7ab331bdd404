"""The members and their streams, as `/workers`, `/streams` and the status page show them."""

from typing import Any

from kvconductor._common.registration import Registration
from kvconductor._core import Index
from kvconductor.conductor.members import Member


def workers(index: Index, members: list[Member]) -> dict[str, Any]:
    """Upstream's body. A coordinator registers whatever is missing from it."""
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


def streams(index: Index, members: list[Member]) -> list[dict[str, Any]]:
    rows = []
    for member in members:
        own = member.registration
        for stream, tier in member.streams.items():
            position = stream.status()  # first, so that the core's figures are no older than `last_seq`
            if status := index.stream_status(stream.number):
                role = "worker" if own.role == "central_pool" and status["engine_events"] else own.role
                registered = {"role": role, "tier": tier, "registered_block_size": own.block_size}
                rows.append({**_names(own), "dp_rank": own.dp_rank, **position, **registered, **status})
    return rows


def members(index: Index, members: list[Member]) -> list[dict[str, Any]]:
    return [
        {**_names(member.registration), "dp_rank": member.registration.dp_rank, **status}
        for member in members
        if (status := index.member_status(member.number))
    ]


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
