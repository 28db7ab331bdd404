import json
import os
import subprocess
import sys

import pytest

from kvconductor import InvalidInputError
from kvconductor.config import migrate_file

DOCUMENT = {
    "version": "v2.0",
    "motor_coordinator_config": {
        "api_config": {"port": 1025, "说明": "协调器"},
        "scheduler_config": {"scheduler_type": "kv_cache_affinity", "kv_conductor_config": {"note": "ours"}},
        "prefill_kv_event_config": {"conductor_service": "kvc", "model_path": "/模型/a", "block_size": 32},
    },
    "kv_conductor_config": {"xpu_endpoint": "tcp://*:6000"},
}
TEXT = json.dumps(DOCUMENT, indent=4, ensure_ascii=False)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "user config.json"
    path.write_text(TEXT, encoding="utf-8")
    return path


def run(*arguments):
    command = [sys.executable, "-m", "kvconductor", "config", "migrate", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_result_goes_to_standard_output_and_notices_to_standard_error(file):
    done = run(file)
    assert done.returncode == 0
    config = json.loads(done.stdout)
    assert (config["block_size"], config["npu_endpoint"], config["model_path"]) == (
        32,
        "tcp://*:6000",
        "/模型/a",
    )
    assert "prefill_kv_event_config is deprecated" in done.stderr
    assert list(file.parent.iterdir()) == [file]
    assert file.read_text(encoding="utf-8") == TEXT


def test_writing_moves_the_settings_and_keeps_everything_else(file):
    file.chmod(0o640)
    printed = json.loads(run(file, "--write").stdout)
    expected = json.loads(TEXT)
    del expected["motor_coordinator_config"]["prefill_kv_event_config"]
    expected["motor_coordinator_config"]["scheduler_config"]["kv_conductor_config"] |= printed
    assert json.loads(file.read_bytes()) == expected
    assert "协调器" in file.read_text(encoding="utf-8")
    backup = file.with_name(f"{file.name}.bak")
    assert backup.read_text(encoding="utf-8") == TEXT
    assert {path: path.stat().st_mode & 0o777 for path in file.parent.iterdir()} == {
        file: 0o640,
        backup: 0o640,
    }


def test_an_earlier_backup_is_never_overwritten(file):
    migrate_file(file, write=True)
    assert "up to date" in migrate_file(file, write=True).notices[-1]
    file.write_text("{}")
    migrate_file(file, write=True)
    backups = {
        path.name.removeprefix(file.name): path.read_text("utf-8") for path in file.parent.glob("*.bak*")
    }
    assert backups == {".bak": TEXT, ".bak.1": "{}"}


def test_a_link_stays_a_link(file):
    link = file.with_name("link.json")
    link.symlink_to(file)
    migrate_file(link, write=True)
    assert link.is_symlink()
    assert "prefill_kv_event_config" not in file.read_text("utf-8")


def test_a_failed_write_leaves_the_file_whole(file, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        migrate_file(file, write=True)
    assert {path: path.read_text("utf-8") for path in file.parent.iterdir()} == {file: TEXT}


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        f"\n\n{TEXT}\n\n".replace("    ", "\t").encode(),
        json.dumps(DOCUMENT, sort_keys=True).encode(),
        TEXT.replace("32", '"32"').encode(),
        TEXT.replace('"kvc"', '" kvc "').encode(),
    ],
    ids=["bom", "utf-16", "crlf", "tabs", "escaped", "quoted-number", "spaces"],
)
def test_a_file_saved_another_way_migrates_to_the_same_result(file, saved):
    expected = migrate_file(file).config
    file.write_bytes(saved)
    assert migrate_file(file, write=True).config == expected
    assert migrate_file(file).config == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"a": 1,\n"b" 2}', "line 3"),
        (b'{\n"a": 1,\n}', "trailing comma.*line 2"),
        (b"", "not valid JSON"),
        (TEXT.encode("gbk"), "utf-8"),
        (b'{"kv_conductor_config": {"block_size": "x"}}', "kv_conductor_config.block_size"),
        (b'{"note": 1, "note": 2}', "note: appears 2 times"),
    ],
)
def test_a_bad_file_is_refused_and_left_alone(file, content, message):
    file.write_bytes(content)
    with pytest.raises(InvalidInputError, match=message):
        migrate_file(file, write=True)
    assert {path: path.read_bytes() for path in file.parent.iterdir()} == {file: content}


def test_the_command_fails_without_a_traceback(tmp_path):
    done = run(tmp_path / "absent.json")
    assert (done.returncode, done.stdout) == (2, "")
    assert "absent.json" in done.stderr
    assert "Traceback" not in done.stderr
