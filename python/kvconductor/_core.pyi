"""The Rust core. All but `Candidates` is thread-safe, and nothing waits for a lock while it holds the GIL."""

from collections.abc import Buffer, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypedDict, final, overload, type_check_only

__all__ = [
    "INDEX_DEFAULTS",
    "TIER_NAMES",
    "Candidates",
    "EventBatch",
    "Formula",
    "Index",
    "InvalidInputError",
    "LimitExceededError",
    "Load",
    "LocalRenderer",
    "Match",
    "Matches",
    "Request",
    "SnapshotError",
    "UnknownModelError",
    "__version__",
    "block_hashes",
    "decode_matches",
    "pack_hashes",
    "pack_tokens",
]

__version__: str
INDEX_DEFAULTS: Mapping[str, Any]  # the settings that `Index` takes
TIER_NAMES: Mapping[str, _Tier]  # what events and registrations call each tier, in lower case

type _Integers = Sequence[int] | Buffer
type _Worker = tuple[str, int]
type _Tier = Literal["npu", "cpu", "disk"]
type _Role = Literal["worker", "node_pool", "central_pool"]

class InvalidInputError(ValueError):
    """The input is wrong; the message names the field."""

    http_status: ClassVar[int]

class LimitExceededError(InvalidInputError):
    """The input is larger than a setting allows; the message names the setting."""

class UnknownModelError(LookupError):
    """Nothing is registered for that model and tenant."""

    http_status: ClassVar[int]

class SnapshotError(ValueError):
    """A snapshot is damaged, or of a newer format."""

def block_hashes(token_ids: _Integers, block_size: int) -> list[int]:
    """One unsigned content hash per whole block."""

def pack_tokens(token_ids: _Integers) -> bytes:
    """Little-endian 32-bit words: the packed body of `/query`."""

def pack_hashes(block_hashes: _Integers) -> bytes:
    """Little-endian 64-bit words: the packed body of `/query_by_hash`. Signed hashes keep their bits."""

def decode_matches(reply: bytes) -> Matches:
    """Reads a MessagePack reply of a query route."""

@final
class Match:
    """One worker's answer. Ends are positions in blocks."""

    @property
    def matched_tokens(self) -> int: ...
    @property
    def npu_blocks(self) -> int: ...
    @property
    def cpu_blocks(self) -> int: ...
    @property
    def disk_blocks(self) -> int: ...
    @property
    def npu_end(self) -> int: ...
    @property
    def cpu_end(self) -> int: ...
    @property
    def disk_end(self) -> int: ...
    @property
    def shared_end(self) -> int | None: ...

@final
class Matches(Mapping[tuple[str, int], Match]):
    """The workers that match, by (instance id, DP rank). Read-only."""

    def __getitem__(self, key: tuple[str, int], /) -> Match: ...
    def __iter__(self) -> Iterator[tuple[str, int]]: ...
    def __len__(self) -> int: ...
    @overload
    def get(self, key: tuple[str, int], /) -> Match | None: ...
    @overload
    def get[T](self, key: tuple[str, int], default: T, /) -> Match | T: ...

@final
class Load:
    """What a router has booked on one worker."""

    def __new__(cls, requests: int = 0, active_tokens: int = 0, queued_tokens: int = 0) -> Self: ...
    def __getnewargs__(self) -> tuple[int, int, int]: ...
    @property
    def requests(self) -> int:
        """Leases that are open."""
    @property
    def active_tokens(self) -> int:
        """Their prompt tokens."""
    @property
    def queued_tokens(self) -> int:
        """The uncached prompt tokens of those that have not had their first frame."""

@final
class Formula:
    """A built-in policy's score, by its name or as `{"affinity": settings}`."""

    def __new__(cls, formula: str | Mapping[str, Any]) -> Self: ...
    def __call__(self, prompt: int, hits: Sequence[int], loads: Sequence[Load]) -> list[float]: ...

