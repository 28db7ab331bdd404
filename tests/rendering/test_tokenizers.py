"""The ids are those of the pipeline that transformers builds, from the cache too."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors
from tokenizers.models import WordLevel
from transformers import AutoTokenizer

from kvconductor.errors import NotRenderableError
from kvconductor.rendering import Renderer
from tests.rendering import models

WORDS = [
    *"a b json The decode 1234567 0.5 ١٢٣ ½ 's 'LL ſ 潮汐 の 배 🌊 👨‍👩‍👧 é ﬁ ▁ _ - . ( < > | / def".split(),  # noqa: RUF001, SIM905
    *(
        " ",
        " ",
        "  ",
        "\n",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\x00",
        "\x04",
        "\x1c",
        "\x85",
        "\xa0",
        "\u2028",
        "\u200b",
    ),
    *("e\u0301", "\u0301", "\u212b", "\u1112\u1161\u11ab", "a\u0307\u0323"),
]
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def ids_of(renderer, text, **fields):
    return renderer.render({"prompt": text, **fields}, "/v1/completions").token_ids.tolist()


def assert_as_transformers(folder, count=300):
    oracle, renderer = AutoTokenizer.from_pretrained(folder), Renderer(folder)
    rng = random.Random(1)
    added = [token.content for token in oracle.added_tokens_decoder.values()]
    added = rng.sample(added, min(len(added), 8))
    words = WORDS + 3 * added + [token[:-1] for token in added if token[1:]]
    for number in range(count):
        # Short texts repeat their segments in other places. Long ones are cut at line starts.
        is_long = number % 100 == 0
        text = "".join(rng.choices(WORDS, k=9000) if is_long else rng.choices(words, k=rng.randint(1, 12)))
        special = number % 2 == 0
        expected = oracle.encode(text, add_special_tokens=special)
        assert ids_of(renderer, text, add_special_tokens=special) == expected, repr(text[:200])
    return renderer


@pytest.mark.parametrize(
    "name",
    [
        models.SMOLLM2,  # transformers drops a step of its file, and its vocabulary lacks bytes
        models.SMOLLM3,
        "FacebookAI/roberta-base",  # BOS and EOS, and a token that strips white space
        "google-t5/t5-small",  # Metaspace, Unigram and SentencePiece's normalizer
    ],
)
def test_a_published_tokenizer(name):
    assert assert_as_transformers(models.download(name)).stats()["cache_hit_bytes"] > 0


def split_bytes(pattern):
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def metaspace(scheme, *, split=False):
    return {
        "byte_level": False,
        "pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split),
    }


PIPELINES = {
    "bytes": {},
    "prefix space": {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
    "Llama 3": {"pre_tokenizer": split_bytes(LLAMA3_PATTERN)},
    "Llama 3 with NFC": {"pre_tokenizer": split_bytes(LLAMA3_PATTERN), "normalizer": normalizers.NFC()},
    "a pattern of its own": {"pre_tokenizer": split_bytes(r"\p{L}{1,4}|\s+(?=\d)|\S")},
    "strip and lower": {"normalizer": normalizers.Sequence([normalizers.Strip(), normalizers.Lowercase()])},
    "Metaspace first": metaspace("first"),
    "Metaspace first, split": metaspace("first", split=True),
    "Metaspace always": metaspace("always"),
    "Metaspace never": metaspace("never"),
    "Llama 2": metaspace("never")
    | {"normalizer": normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])},
}


def token(content, **flags):
    return AddedToken(content, **{"normalized": False} | flags)


TOKENS = {
    "plain": [token("<a>"), token("<a>b"), token("<<a>>"), token("\n\n")],
    "stripping": [
        token("<a>", lstrip=True),
        token("<b>", rstrip=True),
        token("<c>", lstrip=True, rstrip=True),
    ],
    "stripping and white": [token("<b>", lstrip=True), token("  ")],
    "single word": [token("ab", single_word=True), token("<b")],
    "normalized": [token("<a>"), token("<B>", normalized=True), token("é.", normalized=True)],
}


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_segments_are_exact(tmp_path, pipeline, tokens):
    tokenizer = models.trained(**PIPELINES[pipeline])
    tokenizer.add_tokens(TOKENS[tokens])
    assert_as_transformers(models.save(tmp_path, tokenizer))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"tokenizer_class": "LlamaTokenizer"}),
        ("llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True, "add_bos_token": False}),
        ("llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("mistral", {"tokenizer_class": "LlamaTokenizer"}),
        ("gemma2", {"tokenizer_class": "GemmaTokenizer"}),
        ("llama", {"tokenizer_class": "LlamaTokenizer", "bytes": True}),
        ("qwen2", {"tokenizer_class": "LlamaTokenizerFast", "bytes": True}),
        ("qwen3", {"tokenizer_class": "Qwen2Tokenizer", "bytes": True}),
        ("qwen3", {"tokenizer_class": "PreTrainedTokenizerFast", "bytes": True}),
        ("qwen3_5", {"tokenizer_class": "Qwen2Tokenizer", "bytes": True}),
        ("granite", {"tokenizer_class": "GPT2Tokenizer", "bytes": True}),
        ("gpt2", {"tokenizer_class": None, "add_prefix_space": True, "bytes": True}),
        ("gpt_neox", {"tokenizer_class": "GPTNeoXTokenizer", "bytes": True}),
        ("cohere", {"tokenizer_class": "CohereTokenizerFast", "bytes": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", ["in the file", "in the settings"])
def test_a_class_of_transformers_overrules_the_file(tmp_path, model_type, settings, layout):
    settings = dict(settings)
    tokenizer = models.trained(byte_level=settings.pop("bytes", False))
    tokenizer.normalizer = normalizers.Lowercase()  # which no class has
    tokenizer.add_special_tokens(["<s>", "<|one|>", "<|two|>"])
    bos = ("<s>", tokenizer.token_to_id("<s>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[bos])
    settings |= {"pad_token": "<|pad|>", "additional_special_tokens": ["<|extra|>"]}
    if layout == "in the settings":
        listed = {token.pop("id"): token for token in json.loads(tokenizer.to_str())["added_tokens"]}
        listed[max(listed)]["rstrip"] = True
        settings["added_tokens_decoder"] = listed | {9999: {"content": "<|three|>", "special": False}}
    assert_as_transformers(
        models.save(tmp_path, tokenizer, {"model_type": model_type}, **settings), count=100
    )


def test_whole_words(tmp_path):
    tokenizer = Tokenizer(WordLevel({"?": 0, "a": 1, "json": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>"])
    assert_as_transformers(models.save(tmp_path, tokenizer))


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "CodeLlamaTokenizer"},
        {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}},
        {"split_special_tokens": True},
    ],
    ids=str,
)
def test_an_unknown_pipeline_is_not_guessed(tmp_path, settings):
    with pytest.raises(NotRenderableError):
        Renderer(models.save(tmp_path, models.trained(), **settings))


@pytest.mark.parametrize(
    "tokens", [[token("<b>", rstrip=True), token("  ")], [token("ab", single_word=True), token("b>")]]
)
def test_tokens_that_can_overlap_are_not_guessed(tmp_path, tokens):
    tokenizer = models.trained()
    tokenizer.add_tokens(tokens)
    with pytest.raises(NotRenderableError, match="overlap"):
        Renderer(models.save(tmp_path, tokenizer))


def test_a_follow_up_turn_encodes_only_its_new_text(renderer):
    turns = ["".join(models.CORPUS[start : start + 50]) for start in range(0, 250, 50)]
    renderer.render(models.chat(*turns[:3]))
    before = renderer.stats()["cache_missed_bytes"]
    renderer.render(models.chat(*turns))
    assert 0 < renderer.stats()["cache_missed_bytes"] - before - len(turns[3] + turns[4]) < 50


def test_a_longer_completion_encodes_only_its_end(tmp_path):
    renderer = Renderer(models.save(tmp_path, models.trained(**PIPELINES["Llama 3"])))
    text = "".join(f"line {number}\n" for number in range(10_000))
    ids_of(renderer, text)
    ids_of(renderer, text + "the end")
    assert renderer.stats()["cache_missed_bytes"] < len(text) + 5000


def test_a_small_cache_stays_small_and_exact_under_threads(small_model):
    renderer, uncached = Renderer(small_model, cache_bytes=20_000), Renderer(small_model, cache_bytes=0)
    start = threading.Barrier(4)

    def work(seed):
        rng = random.Random(seed)
        start.wait()
        for _ in range(500):
            body = models.chat(*rng.choices(models.CORPUS, k=5))
            assert renderer.render(body) == uncached.render(body)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert 10_000 < renderer.stats()["cache_bytes"] <= 20_000
    assert uncached.stats()["cache_bytes"] == 0
