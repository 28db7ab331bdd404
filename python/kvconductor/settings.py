"""Every setting of a conductor. Flags, `KVCONDUCTOR_*` variables and TOML keys all derive from it."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FilePath,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)

from kvconductor._common.registration import Offload, Registration
from kvconductor._common.urls import url_host
from kvconductor._core import INDEX_DEFAULTS
from kvconductor.errors import InvalidInputError, describe_faults

_MIB = 1024 * 1024
_LEVEL_NAMES = {
    **{level: level for level in ("debug", "info", "warning", "error", "critical")},
    # RUST_LOG's spellings
    "trace": "debug",
    "warn": "warning",
    "off": "critical",
}

type _Seconds = Annotated[float, Field(ge=0, le=1e9)]
type _Limit = Annotated[int, Field(ge=1, lt=2**63)]
type _LogLevel = Annotated[
    Literal["debug", "info", "warning", "error", "critical"],
    BeforeValidator(lambda level: _LEVEL_NAMES.get(str(level).lower(), level)),
]


def _of_index(name: str, description: str) -> Any:
    """A setting that the core reads, and has the default of."""
    return Field(default=INDEX_DEFAULTS[name], description=description)


class Settings(BaseModel):
    """`Settings(...)` holds what it is given; `Settings.load` also reads the environment and a file."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    host: str = Field(default="127.0.0.1", min_length=1, description="Address to listen on.")
    port: int = Field(default=13333, ge=0, le=65535, description="Port to listen on.")
    token: SecretStr | None = Field(
        default=None, description="Bearer token that every route but /health and /ready asks for."
    )
    ssl_certfile: FilePath | None = Field(default=None, description="Certificate chain; turns HTTPS on.")
    ssl_keyfile: FilePath | None = Field(default=None, description="Private key of the certificate.")
    ssl_ca_certs: FilePath | None = Field(
        default=None, description="Authorities that sign the certificates of the other replicas."
    )
    log_level: _LogLevel = Field(default="info", description="Lowest level logged; RUST_LOG sets it too.")

    identity_mode: Literal["v1", "legacy"] = _of_index(
        "identity_mode", "legacy ignores adapters and cache salts."
    )
    tier_counts: Literal["steps", "segments"] = _of_index(
        "tier_counts", "segments lets cpu_blocks and disk_blocks overlap the tiers above."
    )
    count_copies: bool = Field(default=True, description="Two device stores of a block need two removals.")
    offload: Offload = Field(
        default="auto", description="Whether lower-tier engine stores are its own or announce a pool write."
    )
    restores_all_groups: bool = Field(
        default=False, description="Offloaded and pool blocks that name no cache group count for every group."
    )

    pending_ttl_secs: _Seconds = _of_index(
        "pending_ttl_secs", "How long a pool block awaits its engine event."
    )
    content_ttl_secs: _Seconds = _of_index("content_ttl_secs", "How long an evicted hash stays known.")
    offload_ttl_secs: _Seconds = _of_index(
        "offload_ttl_secs",
        "How long an announcement awaits its pool, and a chunk of in-process LMCache lasts.",
    )
    pool_ttl_secs: _Seconds = _of_index(
        "pool_ttl_secs",
        "How long a block lasts unheard of, in a pool or on a tier that announces no removals.",
    )
    maintenance_interval_secs: _Seconds = _of_index(
        "maintenance_interval_secs", "Time between sweeps; 0 means 1."
    )

    max_body_bytes: _Limit = Field(default=64 * _MIB, description="Largest HTTP request body.")
    max_buffered_bytes: _Limit = Field(
        default=256 * _MIB,
        description="Most bytes of HTTP requests and unread replies held at once; at least max_body_bytes.",
    )
    max_connections: _Limit = Field(
        default=4096, description="Most HTTP connections; fewer if file descriptors are short."
    )
    client_timeout_secs: _Seconds = Field(
        default=30,
        gt=0,
        description="How long an HTTP client may take over a request, or leave a reply unread.",
    )
    max_message_bytes: int = Field(default=64 * _MIB, ge=1, lt=2**31, description="Largest ZMQ message.")
    max_query_tokens: _Limit = _of_index("max_query_tokens", "Most tokens in a query.")
    max_name_bytes: _Limit = _of_index("max_name_bytes", "Longest id, name or URL.")
    max_streams: _Limit = Field(
        default=4096, description="Most streams; a worker that is fed over HTTP counts as one."
    )
    max_waiting_hashes: _Limit = _of_index(
        "max_waiting_hashes", "Most waiting or remembered hashes a model; the oldest go first."
    )
    max_pool_blocks: _Limit = _of_index("max_pool_blocks", "Most pool blocks a model; the oldest go first.")

    state_dir: Path | None = Field(
        default=None, description="Directory for snapshots and the journal; turns them on."
    )
    snapshot_interval_secs: _Seconds = Field(default=60, gt=0, description="Time between snapshots.")

    etcd: str | None = Field(
        default=None, description="URL of etcd, or several with commas; turns replication on."
    )
    etcd_prefix: str = Field(
        default="/kvconductor", description="Key prefix that a group of replicas shares."
    )
    etcd_user: str | None = Field(default=None, description="User name for etcd.")
    etcd_password: SecretStr | None = Field(default=None, description="Password for etcd.")
    etcd_ca_certs: FilePath | None = Field(
        default=None, description="Authorities that sign etcd's certificate."
    )
    etcd_certfile: FilePath | None = Field(
        default=None,
        description="Client certificate for etcd; under its authentication, one with no Common Name.",
    )
    etcd_keyfile: FilePath | None = Field(default=None, description="Private key of the client certificate.")
    advertise_url: str | None = Field(
        default=None, description="Where other replicas reach this one; by default its own address and port."
    )

    registrations: tuple[Registration, ...] = Field(
        default=(), description="Bodies of /register to apply at start; in the config file only."
    )

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Raises InvalidInputError, which names the setting."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidInputError(describe_faults(error.errors())) from None

    @classmethod
    def load(cls, config: Path | None = None, **flags: Any) -> Self:
        """Flags win over variables, and variables over the TOML file. A flag that is None was not given."""
        given = {name: value for name, value in flags.items() if value is not None}
        path = config or os.environ.get("KVCONDUCTOR_CONFIG")
        return cls.parse((_read_toml(Path(path)) if path else {}) | _read_environment() | given)

    def url_at(self, host: str) -> str:
        return f"{'https' if self.ssl_certfile else 'http'}://{url_host(host)}:{self.port}"

    @field_validator("maintenance_interval_secs")
    @classmethod
    def _zero_means_one(cls, seconds: float) -> float:
        return seconds or 1

    @field_validator("token")
    @classmethod
    def _fit_for_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        if token is None:
            return None
        text = token.get_secret_value().strip()  # a secret made from a file ends in a newline
        if not (text and text.isascii() and text.isprintable()):
            raise ValueError("must be one or more printable ASCII characters")
        return SecretStr(text)

    @field_validator("registrations", mode="before")
    @classmethod
    def _complete_registrations(cls, entries: Any) -> Any:
        """Unlike a request, a file may leave out the rank and the type, and may not misspell a key."""
        if not isinstance(entries, list | tuple):
            return entries
        known = {name for key, field in Registration.model_fields.items() for name in (key, field.alias)}
        completed = []
        for entry in entries:
            if isinstance(entry, dict):
                if unknown := entry.keys() - known:
                    raise ValueError(f"unknown key {min(unknown)}")
                entry = {"dp_rank": 0, "engine_type": "vLLM"} | entry
            completed.append(entry)
        return completed

    @model_validator(mode="after")
    def _refuse_half_a_pair(self) -> Self:
        for given, needed in (
            ("ssl_keyfile", "ssl_certfile"),
            ("etcd_keyfile", "etcd_certfile"),
            ("etcd_user", "etcd_password"),
            ("etcd_password", "etcd_user"),
        ):
            if getattr(self, given) is not None and getattr(self, needed) is None:
                raise ValueError(f"{given}: needs {needed} too")
        return self


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"config: cannot read {path} as UTF-8 TOML: {error}") from None
    return {key.replace("-", "_"): value for key, value in table.items()}


def _read_environment() -> dict[str, str]:
    variables = {name: os.environ.get(f"KVCONDUCTOR_{name.upper()}") for name in Settings.model_fields}
    return _read_rust_log() | {name: value for name, value in variables.items() if value}


def _read_rust_log() -> dict[str, str]:
    """Upstream's log setting: a level for `kv_conductor`, else the bare one. Other targets are not ours."""
    directives = (part.strip().rpartition("=") for part in os.environ.get("RUST_LOG", "").lower().split(","))
    levels = {target: level for target, _, level in directives if level in _LEVEL_NAMES}
    level = levels.get("kv_conductor") or levels.get("")
    return {"log_level": level} if level else {}
