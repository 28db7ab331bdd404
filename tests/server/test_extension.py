"""A package above the server adds a port, findings, a section and metrics."""

import signal
import subprocess
import sys

import httpx

from tests.server.wire import RawConnection, head, scrape
from tests.support import wait_until

PROGRAM = """
from prometheus_client.core import GaugeMetricFamily
from starlette.responses import PlainTextResponse
from kvconductor import Settings
from kvconductor.server import Check, HttpServer, Limits, listen, run

async def app(scope, receive, send):
    if scope["type"] == "http":
        await PlainTextResponse((await receive())["body"])(scope, receive, send)

class Echo:
    name = "echo"

    def __init__(self, conductor):
        listener = listen("127.0.0.1", 0)
        print(listener.getsockname()[1])
        limits = Limits(max_connections=9, max_body_bytes=9, max_buffered_bytes=9, client_timeout_secs=60)
        self.server = HttpServer(app, listener, limits, error_body=lambda status, message: b"%d!" % status)

    def section(self):
        return {"calls": [1, 2]}

    def findings(self):
        return [(Check("hoarse", "error", "It is hoarse", "Rest."), "the echo")]

    def collect(self):
        return [GaugeMetricFamily("kv_conductor_echoes", "Echoes.", 3)]

run(Settings(port=0), Echo)
"""


def test_an_extension_is_served_beside_the_conductor_and_stops_first():
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, text=True) as process:
        try:
            port, url = int(process.stdout.readline()), process.stdout.readline().split()[-1]
            with (
                httpx.Client(base_url=url, trust_env=False) as http,
                RawConnection(port) as slow,
                RawConnection(port) as wordy,
            ):
                report = http.get("/status").json()
                assert (report["health"], report["echo"]) == ("error", {"calls": [1, 2]})
                assert report["findings"][0]["subjects"] == ["the echo"]
                assert scrape(http)["echoes",] == 3
                wordy.send(head("Content-Length: 10"))
                assert wordy.reply() == (413, b"413!")

                slow.send(head("Content-Length: 5", "Expect: 100-continue"))
                assert slow.reply()[0] == 100
                with RawConnection(port) as idle:
                    idle.send(head())
                    assert idle.reply()[0] == 200
                    process.send_signal(signal.SIGTERM)
                    assert idle.is_closed_by_server()
                assert http.get("/ready").status_code == 200
                slow.send(b"hello")
                assert slow.reply() == (200, b"hello")
            wait_until(lambda: process.poll() is not None)
        finally:
            process.kill()
    assert process.returncode == 0
