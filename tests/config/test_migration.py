import copy
import re

import pytest

from kvconductor import InvalidInputError
from kvconductor.config import AffinityConfig, migrate

DEFAULTS = {
    "conductor_service": "",
    "http_server_port": 13333,
    "block_size": 128,
    "engine_type": "vLLM",
    "store_backend": "",
    "model_path": "",
    "pool_endpoint": "",
    "npu_endpoint": "",
    "cpu_endpoint": "",
    "disk_endpoint": "",
    "endpoint": "",
    "replay_endpoint": "",
    "re_register_interval_sec": 0,
    "query_encoding": "msgpack",
    "identity_mode": "legacy",
}
UNION = {"engine_config": {"model": "/w/u", "kv-events-config": {"endpoint": "tcp://*:7000"}}}


@pytest.fixture(autouse=True)
def _no_service_in_the_environment(monkeypatch):
    monkeypatch.delenv("KV_CONDUCTOR_SERVICE", raising=False)


def nested(**settings):
    return {"motor_coordinator_config": {"scheduler_config": {"kv_conductor_config": settings}}}


def resolved(document):
    return migrate(document).config.model_dump()


def test_the_top_level_section_fills_what_the_nested_one_leaves_blank():
    outer = {"block_size": 256, "http_server_port": 14000, "xpu_endpoint": "tcp://*:6000"}
    document = nested(block_size=64, http_server_port=0) | {"kv_conductor_config": outer}
    assert resolved(document) == DEFAULTS | {
        "block_size": 64,
        "http_server_port": 14000,
        "npu_endpoint": "tcp://*:6000",
    }


def test_the_deprecated_section_comes_before_the_engine_and_gives_only_its_own_keys():
    old = {"conductor_service": "kvc", "block_size": 32, "re_register_interval_sec": 10}
    events = {"endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:6667"}
    migration = migrate(
        {
            "motor_coordinator_config": {"prefill_kv_event_config": old | {"store_backend": "YuanRong"}},
            "motor_engine_prefill_config": {
                "engine_config": {"model": "/w/a", "block-size": 16, "kv-events-config": events}
            },
        }
    )
    assert migration.config.model_dump() == DEFAULTS | old | events | {"model_path": "/w/a"}
    assert migration.config.url == "http://kvc:13333"
    deprecated, left_out = migration.notices
    assert "prefill_kv_event_config is deprecated" in deprecated
    assert "prefill_kv_event_config.store_backend" in left_out


def test_the_union_engine_is_read_only_without_a_prefill_section():
    document = {"motor_coordinator_config": {}, "motor_engine_union_config": UNION}
    assert resolved(document) == DEFAULTS | {"endpoint": "tcp://*:7000", "model_path": "/w/u"}
    document["motor_engine_prefill_config"] = {"engine_config": {"model": "/w/p"}}
    assert resolved(document) == DEFAULTS


def test_the_model_path_can_come_from_the_engines_model_config():
    section = {"engine_config": {"kv-events-config": {}}, "model_config": {"model_path": "/w/m"}}
    assert resolved({"motor_engine_prefill_config": section}) == DEFAULTS | {"model_path": "/w/m"}


@pytest.mark.parametrize("joint", "-_")
def test_sglangs_names_for_the_model_and_the_block_size_are_read(joint):
    engine = {f"model{joint}path": "/w/s", f"page{joint}size": 64, "kv-events-config": {}}
    document = {"motor_engine_prefill_config": {"engine_type": "sglang", "engine_config": engine}}
    assert resolved(document) == DEFAULTS | {"model_path": "/w/s", "block_size": 64}


def test_a_file_without_the_coordinator_key_is_the_coordinators_section():
    document = {
        "scheduler_config": {"kv_conductor_config": {"block_size": 16, "colour": "red"}},
        "prefill_kv_event_config": {"conductor_service": "::1"},
    }
    assert resolved(document) == DEFAULTS | {"block_size": 16, "conductor_service": "::1"}
    assert migrate(document).config.url == "http://[::1]:13333"


