"""What the conductor's port shows of a gateway."""

import json
import re
from pathlib import Path

import pytest
import yaml
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.harness import CHAT, WORKER, chat, topic
from tests.support import wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def test_the_page_and_the_metrics_count_what_happened(lab):
    engine = lab.engine(cache_blocks=100)
    gateway, body = lab.gateway(engine), chat(topic())
    gateway.post(body | STREAMED)
    usage = gateway.post(body).json()["usage"]
    gateway.post({"messages": 7})
    engine.answer(CHAT, {}, 500)
    gateway.post(body)
    gateway.settle(engine)

    section = wait_until(lambda: (each := gateway.status()["gateway"])["history"] and each)
    hit_rate = pytest.approx(416 / (2 * usage["prompt_tokens"]))
    [row], recent = section["workers"], section["recent"]
    assert (row["requests"], row["failures"], row["cached_tokens"], row["cache_tokens"]) == (4, 1, 416, 1600)
    for figures in (row, recent):
        assert (figures["predicted_hit_rate"], figures["actual_hit_rate"]) == (hit_rate, hit_rate)
        assert 0 < figures["first_token_seconds"] < 60
    assert (section["engines"], section["engines_up"], recent["failures"]) == (1, 1, 1)

    page = gateway.http.get(f"{gateway.status_url}/metrics").text
    samples = {
        (sample.name.removeprefix("kv_conductor_gateway_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
    }
    expected = {
        ("requests_total", "demo", "cache", "200"): 2,
        ("requests_total", "demo", "load", "400"): 1,
        ("requests_total", "demo", "cache", "500"): 1,
        ("first_token_seconds_count", "demo"): 1,
        ("worker_actual_hit_tokens_total", "demo", engine.name): 416,
        ("engine_up", engine.name): 1,
        ("renders_locally", "demo"): 1,
    }
    assert samples.items() >= expected.items()
    drawn = set(re.findall(r"kv_conductor_gateway_(\w+)", (DEPLOY / "monitoring/dashboard.json").read_text()))
    assert (len(drawn) > 10, drawn - {name for name, *_ in samples}) == (True, set())


@pytest.mark.parametrize(("share", "code"), [(1, None), (0.5, "prediction_drift"), (0, "hits_unreported")])
def test_hits_that_differ_from_the_predictions_are_a_finding(lab, share, code):
    async def report_less(request, handler):
        reply = json.loads((await handler(request)).text)
        details = reply["usage"]["prompt_tokens_details"]
        hit = int(details["cached_tokens"] * share)
        reply["usage"]["prompt_tokens_details"] = {"cached_tokens": hit} if share else None
        return web.json_response(reply)

    engine = lab.engine()
    engine.routes[CHAT] = report_less
    gateway, body = lab.gateway(engine), chat(topic())
    for _ in range(25):
        gateway.post(body)
    assert list(gateway.findings()) == ([code] if code else [])


def test_a_cache_that_thrashes_beside_an_empty_one_is_a_finding_that_ends_when_both_are_used(lab):
    full, empty = lab.engine(cache_blocks=100), lab.engine(cache_blocks=100)
    gateway = lab.gateway(full, empty)
    for _ in range(10):
        gateway.http.post(full.url + CHAT, json=chat(topic()))
    assert gateway.wait_for_finding("cache_thrashing")["subjects"] == [f"{full.name} (beside {empty.name})"]
    for _ in range(4):
        gateway.post(chat(topic()))
    wait_until(lambda: not gateway.findings(), explain=gateway.findings)


def test_the_deployments_command_line_works(lab):
    pod = yaml.safe_load((DEPLOY / "gateway/deployment.yaml").read_text())["spec"]["template"]["spec"]
    [container] = pod["containers"]
    command, *flags = container["args"]
    on_loopback = [{"0.0.0.0": "127.0.0.1", "13333": "0"}.get(flag, flag) for flag in flags]
    [generator] = yaml.safe_load((DEPLOY / "gateway/kustomization.yaml").read_text())["configMapGenerator"]
    variable, engines = generator["literals"][0].partition("=")[0], [lab.engine(), lab.engine()]
    env = {variable: " ".join(engine.url for engine in engines), "KVCONDUCTOR_TOKEN": "sesame"}
    gateway = lab.gateway(*on_loopback, env=env)
    assert command == "gateway"
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert gateway.http.get(container[probe]["httpGet"]["path"]).status_code == 200
    assert {gateway.post(chat(topic())).headers[WORKER] for _ in range(2)} == {each.name for each in engines}
    assert gateway.http.get(f"{gateway.status_url}/status").status_code == 401
