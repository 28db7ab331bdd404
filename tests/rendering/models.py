"""Models for the tests: real tokenizers from the hub, and small ones that are trained on the spot."""

import functools
import json
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

SMOLLM2, SMOLLM3 = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = Path(json.__file__).read_text().splitlines(keepends=True) + ["潮汐 café 1234567\n\n\n"] * 20


@functools.cache
def download(name):
    wanted = ["config.json", "tokenizer*.json", "special_tokens_map.json", "chat_template.jinja"]
    return Path(snapshot_download(name, allow_patterns=wanted))


def with_bos(folder):
    """SmolLM3's tokenizer as Llama 3 has it, which it comes from: with a BOS."""
    shutil.copytree(download(SMOLLM3), folder)
    bos = "<|begin_of_text|>"
    pipeline = json.loads((folder / "tokenizer.json").read_bytes())
    pipeline["post_processor"]["single"].insert(0, {"SpecialToken": {"id": bos, "type_id": 0}})
    pipeline["post_processor"]["special_tokens"] = {bos: {"id": bos, "ids": [128000], "tokens": [bos]}}
    settings = json.loads((folder / "tokenizer_config.json").read_bytes()) | {"bos_token": bos}
    return write(folder, tokenizer=pipeline, tokenizer_config=settings)


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def trained(*, byte_level=True, pre_tokenizer=None, normalizer=None):
    """A BPE of a few hundred tokens."""
    tokenizer = Tokenizer(models.BPE() if byte_level else models.BPE(unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizer
    default = pre_tokenizers.ByteLevel(add_prefix_space=False) if byte_level else pre_tokenizers.Metaspace()
    tokenizer.pre_tokenizer = pre_tokenizer or default
    alphabet = pre_tokenizers.ByteLevel.alphabet() if byte_level else []
    reserved = [] if byte_level else ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=alphabet, special_tokens=reserved, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    pipeline = json.loads(tokenizer.to_str())
    del pipeline["added_tokens"][3:]  # the bytes are ordinary tokens
    return Tokenizer.from_str(json.dumps(pipeline))


def save(folder, tokenizer, config=None, **settings):
    write(folder, tokenizer_config={"tokenizer_class": "PreTrainedTokenizerFast"} | settings)
    tokenizer.save(str(folder / "tokenizer.json"))
    return write(folder, config=config or {"model_type": "llama"})


def chat(*contents, **fields):
    """The user's and the assistant's messages in turn."""
    roles = ("user", "assistant")
    return {
        "messages": [{"role": roles[at % 2], "content": text} for at, text in enumerate(contents)],
        **fields,
    }
