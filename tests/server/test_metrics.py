import json
import random
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from kvconductor import Client
from tests.server.wire import ask, query, scrape, store
from tests.support import A, B, C, X, follow, pool_event, serve, settle, stored, wait_until

MONITORING = Path(__file__).parents[2] / "deploy" / "monitoring"
MINDIE_SERIES = {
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


def summed(samples, name, status):
    """Over the sources."""
    return sum(value for key, value in samples.items() if (key[0], key[-1]) == (name, status))


@pytest.fixture
def fresh():
    with (
        serve() as server,
        httpx.Client(base_url=server.url, trust_env=False) as http,
        Client(server.url) as client,
    ):
        yield http, client


def test_mindie_motors_series_are_all_there_from_the_start(fresh):
    http, _ = fresh
    assert http.get("/metrics").headers["content-type"] == "text/plain; version=0.0.4; charset=utf-8"
    names = [name for name, *_ in scrape(http)]
    assert {name: names.count(name) for name in MINDIE_SERIES} == MINDIE_SERIES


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
    wait_until(lambda: client.streams()[0]["state"] == "live")  # or the first replay might bring a batch
    engine.send(stored([1], A))
    settle(client, engine)
    engine.send(stored([2], B, 1), drop=True)
    engine.send(stored([3], C, 2), stored([4], X, medium="tape"))
    settle(client, engine)
    stream = ("0", engine.url, name)
    totals = {
        ("events_total", "zmq_engine", "received"): 3,
        ("events_total", "zmq_engine", "applied"): 2,
        ("events_total", "zmq_engine", "dropped"): 1,
        ("events_total", "replay", "received"): 1,
        ("event_batches_total", "zmq_engine", "applied"): 2,
        ("event_batches_total", "replay", "applied"): 1,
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
        used = set(re.findall(r"kv_conductor_(?!gateway_)(\w+)", (MONITORING / file).read_text()))
        assert (len(used) > 5, used - real) == (True, set())

    client.unregister(name)
    samples = scrape(http)
    assert samples.items() >= totals.items()
    assert not own.keys() & samples.keys()


def test_counts_are_written_as_whole_numbers(fresh):
    http, _ = fresh
    for _ in range(2):
        http.post("/query", json={})
    lines = http.get("/metrics").text.splitlines()
    assert 'kv_conductor_queries_total{endpoint="query",result="bad_request"} 2' in lines
    assert "kv_conductor_ready 1" in lines


def test_totals_never_fall_and_count_each_event_once(fresh, publishers):
    http, client = fresh
    rng, sent, before = random.Random(13), 0, {}
    for _ in range(3):  # under one name, whose counters start again each time
        pool = publishers(replay=False, first_seq=1)
        client.register("pool", model="m", block_size=4, endpoint=pool.url)
        pool.wait_for_subscriber()
        choices = [
            pool_event("stored", [1, 2, 3]),
            pool_event("removed", [7, 8, 9]),
            pool_event("stored", [4, 5], medium="tape"),
            pool_event("stored", [5, 6], model_name="other"),
        ]
        for events in [*(rng.choices(choices, k=2) for _ in range(8)), [stored([1], A)], choices[:1]]:
            pool.send(*events)
            settle(client, pool)
            sent, samples = sent + len(events), scrape(http)
            assert summed(samples, "events_total", "received") == sent
            outcomes = ("applied", "parse_error", "apply_error", "dropped")
            assert sum(summed(samples, "events_total", status) for status in outcomes) == sent
            assert [key for key, value in before.items() if samples[key] < value] == []
            before = {key: value for key, value in samples.items() if re.fullmatch("event.*_total", key[0])}
        client.unregister("pool")


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, which comes with Prometheus")
def test_prometheus_reads_the_metrics(fresh, publishers):
    http, client = fresh
    follow(client, publishers(), 'w"1\\\n')
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=http.get("/metrics").content, capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")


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
