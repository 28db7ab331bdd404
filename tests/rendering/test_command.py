"""`kvconductor render`."""

import json
import subprocess
import sys

import pytest

from tests.rendering import models

HI = models.chat("Hi 潮\x1b[2J")


@pytest.fixture
def run(small_model, tmp_path):
    def run(body, *options, encoding="utf-8"):
        path = tmp_path / "request.json"
        path.write_text(body if isinstance(body, str) else json.dumps(body, ensure_ascii=False), encoding)
        command = [sys.executable, "-m", "kvconductor", "render", small_model, path, *options]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=60)
        return done.returncode, done.stdout + done.stderr

    return run


def test_it_prints_the_text_and_the_ids(run, renderer):
    ids = renderer.render(HI).token_ids.tolist()
    text = "<|im_start|>user\nHi 潮\\x1b[2J<|im_end|>\n<|im_start|>assistant\n"
    assert run(HI, encoding="utf-16") == (0, f"{text}\n\n{len(ids)} tokens:\n{ids}\n")


def test_the_fields_tell_the_route(run):
    status, output = run({"prompt": [4, 5]}, "--json")
    assert (status, json.loads(output)) == (0, {"text": None, "token_ids": [4, 5], "partial": False})


def test_it_shows_where_the_engine_differs(run, engines):
    status, output = run(HI, "--engine-url", engines().url)
    assert (status, output.splitlines()[-1]) == (0, "The engine has the same ids.")
    other = engines(chat_template=models.CHATML.replace("<|im_start|>", "<|im_start|><s>"))
    status, output = run(HI, "--engine-url", other.url)
    assert status == 1
    assert "differ from token 1 on" in output
    assert output.splitlines()[-1].split()[1].endswith("='<s>'")


def test_what_is_not_rendered_here_is_asked(run, engines):
    engine, options = engines(), ["--chat-template", "{{ 'a'|wordwrap }}"]
    status, output = run(HI, *options, "--engine-url", engine.url)
    assert (status, output.splitlines()[-1]) == (0, str(engine.ids(HI)))
    status, output = run(HI, *options)
    assert status == 2
    assert "wordwrap" in output


def test_a_malformed_request_is_one_line(run):
    assert run({"messages": [{}]}) == (2, "error: messages[0].role: is required\n")
