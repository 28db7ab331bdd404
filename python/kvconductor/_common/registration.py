"""What a caller says about one worker or pool: the body of `POST /register`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Required, Self, TypedDict

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from kvconductor._common.urls import checked_zmq_url
from kvconductor._core import TIER_NAMES
from kvconductor.errors import InvalidInputError, LimitExceededError, describe_faults

type Tier = Literal["npu", "cpu", "disk"]
type Role = Literal["worker", "node_pool", "central_pool"]
type Offload = Literal["auto", "own", "pool"]
type WorkerKey = tuple[str, int]

# Highest first. A URL under a name that is no tier is taken for the engine's own.
_STREAM_TIERS: dict[str, Tier] = {"npu": "npu", "cpu": "cpu", "disk": "disk", "unknown": "npu"}
CENTRAL_BACKENDS = ("mooncake", "memcache")
MAX_U32 = 2**32 - 1

# A length constraint also makes pydantic refuse lone surrogates, which no reply could carry.
type Name = Annotated[str, Field(min_length=1)]
type Rank = Annotated[int, Field(ge=0, le=MAX_U32)]
type _Text = Annotated[str, Field(min_length=0)]
type _Url = Annotated[_Text, AfterValidator(checked_zmq_url)]


class RegisterOptions(TypedDict, total=False):
    """The keywords of `register`. They are fields of `Registration`, which describes them."""

    model: Required[str]
    block_size: Required[int]
    dp_rank: int
    endpoints: Mapping[str, str] | None
    endpoint: str | None
    replay_endpoint: str | None
    tenant_id: str
    engine_type: str
    store_backend: str
    bind: bool
    count_copies: bool | None
    offload: Offload | None
    restores_all_groups: bool | None
    older_drafter: bool | None


class WorkerName(BaseModel):
    """One DP rank of an engine, or one pool."""

    model_config = ConfigDict(frozen=True, strict=True, populate_by_name=True)

    instance_id: Name
    dp_rank: Rank

    @classmethod
    def parse(cls, fields: bytes | Mapping[str, Any]) -> Self:
        """Reads a JSON body, or fields under either of their names. Raises InvalidInputError."""
        try:
            return cls.model_validate_json(fields) if isinstance(fields, bytes) else cls(**fields)
        except ValidationError as error:
            raise InvalidInputError(describe_faults(error.errors())) from None

    @property
    def key(self) -> WorkerKey:
        return self.instance_id, self.dp_rank


class Registration(WorkerName):
    """One DP rank of an engine, or one pool, and the ZMQ addresses that it publishes on."""

    engine_type: _Text = Field(alias="type", description="`vLLM` or `SGLang`.")
    model: Name = Field(alias="modelname", description="The name that queries use.")
    block_size: int = Field(ge=1, le=MAX_U32, description="Tokens a block, until the events say otherwise.")
    tenant_id: Name = "default"
    store_backend: _Text = Field(default="Mooncake", description="`Mooncake`, `Memcache` or `YuanRong`.")
    endpoints: dict[_Text, _Url] = Field(
        default={}, alias="medium_endpoints", description="ZMQ URLs by tier: `npu`, `cpu`, `disk`."
    )
    endpoint: _Url | None = Field(
        default=None, description="A central pool's URL. Unused if `medium_endpoints` has one."
    )
    replay_endpoint: _Url | None = Field(default=None, description="The engine's replay socket.")
    bind: bool = Field(default=False, description="Bind the URLs, for a publisher that connects.")
    count_copies: bool | None = Field(default=None, description="Overrides the setting of this name.")
    offload: Offload | None = Field(default=None, description="Overrides the setting of this name.")
    restores_all_groups: bool | None = Field(default=None, description="Overrides the setting of this name.")
    older_drafter: bool | None = Field(
        default=None,
        description="The engine gives back the last block of every hit, as vLLM's EAGLE and MTP do up to "
        "0.32. Learned from the events if unset.",
    )

    @classmethod
    def from_options(cls, instance_id: str, options: RegisterOptions) -> Self:
        """Reads the arguments of `register`. A wrong keyword is a TypeError, as in any other call."""
        if unknown := options.keys() - RegisterOptions.__required_keys__ - RegisterOptions.__optional_keys__:
            raise TypeError(f"register() got an unexpected keyword argument {min(unknown)!r}")
        if missing := RegisterOptions.__required_keys__ - options.keys():
            raise TypeError(f"register() is missing the keyword argument {min(missing)!r}")
        fields: dict[str, Any] = {"instance_id": instance_id, "dp_rank": 0, "engine_type": "vLLM", **options}
        if isinstance(endpoints := options.get("endpoints"), Mapping | None):
            fields["endpoints"] = dict(endpoints or {})
        return cls.parse(fields)

    def body(self) -> dict[str, Any]:
        """What `parse` and `POST /register` read."""
        return self.model_dump(by_alias=True, exclude_none=True)

    @field_validator("endpoints")
    @classmethod
    def _name_tiers(cls, endpoints: dict[str, str]) -> dict[str, str]:
        by_tier: dict[str, str] = {}
        for medium, url in endpoints.items():
            tier = TIER_NAMES.get(medium.lower(), "unknown")
            if url and by_tier.setdefault(tier, url) != url:
                raise ValueError(f"two URLs are given for the tier {tier}")
        return by_tier

    @field_validator("endpoint", "replay_endpoint")
    @classmethod
    def _ignore_empty(cls, url: str | None) -> str | None:
        return url or None

    @model_validator(mode="after")
    def _refuse_connecting_to_a_wildcard(self) -> Self:
        connected = {} if self.bind else dict.fromkeys(self.stream_tiers, self._urls_field)
        for url, field in (connected | {self.replay_endpoint or "": "replay_endpoint"}).items():
            if url.startswith("tcp://*"):
                raise ValueError(f"{field}: cannot connect to {url}; put the publisher's host in place of *")
        return self

    @property
    def _urls_field(self) -> str:
        return "medium_endpoints" if self.endpoints else "endpoint"

    @property
    def backend(self) -> str:
        return self.store_backend.lower() or "mooncake"

    @property
    def urls_by_tier(self) -> dict[str, str]:
        """As `/workers` lists them: a lone `endpoint` stands for all three tiers."""
        if self.endpoint and not self.endpoints:
            return dict.fromkeys(("npu", "cpu", "disk"), self.endpoint)
        return dict(self.endpoints)

    @property
    def stream_tiers(self) -> dict[str, Tier]:
        """Each distinct URL with the highest tier that names it, highest first."""
        urls = self.urls_by_tier
        tiers: dict[str, Tier] = {}
        for name, tier in _STREAM_TIERS.items():
            if name in urls:
                tiers.setdefault(urls[name], tier)
        return tiers

    @property
    def role(self) -> Role:
        if self.endpoints:
            return "worker" if "npu" in self.stream_tiers.values() else "node_pool"
        return "central_pool" if self.endpoint and self.backend in CENTRAL_BACKENDS else "worker"

    def check_lengths(self, max_name_bytes: int) -> None:
        texts = [(field, value) for field, value in self.body().items() if isinstance(value, str)]
        for field, text in (*texts, *(("medium_endpoints", url) for url in self.endpoints.values())):
            if len(text.encode()) > max_name_bytes:
                raise LimitExceededError(f"{field}: longer than max_name_bytes ({max_name_bytes})")
