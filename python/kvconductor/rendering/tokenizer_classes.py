"""Which tokenizer class transformers 5 picks for a model, and what that class builds.

For a class that it knows, transformers takes only the vocabulary from tokenizer.json, and the steps around
it from the class. So the file does not say what runs: SmolLM2's has a step that splits digits, which
`GPT2Tokenizer` drops.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatch

from kvconductor.errors import NotRenderableError
from kvconductor.rendering.files import Json, ModelFiles

AS_IN_FILE = "TokenizersBackend"

_CLASS_OF_MODEL_TYPE = {
    model_type: name
    for name, model_types in {
        AS_IN_FILE: """
            EvollaModel arctic aria beam bigbird_pegasus canary chatlm cohere_asr ernie4_5 ernie4_5_moe
            flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_image glmasr got_ocr2
            gpt_bigcode granite granitemoe granitemoehybrid granitemoeshared h2ovl_chat hyperclovax
            hyperclovax_vlm internlm2 internlm3 iquestcoder jamba kimi_k25 kimi_linear kosmos-2 llava
            llava_next mimo_v2_flash minicpm3 minicpm_ocr minicpmv minicpmv4_6 minicpmv4_7 minimax_m2
            ministral ministral3 mistral mistral3 mistral_large4 mixtral modernbert modernbert-decoder molmo
            molmo2 nemo_speechlm nemotron nvfp4 olmo2 olmo3 olmo_hybrid opencua openvla paddleocr_vl
            persimmon phi3 phi3_v phimoe pixtral smolvlm stablelm step3_vl step3p7 step5 step5_vl umt5
            vipllava voxtral voxtral_realtime xlm-roberta-xl""",
        "CohereTokenizer": "aya_vision cohere cohere2",
        "GPT2Tokenizer": "codegen dbrx emu3 gpt2 gpt_neo gptj hyperclovax_vision_v2 jais2 opt phi starcoder2",
        "GPTNeoXTokenizer": "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv xlstm",
        "GemmaTokenizer": "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma zaya",
        "LlamaTokenizer": "idefics idefics2",
        "Qwen2Tokenizer": """
            internvl ovis2 qwen2 qwen2_5_omni qwen2_5_vl qwen2_audio qwen2_moe qwen2_vl qwen3 qwen3_moe
            qwen3_next qwen3_omni_moe qwen3_vl qwen3_vl_moe""",
        "Qwen3_5Tokenizer": "qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen4_exp",
        "RobertaTokenizer": "bart roberta",
        "T5Tokenizer": "t5",
        "XLMRobertaTokenizer": "xlm-roberta",
    }.items()
    for model_type in model_types.split()
}
# The class of these types counts even against the one that the model's files name.
_OVERRULING_TYPES = {
    "hyperclovax_vision_v2",
    "qwen2",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "qwen4_exp",
}
_NAMES_AS_IN_FILE = (
    "allenai/dolma2-tokenizer",
    "deepseek-ai/deepseek-coder-*",
    "deepseek-ai/deepseek-r1-distill-llama-*",
    "stepfun-ai/step-3.7-*",
)


@dataclass(frozen=True)
class TokenizerClass:
    """`steps` gives the normalizer and the pre-tokenizer, from the settings and the file's normalizer."""

    steps: Callable[[Json, Json | None], tuple[Json | None, Json]]
    special_tokens: dict[str, str]  # the defaults
    model: Json = field(default_factory=dict)  # where its options differ from a plain BPE's
    # The roles of the tokens that go before and after a text, if the class overrules the file.
    around: tuple[list[str], list[str]] | None = None


def class_name(files: ModelFiles, pipeline: Json) -> str:
    settings, model_type = files.tokenizer_config, files.config.get("model_type")
    code = settings.get("auto_map") or {}
    if isinstance(code, list) or "AutoTokenizer" in code:
        raise NotRenderableError("the model brings the code of its own tokenizer")
    named = (settings.get("tokenizer_class") or files.config.get("tokenizer_class") or "").removesuffix(
        "Fast"
    )
    usual = _CLASS_OF_MODEL_TYPE.get(model_type or "")
    if usual and (not named or usual == AS_IN_FILE or model_type in _OVERRULING_TYPES):
        named = usual
    is_byte_level = "ByteLevel" in str(pipeline.get("pre_tokenizer")) + str(pipeline.get("decoder"))
    if (
        named in ("", "PreTrainedTokenizer", "PythonBackend")
        or (named == "LlamaTokenizer" and is_byte_level)
        or any(fnmatch(files.name.lower(), pattern) for pattern in _NAMES_AS_IN_FILE)
    ):
        return AS_IN_FILE
    if named != AS_IN_FILE and named not in CLASSES:
        raise NotRenderableError(f"what transformers builds for a {named} is not known here")
    return str(named)


