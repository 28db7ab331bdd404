import pytest

from kvconductor import InvalidInputError
from kvconductor.config import ConductorConfig, migrate
from kvconductor.coordinator import Endpoint, Instance, registrations_for

EVENTS = "tcp://*:5557"


def prefill(id=7, **fields):
    return Instance(**{"id": id, "role": "prefill", "model": "qwen", "ip": "127.0.0.5"} | fields)


def planned(instances, **config):
    return {each.key: each for each in registrations_for(ConductorConfig(**config), instances)}


def urls(instances, **config):
    return {key: each.endpoints or each.endpoint for key, each in planned(instances, **config).items()}


def test_each_rank_adds_itself_to_both_ports():
    ranks = planned([prefill(dp_size=2)], npu_endpoint=EVENTS, replay_endpoint="tcp://*:6667", block_size=16)
    assert list(ranks) == [("vllm-prefill-7", 0), ("vllm-prefill-7", 1)]
    body = ranks["vllm-prefill-7", 1].body()
    assert body == {
        "instance_id": "vllm-prefill-7",
        "dp_rank": 1,
        "type": "vLLM",
        "modelname": "qwen",
        "block_size": 16,
        "tenant_id": "default",
        "store_backend": "Mooncake",
        "medium_endpoints": {"npu": "tcp://127.0.0.5:5558"},
        "replay_endpoint": "tcp://127.0.0.5:6668",
        "bind": False,
    }


def test_a_migrated_xpu_endpoint_is_followed():
    config = migrate({"kv_conductor_config": {"xpu_endpoint": "tcp://*:6000"}}).config
    assert registrations_for(config, [prefill(dp_size=2)])[1].endpoints == {"npu": "tcp://127.0.0.5:6001"}


def test_names_follow_role_and_engine_and_decoders_are_left_out():
    fleet = [prefill(1, role="union"), prefill(2, role="decode"), prefill(3, engine_type="sglang")]
    types = {key: each.engine_type for key, each in planned(fleet, endpoint=EVENTS).items()}
    assert types == {("vllm-union-1", 0): "vLLM", ("sglang-prefill-3", 0): "sglang"}
    assert [worker for instance in fleet for worker in instance.workers] == list(types)


@pytest.mark.parametrize("ip", ["::1", "[::1]"])
def test_ipv6_goes_in_brackets(ip):
    instance = prefill(ip=None, endpoints=[Endpoint(id=2, ip=ip)])
    assert urls([instance], endpoint=EVENTS) == {("vllm-prefill-7", 2): {"npu": "tcp://[::1]:5559"}}


def test_an_endpoints_own_port_replaces_the_patterns():
    endpoints = [Endpoint(id=0, ip="127.0.0.2", kv_events_port=9000), Endpoint(id=1, ip="127.0.0.3")]
    spread = prefill(ip=None, endpoints=endpoints, dp_size=2)
    packed = prefill(8, ip=None, endpoints=endpoints[:1], dp_size=2)
    assert [each["npu"] for each in urls([spread, packed], endpoint=EVENTS).values()] == [
        "tcp://127.0.0.2:9000",
        "tcp://127.0.0.3:5558",
        "tcp://127.0.0.2:9000",
        "tcp://127.0.0.2:9001",
    ]


def test_an_endpoints_ports_need_no_pattern(caplog):
    endpoint = Endpoint(id=0, ip="::1", kv_events_port=9000, kv_replay_port=9100)
    _, second = planned([prefill(ip=None, endpoints=[endpoint], dp_size=2)]).values()
    assert (second.endpoints, second.replay_endpoint) == ({"npu": "tcp://[::1]:9001"}, "tcp://[::1]:9101")
    assert not caplog.text


def test_a_port_beyond_the_last_skips_the_rank_or_its_replay(caplog):
    ranks = planned([prefill(dp_size=3)], endpoint="tcp://*:65534", replay_endpoint="tcp://*:65535")
    assert [each.replay_endpoint for each in ranks.values()] == ["tcp://127.0.0.5:65535", None]
    assert "port 65536 is outside" in caplog.text


def test_a_concrete_url_is_no_pattern(caplog):
    assert urls([prefill()], npu_endpoint="tcp://127.0.0.1:5557") == {("vllm-prefill-7", 0): None}
    assert "is not followed" in caplog.text


@pytest.mark.parametrize(("backend", "name"), [("", "Mooncake"), ("MEMCACHE", "Memcache")])
def test_the_central_pool_comes_first_under_the_served_model(backend, name):
    config = {"store_backend": backend, "pool_endpoint": "tcp://127.0.0.9:7000", "model_path": "/w/qwen"}
    pool, _ = planned([prefill()], endpoint=EVENTS, **config).values()
    assert (pool.instance_id, pool.store_backend) == (f"{name.lower()}-pool", name)
    assert (pool.model, pool.role) == ("qwen", "central_pool")
    pool, *_ = planned([prefill(), prefill(8, model="llama")], endpoint=EVENTS, **config).values()
    assert pool.model == "/w/qwen"


def test_the_pools_wildcard_is_the_master_service(monkeypatch):
    config = {"endpoint": EVENTS, "pool_endpoint": "tcp://*:7000"}
    monkeypatch.delenv("KVS_MASTER_SERVICE", raising=False)
    assert ("mooncake-pool", 0) not in urls([prefill()], **config)
    monkeypatch.setenv("KVS_MASTER_SERVICE", "::1")
    assert urls([prefill()], **config)["mooncake-pool", 0] == "tcp://[::1]:7000"


def test_yuanrong_has_one_pool_for_each_node_and_model():
    fleet = [prefill(1, dp_size=2), prefill(2, ip="127.0.0.6")]
    config = {"store_backend": "yuanrong", "npu_endpoint": EVENTS, "cpu_endpoint": "tcp://*:7000"}
    assert urls(fleet, endpoint="tcp://*:7001", pool_endpoint="tcp://127.0.0.9:1", **config) == {
        ("yuanrong-pool-127.0.0.5-qwen", 0): {"cpu": "tcp://127.0.0.5:7000", "disk": "tcp://127.0.0.5:7001"},
        ("yuanrong-pool-127.0.0.6-qwen", 0): {"cpu": "tcp://127.0.0.6:7000", "disk": "tcp://127.0.0.6:7001"},
        ("vllm-prefill-1", 0): {"npu": "tcp://127.0.0.5:5557"},
        ("vllm-prefill-1", 1): {"npu": "tcp://127.0.0.5:5558"},
        ("vllm-prefill-2", 0): {"npu": "tcp://127.0.0.6:5557"},
    }


def test_an_engines_url_is_never_taken_for_a_pools():
    assert urls([prefill()], store_backend="YuanRong", endpoint=EVENTS) == {
        ("vllm-prefill-7", 0): {"npu": "tcp://127.0.0.5:5557"}
    }


@pytest.mark.parametrize(
    ("describe", "message"),
    [
        (lambda: prefill(role="encode"), "role"),
        (lambda: prefill(ip=None), "either ip or endpoints"),
        (lambda: prefill(dp_size=0), "dp_size"),
        (lambda: planned([prefill()], endpoint="tcp://*:port"), "must end in a port"),
        (lambda: planned([prefill(ip="not a host")], endpoint=EVENTS), "vllm-prefill-7: "),
        (lambda: planned([prefill(), prefill(ip="127.0.0.6")], endpoint=EVENTS), "two of them"),
    ],
)
def test_bad_input_is_named(describe, message):
    with pytest.raises(InvalidInputError, match=message):
        describe()
