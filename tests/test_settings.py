"""Flags, variables and the config file."""

import os
import re
from pathlib import Path

import pytest

from kvconductor import Conductor, InvalidInputError, Settings
from tests.support import free_port

CONFIG = f"""
port = 1
max-streams = 2
max_name_bytes = 300

[[registrations]]
instance_id = "池"
modelname = "m"
block_size = 4
endpoint = "tcp://127.0.0.1:{free_port()}"
"""


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("KVCONDUCTOR_", "RUST_LOG"))]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_flags_win_over_variables_and_variables_over_the_file(tmp_path, monkeypatch, encoding, newline):
    (tmp_path / "c.toml").write_text(CONFIG, encoding=encoding, newline=newline)
    monkeypatch.setenv("KVCONDUCTOR_PORT", "10")
    monkeypatch.setenv("KVCONDUCTOR_MAX_STREAMS", "20")
    settings = Settings.load(tmp_path / "c.toml", port=100, max_streams=None)
    assert (settings.port, settings.max_streams, settings.max_name_bytes) == (100, 20, 300)
    with Conductor(settings) as conductor:
        assert [(each["instance_id"], each["role"]) for each in conductor.members()] == [
            ("池", "central_pool")
        ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot = 1", "prot"),
        ("port = 70000", "port"),
        ("port = ", "c.toml"),
        ("pool_ttl_secs = nan", "pool_ttl_secs"),
        ('token = " "', "token"),
        ('etcd_user = "u"', "etcd_password"),
        ('ssl_certfile = "missing.pem"', "ssl_certfile"),
        ('[[registrations]]\ninstance_id = "w"\nblock_size = 4', "registrations.0.modelname"),
        ('[[registrations]]\nendpiont = "x"', "unknown key endpiont"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InvalidInputError, match=message):
        Settings.load(tmp_path / "c.toml")


def test_a_token_is_in_no_message():
    assert "hunter2" not in repr(Settings(token="hunter2\n"))
    with pytest.raises(InvalidInputError, match="token") as refusal:
        Conductor(token="hunter2é")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("rust_log", "level"),
    [("WARN", "warning"), ("trace", "debug"), ("error,kv_conductor=debug", "debug"), ("hyper=off", "info")],
)
def test_rust_log_sets_the_level_unless_our_own_variable_does(monkeypatch, rust_log, level):
    monkeypatch.setenv("RUST_LOG", rust_log)
    assert Settings.load().log_level == level
    monkeypatch.setenv("KVCONDUCTOR_LOG_LEVEL", "error")
    assert Settings.load().log_level == "error"


def test_an_embedded_conductor_ignores_the_environment(monkeypatch):
    monkeypatch.setenv("KVCONDUCTOR_PORT", "tcp://127.0.0.1:13333")  # as a Kubernetes service link sets it
    with Conductor(maintenance_interval_secs=0) as conductor:
        assert (conductor.settings.port, conductor.settings.maintenance_interval_secs) == (13333, 1)


def test_the_manual_lists_every_setting_with_its_default_and_description():
    page = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| `?(.*?)`? \| (.*) \|$", page, re.MULTILINE)
    assert rows == [
        (name, "" if field.default in (None, ()) else str(field.default).lower(), field.description)
        for name, field in Settings.model_fields.items()
    ]