@final
class Candidates:
    """A router's workers, and the prompts that it sent them. For one thread at a time."""

    def __new__(cls, seed: int, starts_as_listed: bool, memory_secs: float, block_size: int) -> Self: ...
    def replace(self, workers: Sequence[tuple[_Worker, int, int, bool]]) -> None:
        """Each is (worker, avoidance, block size or 0, whether it lacks events)."""
    def set_avoidance(self, worker: _Worker, avoidance: int) -> None:
        """A worker is chosen only if none with a lower number is left."""
    def loads(self, now: float) -> dict[_Worker, Load]: ...
    def book(
        self, worker: _Worker, requests: int, active_tokens: int, queued_tokens: int, now: float
    ) -> None:
        """Adds one request to its load, or takes one away."""
    def end_prefill(self, worker: _Worker, queued_tokens: int, now: float) -> None:
        """Takes a request's tokens out of its queue."""
    def report(self, worker: _Worker, running: int, waiting: int, now: float) -> None:
        """Takes an engine's own count of its requests, this router's among them."""
    def withdraw(self, ticket: int) -> None:
        """That choice's prompt no longer counts as cached on its worker."""
    def choose(
        self,
        policy: tuple[Callable[[int, list[int], list[Load]], Iterable[Any]], Sequence[float]],
        prompt: tuple[bytes, int, bool, str],
        matches: Matches | None,
        only: _Worker | None,
        excluded: Sequence[_Worker],
        now: float,
    ) -> tuple[_Worker, int, int, int, int] | None:
        """Books the worker with the lowest score, unless none is left.

        `prompt` is (packed tokens, length, whether they are all of it, identity). Returns the worker; its
        confirmed, predicted and queued tokens; and a ticket, which counts up from zero.
        """

@final
class EventBatch:
    """A body of `POST /events`, decoded and checked as a whole."""

    @property
    def instance_id(self) -> str: ...
    @property
    def model_name(self) -> str | None: ...
    @property
    def tenant_id(self) -> str | None: ...
    @property
    def block_size(self) -> int:
        """The size that its events use, else the batch's own, else 128."""
    @property
    def dp_ranks(self) -> list[int]: ...

@type_check_only
class StreamStatus(TypedDict):
    complete: bool
    upper_bound: bool
    block_size: int  # in use: the registered size until the events say otherwise
    eagle: bool
    lookahead: int
    older_drafter: bool
    tail_size: int | None
    chunk_size: int | None
    doubts: list[str]
    engine_events: int  # received, whether applied or skipped
    pool_events: int
    batches: int
    skipped: dict[str, int]  # events by reason; only reasons that occurred
    stored_blocks: int  # by engine events
    orphan_blocks: int  # of those, how many had to wait for a parent
    salted_stores: int
    pool_stored_blocks: int
    pool_joined_blocks: int  # of those, how many have met their engine event

@type_check_only
class MemberStatus(TypedDict):
    role: _Role  # a central pool whose stream carried an engine's event is a worker
    blocks: dict[_Tier, int]  # reported now
    unconfirmed_blocks: int
    waiting_blocks: int

@type_check_only
class ModelStatus(TypedDict):
    model: str
    tenant_id: str
    workers: int
    holders: int  # (worker or pool, tier) pairs that hold a block
    blocks: dict[_Tier, int]
    announced_blocks: int  # announcements that wait for a pool
    remembered_blocks: int
    pending_pool_blocks: int
    waiting_blocks: int
    queries: int
    salted_queries: int
    hit_queries: int
    tables: dict[str, int]  # entries in each internal table

@type_check_only
class Histogram(TypedDict):
    bounds: list[float]
    counts: list[int]  # not cumulative; one more than the bounds, for +Inf
    sum: float

@type_check_only
class RouteStats(TypedDict):
    results: dict[str, int]  # hit, empty, bad_request, no_indexer
    duration: Histogram  # seconds in the core
    stages: dict[str, Histogram]  # hash (with decoding), match, build

@type_check_only
class QueryStats(TypedDict):
    routes: dict[str, RouteStats]  # query, query_by_hash
    answered: int
    query_tokens: int
    tier_hits: dict[str, int]  # queries with a hit, by npu, cpu, disk, any
    hit_blocks: dict[str, int]  # of the best worker, by the same keys
    hit_tokens: dict[str, int]
    coverage: Histogram  # best match / prompt length

