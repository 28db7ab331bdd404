import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

from kvconductor.demo.model import write_model
from tests.gateway.harness import Lab, chat, topic
from tests.support import A, wait_until


def status(fleet, *flags, token=None):
    env = os.environ | {"KVCONDUCTOR_TOKEN": token or fleet.token, "COLUMNS": "200"}
    command = [sys.executable, "-m", "kvconductor", "status", fleet.server.url, *flags]
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=60)


def test_a_healthy_conductor(fleet):
    fleet.client.query("m", A)
    result = status(fleet)
    assert (result.returncode, result.stdout.splitlines()[0]) == (0, "All is well")
    assert "100% hit" in result.stdout
    assert re.search(re.escape(r"alert(1)>[bold]\x1b[2J") + r" +m +2 +0 +0 +fed over HTTP", result.stdout)


def test_a_finding_gives_status_1_and_its_remedy(fleet, tmp_path):
    for number in range(30):
        fleet.client.register(
            f"w{number}", model="m", block_size=4, endpoints={"npu": f"ipc://{tmp_path}/{number}"}
        )
    as_json, as_text = status(fleet, "--json"), status(fleet)
    assert (as_json.returncode, as_text.returncode) == (1, 1)
    (finding,) = json.loads(as_json.stdout)["findings"]
    assert (finding["code"], finding["count"]) == ("never_connected", 30)
    words = " ".join(as_text.stdout.split())
    assert all(
        part in words for part in (finding["title"], finding["remedy"], "and 25 more", "11 more; --all")
    )
    assert "w29" in status(fleet, "--all").stdout


def test_no_answer_gives_status_2(fleet):
    result = status(fleet, token="wrong")
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(r"error: .*401.*Authorization.*\n", result.stderr)


def test_a_gateway_shows_requests_in_place_of_queries(tmp_path):
    write_model(tmp_path)
    with Lab(tmp_path) as lab:
        gateway = lab.gateway(lab.engine())
        gateway.post(chat(topic(), stream=True, stream_options={"include_usage": True}))
        wait_until(lambda: gateway.status()["gateway"]["recent"]["actual_hit_rate"] is not None)
        result = status(SimpleNamespace(server=SimpleNamespace(url=gateway.status_url), token=""))
    assert re.fullmatch(
        r"1 of 1 engines up, 0 requests open. Last minute: [\d.]+ requests a second, 0 failed, "
        r"first token after [\d,]+ ms, 0% of prompt tokens cached.",
        result.stdout.splitlines()[1],
    )
