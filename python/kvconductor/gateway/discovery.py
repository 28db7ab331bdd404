"""Asks an engine what it serves, where it publishes its KV events, and how busy it is."""

import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from kvconductor._common.urls import url_host
from kvconductor.gateway.addresses import is_own_machine

type Kind = Literal["vllm", "sglang"]
type Get = Callable[[str], Awaitable[tuple[int, bytes]]]
"""A path of one engine to the status and the body of its reply."""

# Only a first guess: the index adopts the size that the events use.
_DEFAULT_BLOCK_SIZE = 16
_REFUSED = (401, 403)
# vLLM's page has a thousand lines, and parsing them all would take milliseconds.
_VLLM_LOAD = re.compile(rb'\nvllm:num_requests_(running|waiting)\{(?:[^\n]*,)?engine="(\d+)"[^\n]*\} (\S+)')
_VLLM_FACTS = re.compile(rb"\nvllm:(?:cache_config_info|num_requests_running)\{[^\n]*")


class NotServingError(Exception):
    """Something answers at the address, but not as an engine that takes requests."""


class Rank(NamedTuple):
    """One data-parallel rank, which has a cache and a queue of its own."""

    number: int
    events: str | None = None
    replay: str | None = None


class Load(NamedTuple):
    running: int
    waiting: int


@dataclass(frozen=True)
class Description:
    kind: Kind
    names: tuple[str, ...]  # of the base model; the first is its own and the others are aliases
    adapters: tuple[str, ...]
    tokenizer: str
    block_size: int
    cache_tokens: int | None  # of each rank
    ranks: tuple[Rank, ...]
    wants_key: bool = False


async def describe(get: Get, address: str, events_port: int | None, replay_port: int | None) -> Description:
    """The two ports are those of rank 0, for a vLLM that is too old to name its own."""
    status, body = await get("/v1/models")
    if status != 200 and status not in _REFUSED:
        raise NotServingError(f"/v1/models answers {status}")
    try:
        cards = json.loads(body)["data"] if status == 200 else []
        if any(card.get("owned_by") == "sglang" for card in cards):
            return await _describe_sglang(get, address, cards)
        return await _describe_vllm(get, address, cards, status in _REFUSED, events_port, replay_port)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise NotServingError(f"its description of itself cannot be read: {error!r}") from None


async def read_loads(get: Get, description: Description) -> list[Load]:
    """In the order of the ranks, or empty if the engine does not say."""
    path = "/v1/loads?include=core" if description.kind == "sglang" else "/metrics"
    status, body = await get(path)
    try:
        loads = (
            {}
            if status != 200
            else _sglang_loads(body)
            if description.kind == "sglang"
            else _vllm_loads(body)
        )
    except ValueError, LookupError, TypeError, OverflowError:
        return []
    return [loads[rank] for rank in sorted(loads)] if len(loads) == len(description.ranks) else []


def _vllm_loads(page: bytes) -> dict[int, Load]:
    counts = {(int(rank), state): int(float(count)) for state, rank, count in _VLLM_LOAD.findall(page)}
    return {rank: Load(counts[rank, b"running"], counts[rank, b"waiting"]) for rank, _ in counts}


def _sglang_loads(body: bytes) -> dict[int, Load]:
    return {
        row["dp_rank"]: Load(int(row["num_running_reqs"]), int(row["num_waiting_reqs"]))
        for row in json.loads(body)["loads"]
    }


