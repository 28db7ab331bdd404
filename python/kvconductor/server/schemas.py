"""The bodies of the routes, for the OpenAPI description. The core reads and writes most of them itself."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from kvconductor._common.registration import Name, Rank

type _Count = Annotated[int, Field(ge=0)]
type _Hash = Annotated[int, Field(ge=-(2**63), lt=2**64)]
type _Token = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True, protected_namespaces=())


class Media(_Body):
    """An image, video or sound in a prompt."""

    id: Name = Field(description="The engine's identifier of the item.")
    offset: Rank = Field(description="Position of its first token.")
    length: Rank = Field(description="Its number of tokens.")


class Adapter(_Body):
    kind: Literal["base", "lora"]
    name: Name | None = Field(default=None, description="For `lora`.")


class CacheIdentity(_Body):
    """MindIE-Motor's way to give `lora_name` and `cache_salt`."""

    schema_version: Literal[1]
    adapter: Adapter
    cache_salt: Name | None = None


class QueryFields(_Body):
    model: Name
    tenant_id: Name = "default"
    block_size: Rank | None = Field(default=None, description="The ends are rounded down to this size.")
    lora_name: Name | None = Field(default=None, description="Without it, the base model.")
    cache_salt: Name | None = None
    media: list[Media] | None = None
    cache_identity: CacheIdentity | None = None


class Query(QueryFields):
    token_ids: list[_Token]
    predict: bool = Field(
        default=False,
        description="The tokens are a whole prompt; `matched_tokens` is the engine's own count of its hit.",
    )


class HashQuery(QueryFields):
    block_hashes: list[_Hash] = Field(description="XXH3-64, seed 1337, of each whole block's 32-bit tokens.")
    in_tokens: bool = Field(
        default=False, description="Count `matched_tokens` in tokens; needs `block_size`."
    )


class Match(_Body):
    """One DP rank's answer. Ends are positions in blocks."""

    matched_tokens: _Count = Field(description="The prefix that it can use, across all tiers.")
    npu_blocks: _Count
    cpu_blocks: _Count
    disk_blocks: _Count
    npu_end: _Count
    cpu_end: _Count
    disk_end: _Count
    shared_end: _Count | None = Field(default=None, description="Only if shared pool blocks would add to it.")


class InstanceMatch(_Body):
    longest_matched: _Count
    DP: dict[str, Match] = Field(description="By rank; only those that match.")


class Block(_Body):
    block_hash: _Hash = Field(description="The engine's hash.")
    tokens_hash: _Hash | None = Field(default=None, description="The content hash; a store needs it.")


class Event(_Body):
    """The fields may also be nested in an object `data`. An event needs a type or hashes."""

    event_type: str | None = Field(default=None, description="Has `stored`, `removed` or `cleared` in it.")
    dp_rank: Rank = 0
    medium: str | None = Field(default=None, description="`gpu` or `npu` (the default), `cpu` or `disk`.")
    block_hashes: list[_Hash] = Field(default=[], description="The engine's hashes.")
    parent_hash: _Hash | None = Field(default=None, description="The engine's hash of the block before.")
    token_ids: list[_Token] = []
    block_size: Rank | None = None
    blocks: list[Block] = Field(default=[], description="In place of `block_hashes` and `token_ids`.")
    lora_name: str | None = None
    cache_salt: str | None = None
    group_idx: _Count | None = Field(default=None, description="A hybrid model's cache group.")
    kv_cache_spec_kind: str | None = Field(default=None, description="That group's kind of attention.")
    kv_cache_spec_sliding_window: Rank | None = None
    lookahead_token_ids: list[list[_Token]] | None = Field(
        default=None, description="With a drafter: for each hash, the tokens after its block."
    )
    ownership: str | None = Field(default=None, description="Tells apart two stores on one medium.")


class EventBatch(_Body):
    instance_id: Name
    model_name: Name | None = Field(default=None, description="Needed if the instance is not registered.")
    tenant_id: Name | None = None
    events: list[Event] = []


class Done(_Body):
    status: Literal["ok"]


class Applied(Done):
    events_applied: _Count


class Endpoint(_Body):
    dp_rank: Rank
    engine_type: str
    medium_endpoints: dict[str, str]
    replay_endpoint: str | None


class Instance(_Body):
    instance_id: str
    model_name: str
    tenant_id: str
    block_size: _Count
    endpoints: dict[str, Endpoint] = Field(description="By rank.")


class Indexer(_Body):
    model_name: str
    tenant_id: str
    worker_count: _Count = Field(description="Pairs of a worker or pool and a tier that hold a block.")
    total_blocks: _Count


class Workers(_Body):
    workers: list[Instance]
    indexer: list[Indexer]


class Stream(_Body):
    """It has counters besides these fields."""

    instance_id: str
    dp_rank: Rank
    endpoint: str
    state: Literal["connecting", "live", "replaying", "disconnected"]
    last_seq: _Count | None = Field(description="Queries see every batch up to this one.")
    complete: bool = Field(description="False once batches are missing for good.")
    upper_bound: bool = Field(description="One of `doubts` can make answers too high.")
    doubts: list[str] = Field(description="What the events leave open. Usually empty.")
    lookahead: _Count = Field(description="Tokens after a block that are part of its identity.")
    older_drafter: bool = Field(description="The engine gives back the last block of each hit.")
    tail_size: _Count | None = Field(
        description="A hit may end inside a block, in steps of this many tokens."
    )
    chunk_size: _Count | None = Field(description="Its own lower tiers load this many tokens at a time.")
    skipped: dict[str, _Count] = Field(description="Unusable events, by reason.")
    stream_id: _Count = Field(description="Changes whenever the counters start again from 0.")
    replay_seconds: float = Field(description="How long the current replay has run; 0 if there is none.")
    replay_unanswered: bool = Field(description="The publisher is up, but its replay socket does not answer.")


class Streams(_Body):
    streams: list[Stream]


class WorkerStates(_Body):
    workers: list[tuple[str, Rank, Literal["up", "connecting", "down"], _Count]] = Field(
        description="Each one's instance id, rank, state and block size."
    )


class Finding(_Body):
    code: str
    severity: Literal["error", "warning"]
    title: str
    remedy: str
    count: _Count = Field(description="How many workers or models it concerns.")
    subjects: list[str] = Field(description="The first few of them.")


class Status(_Body):
    health: Literal["ok", "warning", "error"]
    verdict: str
    findings: list[Finding]
    workers: list[dict[str, Any]] = Field(description="Each worker and pool, with its blocks and streams.")
    recent: dict[str, float | None] = Field(description="The queries of the last minute.")
    history: list[dict[str, float | None]] = Field(description="The same, every two seconds.")


class Error(_Body):
    error: str = Field(description="What is wrong, and in which field.")
