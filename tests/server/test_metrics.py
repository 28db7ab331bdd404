import json
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from kvconductor import Client
from tests.server.wire import ask, query, scrape, store
from tests.support import A, B, C, X, follow, serve, settle, stored

MONITORING = Path(__file__).parents[2] / "deploy" / "monitoring"
UPSTREAM_SERIES = {
    "queries_total": 12,
    "query_errors_total": 6,
    "query_duration_seconds_bucket": 2 * 14,
    "query_stage_duration_seconds_bucket": 6 * 14,
    "registered_workers": 1,
    "effective_workers": 1,
    "index_entries": 1,
    "index_valid": 1,
    "index_blocks": 4,
    "index_offload_cache_entries": 3,
    "events_total": 20,
    "event_batches_total": 8,
    "zmq_reconnects_total": 2,
    "event_seq_anomalies_total": 9,
    "event_seq_gap_messages_total": 3,
    "tier_queries_total": 8,
    "predicted_hit_blocks_total": 4,
    "predicted_hit_tokens_total": 4,
    "query_tokens_total": 1,
    "tier_hit_rate": 4,
    "predicted_token_coverage_ratio": 1,
    "predicted_token_coverage_ratio_dist_bucket": 8,
}


@pytest.fixture
def fresh():
    with (
        serve() as server,
        httpx.Client(base_url=server.url, trust_env=False) as http,
        Client(server.url) as client,
    ):
        yield http, client


def test_upstreams_series_are_all_there_from_the_start(fresh):
    http, _ = fresh
    assert http.get("/metrics").headers["content-type"] == "text/plain; version=0.0.4; charset=utf-8"
    names = [name for name, *_ in scrape(http)]
    assert {name: names.count(name) for name in UPSTREAM_SERIES} == UPSTREAM_SERIES


def test_queries_without_the_engines_special_token_show_as_a_full_index_without_hits(fresh):
    http, client = fresh
    client.register("w1", model="m", block_size=4)
    prompt = [0, *A, *B[:3]]
    http.post("/events", json=store("w1", prompt))
    http.post("/events", json={})
    assert [ask(http, A + B) for _ in range(100)] == [0] * 100
    missing = {
        ("index_blocks", "hbm"): 2,
        ("index_valid",): 1,
        ("queries_total", "query", "empty"): 100,
        ("tier_queries_total", "miss", "any"): 100,
        ("tier_hit_rate", "any"): 0,
        ("events_total", "http", "applied"): 1,
        ("event_batches_total", "http", "error"): 1,
    }
    assert scrape(http).items() >= missing.items()

    assert ask(http, prompt) == 8
    http.post("/query", json={})
    http.post("/query", json=query(A, model="other"))
    hitting = {
        ("queries_total", "query", "hit"): 1,
        ("query_errors_total", "query", "bad_request"): 1,
        ("query_errors_total", "query", "no_indexer"): 1,
        ("tier_hit_rate", "hbm"): 1 / 101,
        ("predicted_hit_tokens_total", "any"): 8,
        ("query_tokens_total",): 808,
        ("predicted_token_coverage_ratio_dist_bucket", "0"): 100,
        ("predicted_token_coverage_ratio_dist_count",): 101,
    }
    assert scrape(http).items() >= hitting.items()


def test_a_streams_troubles_are_counted_and_totals_outlive_it(fresh, publishers):
    http, client = fresh
    engine, name = publishers(), 'w"1\\\n'
    follow(client, engine, name)
    engine.send(stored([1], A))
    settle(client, engine)
    engine.send(stored([2], B, 1), drop=True)
    engine.send(stored([3], C, 2), stored([4], X, medium="tape"))
    settle(client, engine)
    stream = ("0", engine.url, name)
    totals = {
        ("events_total", "zmq_engine", "received"): 4,
        ("events_total", "zmq_engine", "applied"): 3,
        ("events_total", "zmq_engine", "dropped"): 1,
        ("event_seq_anomalies_total", "gap", "zmq_engine"): 1,
    }
    own = {
        ("stream_connected", *stream): 1,
        ("stream_complete", *stream): 1,
        ("stream_lag_seconds", *stream): 0,
        ("stream_gaps_total", *stream): 1,
        ("stream_replays_total", *stream): 2,
        ("stream_skipped_events_total", *stream, "unknown_medium"): 1,
    }
    samples = scrape(http)
    assert samples.items() >= (totals | own).items()

    real = {name for name, *_ in samples}
    for file in ("alerts.yaml", "dashboard.json"):
        used = set(re.findall(r"kv_conductor_(\w+)", (MONITORING / file).read_text()))
        assert (len(used) > 5, used - real) == (True, set())

    client.unregister(name)
    samples = scrape(http)
    assert samples.items() >= totals.items()
    assert not own.keys() & samples.keys()


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, which comes with Prometheus")
def test_prometheus_accepts_the_alerts_and_the_dashboards_queries(tmp_path):
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]
    ]
    rules = [{"record": f"panel_{number}", "expr": each} for number, each in enumerate(queries)]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run(
        ["promtool", "check", "rules", MONITORING / "alerts.yaml", tmp_path / "rules.json"], check=True
    )
