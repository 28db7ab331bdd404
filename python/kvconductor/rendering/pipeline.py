"""The tokenizer that an engine really runs, worked out from a model's files as transformers does it."""

from dataclasses import dataclass
from typing import Any

from kvconductor.errors import InvalidInputError, NotRenderableError
from kvconductor.rendering.files import Json, ModelFiles
from kvconductor.rendering.tokenizer_classes import CLASSES, TokenizerClass, class_name

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# SGLang gives these the BOS that they had in transformers 4.
_CLASSES_WITH_BOS_FLAG = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizerFast")


@dataclass(frozen=True)
class Pipeline:
    description: Json  # a tokenizer.json that adds no special tokens
    special_tokens: dict[str, str]  # such as `bos_token`, for templates
    # What `add_special_tokens` puts before and after a text.
    prefix_ids: list[int]
    suffix_ids: list[int]
    bos_id: int | None


def build_pipeline(files: ModelFiles, engine: str) -> Pipeline:
    if engine == "vllm" and files.has("params.json"):
        raise NotRenderableError("vLLM reads a model in Mistral's own format with Mistral's tokenizer")
    if not files.has("tokenizer.json"):
        raise InvalidInputError(f"model: {files.name} has no tokenizer.json")
    original, settings = files.read("tokenizer.json"), _settings(files)
    for option in ("split_special_tokens", "fix_mistral_regex"):
        if settings.get(option):
            raise NotRenderableError(f"the tokenizer's option {option} is not known here")

    name = class_name(files, original)
    description: Json = {"normalizer": None, "pre_tokenizer": None, **original}
    description.update(post_processor=None, truncation=None, padding=None)
    if known := CLASSES.get(name):
        settings = known.special_tokens | settings
        description |= _rebuilt(known, original, settings, engine)
    if description["model"].get("dropout"):
        raise NotRenderableError("the tokenizer drops merges at random")

    special_tokens = {role: _content(settings[role]) for role in _ROLES if settings.get(role) is not None}
    in_file = original.get("added_tokens") or []
    added = [*([] if known else in_file), *_declared_tokens(files, settings, in_file)]
    # A special token that is not yet an added one becomes one. Qwen2's class also resets their flags.
    contents = {token["content"] for token in added if name != "Qwen2Tokenizer"}
    for token in _all_special_tokens(settings):
        if _content(token) not in contents:
            flags = token if isinstance(token, dict) and name != "Qwen2Tokenizer" else {}
            added.append({**flags, "content": _content(token), "special": True})
    description["added_tokens"] = _with_ids(added, description["model"]["vocab"])

    _check_tokens_are_found_alike(description["added_tokens"])

    ids = {token["content"]: token["id"] for token in description["added_tokens"]}
    role_ids = {role: ids[token] for role, token in special_tokens.items() if token}
    prefix, suffix = _around(original.get("post_processor"))
    if known and known.around:
        prefix, suffix = ([role_ids[role] for role in roles] for roles in known.around)
    has_bos_flag = (settings.get("tokenizer_class") or "").startswith(_CLASSES_WITH_BOS_FLAG)
    if engine == "sglang" and has_bos_flag and settings.get("add_bos_token") is not False:
        prefix, suffix = [role_ids["bos_token"]] if "bos_token" in role_ids else [], []
    return Pipeline(description, special_tokens, prefix, suffix, role_ids.get("bos_token"))


def _settings(files: ModelFiles) -> Json:
    settings = dict(files.tokenizer_config)
    if "added_tokens_decoder" not in settings:  # the older layout
        settings |= files.read("special_tokens_map.json")
    return settings


def _rebuilt(known: TokenizerClass, original: Json, settings: Json, engine: str) -> Json:
    normalizer, pre_tokenizer = known.steps(settings, original.get("normalizer"))
    # SGLang puts the file's steps back if it sees that the class has another type of pre-tokenizer.
    in_file = original.get("pre_tokenizer")
    if engine == "sglang" and in_file and in_file["type"] != pre_tokenizer["type"]:
        normalizer, pre_tokenizer = original.get("normalizer"), in_file
    data = {key: value for key, value in original["model"].items() if key in ("vocab", "merges")}
    model = {"type": "BPE", **data, **known.model}
    return {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "model": model, "decoder": None}


def _declared_tokens(files: ModelFiles, settings: Json, in_file: list[Json]) -> list[Json]:
    """The added tokens, in the order of the ids that the files give them."""
    if "added_tokens_decoder" in settings:
        by_id = {int(number): token for number, token in settings["added_tokens_decoder"].items()}
    else:
        special = {_content(token) for token in _all_special_tokens(settings)}
        listed = files.read("added_tokens.json").items()
        by_id = {number: {"content": text, "special": text in special} for text, number in listed}
        by_id |= {token["id"]: token for token in in_file}
    return [by_id[number] for number in sorted(by_id)]


def _all_special_tokens(settings: Json) -> list[str | Json]:
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    of_this_model = [
        token
        for role, token in settings.items()
        if role.endswith("_token") and role not in _ROLES and isinstance(token, str)
    ]
    tokens = [
        *map(settings.get, _ROLES),
        *of_this_model,
        *(extra.values() if isinstance(extra, dict) else extra),
    ]
    return [token for token in tokens if token]


def _content(token: str | Json) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _with_ids(tokens: list[Json], vocabulary: dict[str, int] | list[list[Any]]) -> list[Json]:
    """The ids in the files do not count: a token has its id in the vocabulary, or the next free one."""
    next_id = len(vocabulary)
    if isinstance(vocabulary, list):
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    added: dict[str, Json] = {}
    for token in tokens:
        if content := token["content"]:
            number = added[content]["id"] if content in added else vocabulary.get(content, next_id)
            next_id = max(next_id, number + 1)
            flags = {flag: bool(token.get(flag)) for flag in ("single_word", "lstrip", "rstrip", "special")}
            normalized = token.get("normalized", not flags["special"])
            added[content] = {"id": number, "content": content, "normalized": normalized, **flags}
    return sorted(added.values(), key=lambda token: token["id"])


def _check_tokens_are_found_alike(tokens: list[Json]) -> None:
    """The engines' tokenizers 0.23 and our 1.0 search on from different places after these kinds of token."""
    for normalized in (False, True):
        searched_together = [token for token in tokens if token["normalized"] == normalized]
        starts = {token["content"][0] for token in searched_together}
        for token in searched_together:
            if (token["rstrip"] and any(map(str.isspace, starts))) or (
                token["single_word"] and not starts.isdisjoint(token["content"][1:])
            ):
                raise NotRenderableError(f"other added tokens can overlap the token {token['content']!r}")


def _around(processor: Json | None) -> tuple[list[int], list[int]]:
    prefix: list[int] = []
    suffix: list[int] = []
    match processor:
        case None | {"type": "ByteLevel"}:
            pass
        case {"type": "Sequence", "processors": steps}:
            for before, after in map(_around, steps):
                prefix, suffix = before + prefix, suffix + after
        case {"type": "RobertaProcessing" | "BertProcessing", "cls": [_, first], "sep": [_, last]}:
            prefix, suffix = [first], [last]
        case {"type": "TemplateProcessing", "single": pieces, "special_tokens": tokens}:
            side = prefix
            for piece in pieces:
                if "Sequence" in piece:
                    side = suffix
                else:
                    side += tokens[piece["SpecialToken"]["id"]]["ids"]
        case _:
            raise NotRenderableError("the tokenizer's post-processor is not known here")
    return prefix, suffix
