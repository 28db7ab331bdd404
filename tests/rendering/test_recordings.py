"""Requests with the ids that vLLM's and SGLang's own code gave them. Each file's first line says what ran."""

import datetime
import gzip
import json
import time
from pathlib import Path

import pytest

from kvconductor.errors import InvalidInputError, NotRenderableError
from kvconductor.rendering import Renderer
from tests.rendering import models

RECORDINGS = sorted(Path(__file__).with_name("prompts").glob("*.jsonl.gz"))


@pytest.fixture(scope="module")
def model_with_bos(tmp_path_factory):
    return models.with_bos(tmp_path_factory.mktemp("bos") / "model")


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.name.partition(".")[0])
def test_the_engines_ids(path, trl_templates, model_with_bos, monkeypatch):
    with gzip.open(path) as file:
        first, *lines = map(json.loads, file)
    meta = first["meta"]
    noon = datetime.datetime.fromisoformat(f"{meta['date']}T12:00").timestamp()
    monkeypatch.setattr(time, "time", lambda: noon)  # for templates that print the date
    override = meta.get("chat_template_override")
    renderer = Renderer(
        model_with_bos if meta.get("with_bos") else meta["model"],
        trl_templates[Path(override["file"]).name] if override else meta.get("chat_template"),
        meta.get("engine", "vllm"),
        max_model_len=meta.get("max_model_len"),
    )

    def outcome(body, route):
        try:
            prompt = renderer.render(body, route)
        except InvalidInputError, NotRenderableError:
            return "refused"
        return prompt.token_ids.tolist(), prompt.partial

    assert len(lines) > 30
    for line in lines:
        if "error" in line:
            expected = "refused"
        else:
            expected = (line["prompts"][0], True) if "prompts" in line else (line["token_ids"], False)
        # All but the first come from the cache.
        request = line["request"]
        for body in (
            json.dumps(request).encode(),
            json.dumps(request, ensure_ascii=False, indent=1),
            request,
        ):
            assert outcome(body, line["route"]) == expected, line["name"]
