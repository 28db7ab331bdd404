"""`kvconductor demo`."""

import os
import re
import signal
import socket
import subprocess
import sys

from kvconductor import Client
from tests.support import free_port

DEMO = (sys.executable, "-m", "kvconductor", "demo")
OFFLINE = {"HF_HUB_OFFLINE": "1", "no_proxy": "*"}


def test_it_saves_prefill_stops_by_itself_and_gives_way_on_taken_ports():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = [f"--port={port}", f"--gateway-port={port}", "--seconds=0.2"]
        done = subprocess.run([*DEMO, *flags], capture_output=True, text=True, env=os.environ | OFFLINE)
    assert (done.returncode, done.stderr, f":{port}" in done.stdout) == (0, "", False)
    rows = re.findall(r"(?:Round-robin|kvconductor) +([\d,]+) ", done.stdout)
    in_turn, by_cache = (int(each.replace(",", "")) for each in rows)
    assert by_cache < 0.6 * in_turn
    assert f"saved {1 - by_cache / in_turn:.0%} of the prefill" in done.stdout


def test_what_it_suggests_works(tmp_path):
    ports = free_port(), free_port()
    env = os.environ | OFFLINE | {"KVCONDUCTOR_STATE_DIR": str(tmp_path), "KVCONDUCTOR_TOKEN": "sesame"}
    flags = [f"--port={ports[0]}", f"--gateway-port={ports[1]}", "--engines=2"]
    with subprocess.Popen([*DEMO, *flags], stdout=subprocess.PIPE, text=True, env=env) as demo:
        try:
            curl = next(line for line in demo.stdout if "curl" in line)
            replies = [
                subprocess.run(curl, shell=True, capture_output=True, env=env).stdout for _ in range(2)
            ]
            first, second = (int(re.search(rb"predicted-tokens: (\d+)", each)[1]) for each in replies)
            assert first < second
            with Client(f"http://127.0.0.1:{ports[0]}") as client:
                assert client.status()["findings"] == []
        finally:
            demo.send_signal(signal.SIGINT)
            demo.stdout.read()
    assert demo.returncode == 0
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()  # its gateway is gone too
    assert not list(tmp_path.iterdir())
