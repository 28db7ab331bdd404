import contextlib
import subprocess
import sys
import zipfile

import pytest

from kvconductor.rendering import Renderer
from tests.rendering import models
from tests.rendering.engine import FakeEngine

TRL = "trl==1.21.1"


@pytest.fixture(scope="session")
def trl_templates(pytestconfig, tmp_path_factory):
    """The chat templates in the wheel of trl, by file name. Installing it would bring torch."""
    cache = getattr(pytestconfig, "cache", None)
    folder = cache.mkdir(TRL) if cache else tmp_path_factory.mktemp("trl")
    if not any(folder.glob("*.whl")):
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder, TRL]
        subprocess.run(command, check=True)
    templates = zipfile.Path(next(folder.glob("*.whl")), "trl/chat_templates/").iterdir()
    return {path.name: path.read_text(encoding="utf-8") for path in templates if path.suffix == ".jinja"}


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    tokenizer = models.trained()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<image>", "<s>"])
    config = {"model_type": "llama", "max_position_embeddings": 64}
    settings = {"chat_template": models.CHATML, "bos_token": "<s>", "eos_token": "<|im_end|>"}
    return models.save(tmp_path_factory.mktemp("small"), tokenizer, config, **settings)


@pytest.fixture
def renderer(small_model):
    return Renderer(small_model)


@pytest.fixture
def engines(small_model):
    """Makes engines that serve the small model, with the arguments of FakeEngine."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(FakeEngine(small_model, **options))