async def _describe_vllm(
    get: Get,
    address: str,
    cards: list[dict[str, Any]],
    wants_key: bool,
    events_port: int | None,
    replay_port: int | None,
) -> Description:
    """Any other server with OpenAI's API comes out as a vLLM with one rank and no events."""
    await _check_health(get, "/health")
    _, page = await get("/metrics")
    families = text_string_to_metric_families(b"".join(_VLLM_FACTS.findall(page)).decode())
    labels = [sample.labels for family in families for sample in family.samples]
    facts = {name: value for each in labels for name, value in each.items()}
    numbers = sorted({int(each["engine"]) for each in labels if "engine" in each}) or [0]

    status, body = await get("/kv_event_sources")
    if status == 200:
        sources = {int(number): source for number, source in json.loads(body).items()}
    else:
        sources = {number: _source_at("*", events_port, replay_port, number) for number in numbers}
    ranks = [_rank(number, sources.get(number, {}), address) for number in sorted(sources) or numbers]

    if wants_key:  # the metrics need none, and name the model
        cards = [{"id": facts.get("model_name", "unknown")}]
    block_size = _positive(facts.get("block_size")) or _DEFAULT_BLOCK_SIZE
    blocks_of_all_ranks = _positive(facts.get("num_gpu_blocks")) or 0
    tokens = _positive(facts.get("kv_cache_size_tokens")) or blocks_of_all_ranks * block_size // len(ranks)
    names, adapters, root = _read_cards(cards)
    return Description("vllm", names, adapters, root, block_size, tokens or None, tuple(ranks), wants_key)


async def _describe_sglang(get: Get, address: str, cards: list[dict[str, Any]]) -> Description:
    await _check_health(get, "/ready")  # its /health generates a token
    status, body = await get("/server_info")
    info = json.loads(body) if status == 200 else {}
    events = info.get("kv_events") or {}
    count = events.get("dp_size") or (info.get("dp_size") or 1) * (info.get("attn_dp_size") or 1)
    ports = events.get("endpoint_port_base"), events.get("replay_endpoint_port_base")
    host = events.get("endpoint_host", "*")
    ranks = [_rank(number, _source_at(host, *ports, number), address) for number in range(count)]
    names, adapters, root = _read_cards(cards)
    return Description(
        "sglang",
        names,
        (*adapters, *(f"{names[0]}:{adapter}" for adapter in adapters)),
        info.get("tokenizer_path") or info.get("model_path") or root,
        _positive(events.get("block_size")) or _DEFAULT_BLOCK_SIZE,
        _positive(info.get("max_total_num_tokens")),
        tuple(ranks),
    )


async def _check_health(get: Get, path: str) -> None:
    status, _ = await get(path)
    if status >= 500:
        raise NotServingError(f"{path} answers {status}")


def _read_cards(cards: list[dict[str, Any]]) -> tuple[tuple[str, ...], tuple[str, ...], str]:
    """The base model's names, the adapters' names, and the folder or hub name that the model came from."""
    bases = [card for card in cards if not card.get("parent")]
    if not bases:
        raise NotServingError("/v1/models lists no model")
    adapters = tuple(str(card["id"]) for card in cards if card.get("parent"))
    return tuple(str(card["id"]) for card in bases), adapters, str(bases[0].get("root") or bases[0]["id"])


def _source_at(host: str, events_port: int | None, replay_port: int | None, rank: int) -> dict[str, str]:
    """Both engines add a rank's number to the ports of rank 0."""
    ports = {"endpoint": events_port, "replay_endpoint": replay_port}
    return {key: f"tcp://{url_host(host)}:{port + rank}" for key, port in ports.items() if port}


def _rank(number: int, source: dict[str, Any], address: str) -> Rank:
    if not source.get("enable_kv_cache_events", True):
        return Rank(number)
    return Rank(
        number, *(_seen_from_here(source.get(key), address) for key in ("endpoint", "replay_endpoint"))
    )


def _seen_from_here(endpoint: str | None, address: str) -> str | None:
    """An engine names its sockets as it sees them: by `*`, by loopback, or by a path on its own disk."""
    scheme, _, place = (endpoint or "").partition("://")
    if scheme == "tcp":
        host, _, port = place.rpartition(":")
        return f"tcp://{url_host(address) if is_own_machine(host) else host}:{port}"
    return endpoint if scheme == "ipc" and is_own_machine(address) else None


def _positive(value: object) -> int | None:
    """vLLM's labels are text, and "None" where it has no value."""
    return (int(str(value)) or None) if str(value).isdecimal() else None
