"""Where the template comes from, and what is said of files and options that are wrong."""

import shutil

import pytest

from kvconductor.errors import InvalidInputError
from kvconductor.rendering import Renderer
from tests.rendering import models

HI = models.chat("Hi")
WITH_TOOLS = HI | {"tools": [{"function": {"name": "f"}}]}


@pytest.fixture
def model(small_model, tmp_path):
    return shutil.copytree(small_model, tmp_path / "model")


def texts(model, **options):
    renderer = Renderer(model, **options)
    return renderer.text(HI), renderer.text(WITH_TOOLS)


def test_which_template_counts(model):
    named = [{"name": name, "template": name} for name in ("rag", "default", "tool_use")]
    models.write(model, tokenizer_config={"chat_template": named})
    assert texts(model) == ("default", "tool_use")
    assert texts(model, engine="sglang") == ("rag", "rag")
    (model / "chat_template.jinja").write_text("file")
    assert texts(model) == ("file", "file")
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates" / "tool_use.jinja").write_text("tool file")
    assert texts(model) == ("file", "tool file")
    models.write(model, chat_template={"chat_template": "processor"})
    assert texts(model) == ("processor", "tool file")
    assert texts(model, chat_template="{{ 'given' }}" * 1000)[0] == "given" * 1000


def test_files_as_windows_saves_them(model):
    expected = Renderer(model).render(HI)
    for path in model.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    template = model / "given.jinja"
    template.write_text(models.CHATML + "\n", encoding="utf-8-sig", newline="\r\n")
    assert Renderer(model, template).render(HI) == Renderer(str(model), str(template)).render(HI) == expected


def test_special_tokens_in_the_older_layout(model):
    models.write(model, tokenizer_config={}, special_tokens_map={"bos_token": {"content": "<s>"}})
    assert texts(model, chat_template="{{ bos_token }}|{{ eos_token }}")[0] == "<s>|"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "version https://git-lfs", "tokenizer.json: Expecting value"),
        ("tokenizer.json", "{}", "not as transformers writes them"),
        ("tokenizer.json", '{"model": {"type": "Other", "vocab": {}}}', "tokenizer.json: "),
        ("tokenizer_config.json", "[]", "tokenizer_config.json: expected a JSON object"),
        ("tokenizer_config.json", '{"bos_token": 5}', "not as transformers writes them"),
        ("tokenizer_config.json", '{"chat_template": {"default": 5}}', "not as transformers writes them"),
        ("chat_template.jinja", "", "is empty"),
    ],
)
def test_a_broken_file_is_named(model, name, content, message):
    if content is None:
        (model / name).unlink()
    else:
        (model / name).write_text(content)
    with pytest.raises(InvalidInputError, match=message):
        Renderer(model)


@pytest.mark.parametrize(
    "option",
    [
        {"model": "./absent"},
        {"model": "not a name"},
        {"chat_template": "absent.jinja"},
        {"engine": "other"},
        {"engine_url": "ftp://127.0.0.1"},
        {"engine_url": "http://127.0.0.1:port"},
        {"api_key": "line\nbreak"},
        {"cache_bytes": -1},
        {"chat_template_kwargs": {"a": object()}},
        {"chat_template_content_format": "other"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_wrong_option_is_named(small_model, option):
    with pytest.raises(InvalidInputError, match=f"^{next(iter(option))}: "):
        Renderer(**{"model": small_model} | option)
