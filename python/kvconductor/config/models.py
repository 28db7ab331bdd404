"""The two groups of settings that a coordinator's file holds for the conductor."""

import os
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from kvconductor._common.urls import url_host


def _refuse_booleans(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Integer = Annotated[int, BeforeValidator(_refuse_booleans)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_refuse_booleans)]
Port = Annotated[Integer, Field(ge=1, le=65535)]


def is_pattern(text: str) -> bool:
    """Whether `*:` stands in for the host, which is how one setting yields every instance's URL."""
    return text.count("*:") == 1


class ConductorConfig(BaseModel):
    """`kv_conductor_config`: where the conductor is, and where engines and pools publish."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True, protected_namespaces=())

    conductor_service: str = Field(default_factory=lambda: os.environ.get("KV_CONDUCTOR_SERVICE", ""))
    http_server_port: Port = 13333
    block_size: Annotated[Integer, Field(ge=1, lt=2**32)] = 128
    engine_type: str = "vLLM"
    store_backend: str = ""
    model_path: str = ""
    pool_endpoint: str = ""
    npu_endpoint: str = ""
    cpu_endpoint: str = ""
    disk_endpoint: str = ""
    endpoint: str = ""
    replay_endpoint: str = ""
    re_register_interval_sec: Annotated[
        int | Annotated[float, Field(allow_inf_nan=False)], BeforeValidator(_refuse_booleans)
    ] = 0
    query_encoding: Literal["msgpack", "json"] = "msgpack"
    identity_mode: Literal["legacy", "v1"] = "legacy"

    @property
    def url(self) -> str | None:
        """What to give a `Client`, or None where the file turns the conductor off."""
        if not self.conductor_service:
            return None
        return f"http://{url_host(self.conductor_service)}:{self.http_server_port}"


class AffinityConfig(BaseModel):
    """`kv_affinity`: the settings of MindIE-Motor's `kv_cache_affinity` policy."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    mode: Literal["unified", "load_gated"] = "unified"
    load_weight: Weight = 1.0
    overlap_credit: Weight = 1.0
    prefill_load_scale: Weight = 1.0
    load_gate_topn: Annotated[Integer, Field(ge=0)] = 0
    w_npu: Weight = 1.0
    w_cpu: Weight = 1.0
    w_disk: Weight = 0.0
    hit_rate_threshold: Annotated[Weight, Field(le=1)] = 0.0