def test_npu_endpoint_wins_over_its_old_name():
    assert resolved(nested(npu_endpoint="tcp://*:1", xpu_endpoint="tcp://*:2"))["npu_endpoint"] == "tcp://*:1"


def test_blanks_that_nothing_fills_take_the_defaults():
    assert resolved(nested(block_size=0, http_server_port="0", endpoint=None, engine_type="")) == DEFAULTS


def test_the_environment_names_the_service_unless_the_file_does(monkeypatch):
    monkeypatch.setenv("KV_CONDUCTOR_SERVICE", "from-env")
    assert resolved({})["conductor_service"] == "from-env"
    assert "conductor_service" not in migrate({}).document["scheduler_config"]["kv_conductor_config"]
    assert resolved(nested(conductor_service="kvc"))["conductor_service"] == "kvc"
    assert migrate(nested(conductor_service="")).config.url is None


def test_a_concrete_url_where_a_pattern_belongs_gets_a_notice():
    notices = migrate(nested(npu_endpoint="tcp://127.0.0.1:5557", re_register_interval_sec=5)).notices
    assert len(notices) == 1
    assert "npu_endpoint yields no URL" in notices[0]


def test_the_input_is_left_alone_and_the_result_is_stable():
    document = nested(xpu_endpoint="tcp://*:6000") | {"motor_engine_union_config": UNION}
    before = copy.deepcopy(document)
    first = migrate(document)
    assert document == before
    second = migrate(first.document)
    assert (second.config, second.document) == (first.config, first.document)


def test_nested_affinity_settings_win_over_flat_ones_even_when_zero():
    scheduler = {
        "kv_affinity_mode": "load_gated",
        "kv_affinity_load_weight": 3,
        "kv_affinity_hit_rate_threshold": 0.5,
        "kv_affinity": {"load_weight": 0, "w_disk": 0.5},
    }
    assert migrate({"scheduler_config": scheduler}).affinity == AffinityConfig(
        mode="load_gated", load_weight=0, w_disk=0.5
    )


NESTED = "motor_coordinator_config.scheduler_config.kv_conductor_config"


@pytest.mark.parametrize(
    ("document", "key"),
    [
        (nested(block_size="big"), f"{NESTED}.block_size"),
        (nested(block_size=-1), f"{NESTED}.block_size"),
        (nested(block_size=True), f"{NESTED}.block_size"),
        (nested(block_size=False), f"{NESTED}.block_size"),
        (nested(block_size=1.5), f"{NESTED}.block_size"),
        (nested(endpoint=[]), f"{NESTED}.endpoint"),
        (nested(xpu_endpoint=5557), f"{NESTED}.xpu_endpoint"),
        (nested(query_encoding="xml"), f"{NESTED}.query_encoding"),
        (nested(re_register_interval_sec="often"), f"{NESTED}.re_register_interval_sec"),
        (nested(identity_mode="v1") | {"kv_conductor_config": {"identity_mode": "legacy"}}, "identity_mode"),
        ({"kv_conductor_config": {"http_server_port": 70000}}, "kv_conductor_config.http_server_port"),
        ({"motor_coordinator_config": {"scheduler_config": []}}, "motor_coordinator_config.scheduler_config"),
        ({"scheduler_config": {"kv_affinity_load_weight": -1}}, "scheduler_config.kv_affinity_load_weight"),
        ({"scheduler_config": {"kv_affinity": {"hit_rate_threshold": 2}}}, "kv_affinity.hit_rate_threshold"),
        (
            {"motor_engine_union_config": {"engine_config": {"block-size": "x", "kv-events-config": {}}}},
            "motor_engine_union_config.engine_config.block-size",
        ),
        ([], "top level"),
    ],
)
def test_a_wrong_value_is_named_by_its_key_in_the_file(document, key):
    with pytest.raises(InvalidInputError, match=re.escape(key)):
        migrate(document)
