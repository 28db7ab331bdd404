"""What goes wrong with the conductor itself gives a finding, a metric and an alert."""

import re
import types
from pathlib import Path

import httpx
import pytest
import uvicorn
import yaml

from kvconductor import Client
from kvconductor.server import create_app, listen
from kvconductor.server.status import findings
from tests.server.wire import in_thread, scrape, store
from tests.support import A, follow, free_port, serve, wait_until

ROOT = Path(__file__).parents[3]
ALERTS = yaml.safe_load((ROOT / "deploy/monitoring/alerts.yaml").read_text())["groups"][0]["rules"]


def look(server):
    """The subjects of each finding, and the alerts whose plain comparison holds."""
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        samples, report = scrape(http), http.get("/status").json()
    firing = set()
    for alert in ALERTS:
        if parts := re.fullmatch(r"kv_conductor_(\w+) (==|>) (\d+)", alert["expr"]):
            values, bound = [value for key, value in samples.items() if key[0] == parts[1]], int(parts[3])
            if any(value > bound if parts[2] == ">" else value == bound for value in values):
                firing.add(alert["alert"].removeprefix("KvConductor"))
    return {finding["code"]: finding["subjects"] for finding in report["findings"]}, firing


def test_snapshots_that_fail_and_a_last_one_that_does(tmp_path):
    with serve("--state-dir", tmp_path, "--snapshot-interval-secs", 0.1) as server:
        assert look(server) == ({}, set())
        server.fill_the_disk()
        wait_until(lambda: look(server)[1] == {"SnapshotsFail"})
        (subject,) = look(server)[0]["snapshots_fail"]
        assert "File too large" in subject
        server.fill_the_disk(full=False)
        wait_until(lambda: look(server) == ({}, set()))
        server.fill_the_disk()
        assert server.stop() == 2


def test_a_registration_that_cannot_be_restored(tmp_path):
    with serve("--state-dir", tmp_path) as server, Client(server.url) as client:
        for name in ("w1", "w2"):
            client.register(name, model="m", block_size=4)
    with serve("--state-dir", tmp_path, "--max-streams", 1) as server, Client(server.url) as client:
        found, firing = look(server)
        assert (list(found), firing) == (["not_restored"], {"MembersNotRestored"})
        assert re.fullmatch(r"w2 \(.*max_streams.*\)", *found["not_restored"])
        client.unregister("w2")
        assert look(server) == ({}, set())


def test_blocks_that_a_start_drops_and_a_damaged_file(tmp_path):
    with serve("--state-dir", tmp_path) as server, Client(server.url) as client:
        client.apply_events("w1", store("w1", A)["events"], model="m")
    with serve("--state-dir", tmp_path, "--identity-mode", "legacy") as server:
        assert list(look(server)[0]) == ["index_dropped"]
    (tmp_path / "snapshot.kvc").write_bytes(b"nonsense")
    with serve("--state-dir", tmp_path) as server:
        assert "state_damaged" in look(server)[0]


def test_a_replay_socket_that_never_answers(publishers):
    engine, silent = publishers(replay=False), f"tcp://127.0.0.1:{free_port()}"
    with serve() as server, Client(server.url) as client:
        client.register("w1", model="m", block_size=4, endpoints={"npu": engine.url}, replay_endpoint=silent)
        expected = {"replay_unanswered": [f"w1 ({silent})"]}, {"ReplayUnanswered"}
        wait_until(lambda: look(server) == expected, timeout=60)
        engine.close()
        wait_until(lambda: look(server) == ({"disconnected": [f"w1 ({engine.url})"]}, {"StreamDown"}))


@pytest.mark.parametrize(
    ("change", "code", "alerts"),
    [
        ({"upper_bound": True, "doubts": ["drafter_windows"]}, "answers_may_be_high", set()),
        ({"replay_seconds": 31.0}, "replay_never_ends", {"ReplayNeverEnds"}),
        ({"skipped": {"internal_error": 1}, "engine_events": 999, "complete": False}, "index_failed", set()),
    ],
)
def test_stream_states_that_take_long_to_bring_about(
    conductor, publishers, monkeypatch, change, code, alerts
):
    follow(conductor, publishers())
    (row,) = wait_until(lambda: [row for row in conductor.streams() if row["state"] == "live"])
    monkeypatch.setattr(conductor, "iter_streams", lambda: iter([row | change]))
    listener = listen("127.0.0.1", 0)
    with in_thread(uvicorn.Server(uvicorn.Config(create_app(conductor), log_config=None)), listener) as port:
        found, firing = look(types.SimpleNamespace(url=f"http://127.0.0.1:{port}"))
    assert (list(found), firing) == ([code], alerts)


def test_the_manual_lists_every_finding():
    codes = {
        check.code for name, checks in vars(findings).items() if name.endswith("_CHECKS") for check in checks
    }
    assert set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/status.md").read_text(), re.MULTILINE)) == codes
