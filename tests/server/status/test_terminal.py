import json
import os
import re
import subprocess
import sys

from tests.support import A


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