@final
class Index:
    """What every worker of every model holds.

    A *member* is one registration and a *stream* one of its subscriptions. Both are numbers that are
    never used twice and that a snapshot keeps. A call with the number of a removed one does nothing.
    """

    def __new__(cls, **settings: Any) -> Self:
        """The settings are those in `INDEX_DEFAULTS`."""
    def add_member(
        self, instance_id: str, dp_rank: int, *, model: str, tenant_id: str, block_size: int, role: _Role
    ) -> int: ...
    def set_options(
        self,
        member: int,
        *,
        sglang: bool,
        count_copies: bool,
        offload: Literal["auto", "own", "pool"],
        restores_all_groups: bool,
        older_drafter: bool | None = None,
    ) -> None: ...
    def remove_member(self, member: int) -> None:
        """Drops its streams and blocks; no later answer names it."""
    def add_stream(self, member: int, url: str, tier: _Tier) -> int:
        """`tier` is the highest that named the URL, and `npu` for a bare `endpoint`."""
    def move_stream(self, stream: int, url: str) -> None:
        """Keeps its blocks; the new host decides which pools are in reach."""
    def remove_stream(self, stream: int) -> None:
        """Drops the blocks that came through it."""
    def mark(self, stream: int, what: Literal["gap", "began_at_one", "restarted", "away", "back"]) -> None:
        """Tells what happened to a stream; the core knows what that means for engines and for pools.

        gap: batches are missing for good. began_at_one: the first batch had number 1, which is a gap
        for an engine and none for a pool. away: the connection dropped, so hide an engine's blocks until
        `back` or `restarted`.
        """
    def ingest(self, batches: Sequence[tuple[int, bytes]]) -> list[tuple[int, str]]:
        """Applies (stream, payload) pairs in order, and returns the (stream, reason) pairs worth logging.

        An undecodable payload counts as a gap. A reason is a key of `StreamStatus.skipped`,
        `block_size_adopted` or `became_worker`.
        """
    def decode_events(self, body: bytes) -> EventBatch: ...
    def apply_events(self, batch: EventBatch, members: Mapping[int, int]) -> int:
        """Applies a batch, given a worker for each of its ranks. Returns how many events applied."""
    def query(
        self,
        model: str,
        token_ids: _Integers,
        tenant_id: str = "default",
        block_size: int | None = None,
        lora_name: str | None = None,
        cache_salt: str | None = None,
        media: Sequence[Mapping[str, Any]] | None = None,
        predict: bool = False,
    ) -> Matches: ...
    def query_by_hash(
        self,
        model: str,
        block_hashes: _Integers,
        tenant_id: str = "default",
        block_size: int | None = None,
        lora_name: str | None = None,
        cache_salt: str | None = None,
        media: Sequence[Mapping[str, Any]] | None = None,
        in_tokens: bool = False,
    ) -> Matches:
        """`matched_tokens` counts blocks, or with `in_tokens` the tokens in them.

        `in_tokens` with a `block_size` is refused unless the answer is that of the tokens themselves.
        """
    def answer(
        self, by_hash: bool, body: Buffer, content_type: bytes, query_string: bytes, accept: bytes
    ) -> tuple[int, bytes, bytes]:
        """One query route, bytes to bytes: (status, content type, body), refusals included.

        A packed body takes its other fields from the query string (`media` as JSON), and is answered in
        JSON unless `accept` names MessagePack. Every encoding takes `in_tokens`.
        """
    def maintain(self) -> None:
        """Expires and sweeps what is due, in slices. Call it about once a second."""
    def stream_status(self, stream: int) -> StreamStatus | None: ...
    def member_status(self, member: int) -> MemberStatus | None: ...
    def model_status(self) -> list[ModelStatus]: ...
    def query_stats(self) -> QueryStats: ...
    def save(self, attachment: bytes) -> bytes:
        """A versioned, checksummed snapshot that also holds `attachment`. Writers wait; queries do not."""
    def load(self, snapshot: bytes) -> tuple[bytes, bool]:
        """Replaces everything, or raises SnapshotError and changes nothing.

        Returns the attachment, and whether the blocks were kept. Those of another `identity_mode` are not.
        """

@final
class Request:
    """The body of a request to an engine, parsed once. Any `Renderer` takes it in place of the body."""

    def __new__(cls, body: bytes | bytearray | str | dict[str, Any]) -> Self: ...
    @property
    def body(self) -> Any:
        """What it was made from."""
    @property
    def model(self) -> str | None: ...
    @property
    def stream(self) -> bool: ...
    @property
    def previous_response_id(self) -> str | None: ...
    @property
    def include_usage(self) -> bool:
        """`stream_options.include_usage`."""
    @property
    def has_media(self) -> bool:
        """Whether it holds a picture, a sound, a video, a file or an embedding."""
    @property
    def cache_salt(self) -> str | None: ...
    @property
    def lora_path(self) -> str | None: ...
    @property
    def extra_key(self) -> str | None: ...

@final
class LocalRenderer:
    """What `Renderer` does without an engine. `options` are the fields of the Rust crate's `Options`."""

    def __new__(cls, tokenizer_json: str, options: dict[str, Any]) -> Self: ...
    def render(self, request: Request, route: str, now: int, max_model_len: int | None) -> tuple[bytes, bool]:
        """The ids as 32-bit words, and whether the request goes on after them."""
    def text(self, request: Request, route: str, now: int) -> str | None: ...
    def spell(self, token_id: int) -> str | None: ...
    def cache_stats(self) -> tuple[int, int, int]:
        """Bytes held, bytes of text that were found, and bytes of text that were not."""
    @property
    def template_problem(self) -> str | None: ...
