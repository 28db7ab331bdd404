import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from kvconductor import Client, LimitExceededError, Settings, __version__
from tests.support import free_port, serve, wait_until

KVCONDUCTOR = [sys.executable, "-m", "kvconductor"]
SCRIPTS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["scripts"]


def run(*command):
    env = os.environ | {"COLUMNS": "200"}
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=60, env=env)


def script(name):
    module, function = SCRIPTS[name].split(":")
    return [sys.executable, "-c", f"import {module}; {module}.{function}()"]


@pytest.mark.parametrize("command", [KVCONDUCTOR, *map(script, SCRIPTS)], ids=["module", *SCRIPTS])
def test_version(command):
    assert run(*command, "--version").stdout == f"kvconductor {__version__}\n"


def test_every_setting_is_a_flag():
    flags = set(re.findall(r"--([\w-]+)", run(*KVCONDUCTOR, "serve", "--help").stdout))
    assert {name for name in Settings.model_fields if name.replace("_", "-") not in flags} == {
        "registrations"
    }


def test_mindie_motors_command_line_starts_the_server():
    port = free_port()
    flags = f"--host 127.0.0.1 -p {port} --maintenance-interval-secs 0 --identity-mode legacy"
    with subprocess.Popen(
        [*script("kv-conductor"), *flags.split()], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout.readline() == f"listening on http://127.0.0.1:{port}\n"
            with Client(f"http://127.0.0.1:{port}") as client:
                wait_until(client.ready)
        finally:
            process.terminate()
    assert process.returncode == 0


def test_flags_win_over_variables_and_variables_over_the_file(tmp_path):
    config = tmp_path / "conductor.toml"
    config.write_text("max_query_tokens = 1\nmax_name_bytes = 1\nmax_body_bytes = 3000\n")
    env = {"KVCONDUCTOR_MAX_QUERY_TOKENS": "2", "KVCONDUCTOR_MAX_NAME_BYTES": "20"}
    with serve("--config", config, "--max-query-tokens", 3, env=env) as server, Client(server.url) as client:
        client.register("w1", model="m", block_size=4)
        assert not client.query("m", [1] * 3)
        with pytest.raises(LimitExceededError, match="max_query_tokens"):
            client.query("m", [1] * 4)
        with pytest.raises(LimitExceededError, match=r"max_name_bytes \(20\)"):
            client.register("w" * 21, model="m", block_size=4)
        with pytest.raises(LimitExceededError, match=r"max_body_bytes \(3000\)"):
            client.query("m", [1] * 1000)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--port", "70000"], "port"),
        (["--identity-mode", "v2"], "identity_mode"),
        (["--config", "missing.toml"], "missing.toml"),
        (["--port", "0", "--ssl-certfile", __file__], "ssl_certfile"),
    ],
)
def test_a_wrong_setting_is_one_line(flags, named):
    result = run(*KVCONDUCTOR, "serve", *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(f"error: .*{named}.*\n", result.stderr)
