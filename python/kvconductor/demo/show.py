"""Runs the demo, and says what happens."""

import contextlib
import os
import socket
import time

from rich import box
from rich.console import Console
from rich.table import Table

from kvconductor import Matches
from kvconductor.client import Client, start_server
from kvconductor.demo.fleet import EXAMPLE, MODEL, Fleet

_PAUSE_SECS = 0.025


def run(port: int, engines: int, seconds: float) -> None:
    # The user's settings may name an etcd or a state directory, where simulated engines have no place.
    env = {name: value for name, value in os.environ.items() if not name.startswith("KVCONDUCTOR_")}
    with (
        start_server(port=port if _is_free(port) else 0, log_level="error", env=env) as server,
        Client(server.url, token="") as client,
        contextlib.closing(Fleet(client, engines)) as fleet,
    ):
        fleet.cache_example()
        fleet.settle()
        _explain(server.url, engines, client.query(MODEL, EXAMPLE))
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            fleet.serve_request()
            fleet.cache_example()
            time.sleep(_PAUSE_SECS)


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def _explain(url: str, engines: int, matches: Matches) -> None:
    answer = Table(
        "worker", "rank", "matched_tokens", "npu_blocks", "cpu_blocks", "disk_blocks", box=box.SIMPLE
    )
    for (name, rank), match in sorted(matches.items()):
        figures = (rank, match.matched_tokens, match.npu_blocks, match.cpu_blocks, match.disk_blocks)
        answer.add_row(name, *map(str, figures))
    last = EXAMPLE[-1]
    console = Console(highlight=False, markup=False, soft_wrap=True)
    console.print(f"kvconductor is at {url}, following {engines} simulated engines over ZMQ.\n")
    console.print(f'Who has cached the prompt 1, 2, ..., {last} of model "{MODEL}"?', style="bold")
    console.print(answer)
    console.print("Ask it yourself:", style="bold")
    console.print(
        f"""  curl {url}/query -H 'Content-Type: application/json' """
        f"""-d '{{"model": "{MODEL}", "token_ids": ['"$(seq -s, {last})"']}}'\n"""
    )
    console.print("The engines now serve chat traffic. Watch it:", style="bold")
    console.print(f"  {url}/\n  kvconductor status {url}\n\nCtrl-C stops the demo.")