def _sequence(*steps: Json) -> Json:
    return {"type": "Sequence", "pretokenizers": list(steps)}


def _bytes(settings: Json, *, use_regex: bool = True) -> Json:
    prefix = bool(settings.get("add_prefix_space"))
    return {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True, "use_regex": use_regex}


def _split(pattern: Json, behavior: str) -> Json:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def _metaspace(prepend_scheme: str, *, split: bool) -> Json:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": split}


def _qwen(word: str, letters: str) -> TokenizerClass:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{word}+|\p{{N}}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = _split({"Regex": pattern}, "Isolated")
    return TokenizerClass(
        lambda settings, _: (_NFC, _sequence(split, _bytes(settings, use_regex=False))),
        dict.fromkeys(("unk_token", "eos_token", "pad_token"), _END_OF_TEXT),
    )


def _llama(settings: Json, _: Json | None) -> tuple[None, Json]:
    scheme = "always" if settings.get("legacy") else "first"
    return None, _metaspace("never" if settings.get("add_prefix_space") is False else scheme, split=False)


def _sentencepiece(normalizer: Json | None, *, has_prefix: bool) -> tuple[Json | None, Json]:
    steps = (normalizer or {}).get("normalizers", [normalizer or {}])
    table = next((step for step in steps if step.get("type") == "Precompiled"), None)
    metaspace = _metaspace("always" if has_prefix else "never", split=True)
    return table, _sequence({"type": "WhitespaceSplit"}, metaspace)


def _tokens(**by_role: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in by_role.items()}


_NFC = {"type": "NFC"}
_END_OF_TEXT = "<|endoftext|>"
_GPT2_TOKENS = _tokens(unk=_END_OF_TEXT, bos=_END_OF_TEXT, eos=_END_OF_TEXT)
_ROBERTA_TOKENS = _tokens(
    bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>"
)

CLASSES = {
    "CohereTokenizer": TokenizerClass(
        lambda settings, _: (
            _NFC,
            _sequence({"type": "Digits", "individual_digits": True}, _bytes(settings)),
        ),
        _tokens(bos="<BOS_TOKEN>", eos="<|END_OF_TURN_TOKEN|>", unk="<UNK>", sep="<SEP>", pad="<PAD>")
        | _tokens(cls="<CLS>", mask="<MASK_TOKEN>"),
    ),
    "GPT2Tokenizer": TokenizerClass(lambda settings, _: (None, _bytes(settings)), _GPT2_TOKENS),
    "GPTNeoXTokenizer": TokenizerClass(
        lambda settings, _: (_NFC, _bytes(settings)),
        _GPT2_TOKENS | _tokens(pad="<|padding|>"),
        around=([], []),
    ),
    "GemmaTokenizer": TokenizerClass(
        lambda *_: (
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            _split({"String": " "}, "MergedWithPrevious"),
        ),
        _tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>"),
        model={"fuse_unk": True, "byte_fallback": True, "unk_token": "<unk>"},
    ),
    "LlamaTokenizer": TokenizerClass(
        _llama, _tokens(bos="<s>", eos="</s>", unk="<unk>"), model={"fuse_unk": True, "byte_fallback": True}
    ),
    "Qwen2Tokenizer": _qwen(r"\p{L}", r"\p{L}"),
    "Qwen3_5Tokenizer": _qwen(r"[\p{L}\p{M}]", r"\p{L}\p{M}"),
    "RobertaTokenizer": TokenizerClass(
        lambda settings, _: (None, _bytes(settings)), _ROBERTA_TOKENS, around=(["cls_token"], ["sep_token"])
    ),
    "T5Tokenizer": TokenizerClass(
        lambda _, normalizer: _sentencepiece(normalizer, has_prefix=True),
        _tokens(eos="</s>", unk="<unk>", pad="<pad>"),
        model={"type": "Unigram", "unk_id": 2},
        around=([], ["eos_token"]),
    ),
    "XLMRobertaTokenizer": TokenizerClass(
        lambda settings, normalizer: _sentencepiece(
            normalizer, has_prefix=settings.get("add_prefix_space", True)
        ),
        _ROBERTA_TOKENS,
        model={"type": "Unigram", "unk_id": 3},
        around=(["bos_token"], ["eos_token"]),
    ),
}
