"""What a request may be, what is said of a malformed one, and what a prompt carries."""

import json
import socket
import subprocess
import sys

import pytest

from kvconductor.errors import InvalidInputError, LimitExceededError, NotRenderableError
from kvconductor.rendering import ROUTES, Renderer, Request
from tests.rendering import models
from tests.support import follow, settle, stored

CHAT, COMPLETIONS, RESPONSES, MESSAGES = ROUTES
HI = models.chat("Hi")
PICTURE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/tide.png"}}
PARTS = (
    "{% for message in messages %}<|im_start|>{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>{% endfor %}"
)


def text(words):
    return {"type": "text", "text": words}


def said(**message):
    return {"messages": [*HI["messages"], message]}


def called(**changes):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    return said(role="assistant", tool_calls=[call | changes])


def test_a_request_tells_what_a_gateway_needs():
    request = Request(b'{"model": "m", "stream": true, "stream_options": {"include_usage": true}}')
    assert (request.model, request.stream, request.include_usage) == ("m", True, True)
    request = Request('{"previous_response_id": "r1"}')
    assert (request.model, request.stream, request.previous_response_id) == (None, False, "r1")


def test_every_form_of_a_body_gives_one_prompt(renderer):
    body = models.chat("潮汐", logit_bias={5: 1.0}, stop=("a",))
    encoded = json.dumps(body).encode()
    prompts = [
        renderer.render(each)
        for each in (body, bytearray(encoded), b"\xef\xbb\xbf" + encoded, Request(encoded))
    ]
    assert prompts == [renderer.render(encoded)] * 4
    assert (prompts[0].token_ids.format, prompts[0].token_ids.readonly) == ("I", True)


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        (CHAT, b'{"secret', "body: not JSON"),
        (CHAT, b'{"secret": "\xff"}', "body: not JSON"),
        (CHAT, b"[]", "body: expected an object"),
        (CHAT, b"null", "body: expected an object"),
        (CHAT, 5, "body: expected bytes"),
        (CHAT, {"messages": {"secret"}}, "body: a set is not JSON"),
        (CHAT, models.chat("secret\ud800"), "body: holds half a surrogate"),
        (CHAT, {}, "messages: at least one"),
        (CHAT, {"messages": "secret"}, "messages: expected a list"),
        (CHAT, {"messages": ["secret"]}, "messages[0]: expected an object"),
        (CHAT, said(content="secret"), "messages[1].role: is required"),
        (CHAT, said(role="user", content=5), "messages[1].content: expected a string or a list"),
        (CHAT, said(role="user", content=[text(5)]), "messages[1].content[0].text: expected a string"),
        (CHAT, said(role="user", content=[{"type": "secret"}]), "messages[1].content[0].type: expected"),
        (CHAT, called(id=None), "messages[1].tool_calls[0].id: is required"),
        (CHAT, called(function={"name": "f"}), "messages[1].tool_calls[0].function.arguments: is required"),
        (CHAT, HI | {"tools": [{"function": {}}]}, "tools[0].function.name: is required"),
        (CHAT, HI | {"tool_choice": "secret"}, "tool_choice: expected"),
        (CHAT, HI | {"model": 5}, "model: expected a string"),
        (CHAT, HI | {"cache_salt": 5}, "cache_salt: expected a string"),
        (CHAT, HI | {"reasoning_effort": "secret"}, "reasoning_effort: expected one of"),
        (CHAT, HI | {"truncate_prompt_tokens": -2}, "truncate_prompt_tokens: expected"),
        (CHAT, HI | {"add_generation_prompt": "secret"}, "add_generation_prompt: expected true or false"),
        (CHAT, HI | {"chat_template": "secret"}, "chat_template: a template in a request is never run"),
        (CHAT, HI | {"chat_template_kwargs": {"chat_template": ""}}, "chat_template_kwargs.chat_template: "),
        (COMPLETIONS, {}, "prompt: is required"),
        (COMPLETIONS, {"prompt": 5}, "prompt: expected a string"),
        (COMPLETIONS, {"prompt": [1, -1]}, "prompt[1]: expected a token id"),
        (COMPLETIONS, {"prompt": [[2**32]]}, "prompt[0][0]: expected a token id"),
        (RESPONSES, {}, "input: is required"),
        (RESPONSES, {"input": [{"type": "function_call"}]}, "input[0].name: is required"),
        (RESPONSES, {"input": [{"role": "user", "content": 5}], "instructions": "a"}, "input[0].content: "),
        (MESSAGES, said(role="secret", content="a"), "messages[1].role: expected"),
        (MESSAGES, HI | {"tools": [{"name": "f"}]}, "tools[0].input_schema: is required"),
        ("/v1/embeddings", HI, "route: expected one of"),
    ],
)
def test_a_malformed_request_names_its_field(renderer, route, body, message):
    with pytest.raises(InvalidInputError) as caught:
        renderer.render(body, route)
    assert str(caught.value).startswith(message)
    assert "secret" not in str(caught.value)


def circular():
    body = {}
    body["again"] = body
    return body


@pytest.mark.parametrize(
    "make",
    [
        lambda: b" " * (65 << 20),
        lambda: models.chat(*["a" * (1 << 20)] * 65),
        lambda: b'{"prompt": [' + b"1," * (5 << 20) + b"1]}",
        lambda: b"[" * 100_000,
        circular,
        lambda: called(function={"name": "f", "arguments": '{"a":' * 1000}),
    ],
    ids=["bytes", "text in a dict", "values", "depth", "depth of a dict", "depth of arguments"],
)
def test_size_and_depth_are_limited(renderer, make):
    with pytest.raises(LimitExceededError):
        renderer.render(make())


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        (RESPONSES, {"input": "Hi", "previous_response_id": "r1"}, "previous_response_id"),
        (RESPONSES, {"input": "Hi", "tools": [{"type": "custom"}]}, r"tools\[0\]"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix"),
        (CHAT, HI | {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        (CHAT, called(function={"name": "f", "arguments": '{"a": "\\ud800"}'}), "arguments"),
        (CHAT, models.chat("word " * 100, truncate_prompt_tokens=-1), "max_model_len is not known"),
    ],
)
def test_what_only_the_engine_knows_is_not_guessed(renderer, route, body, field):
    with pytest.raises(NotRenderableError, match=field):
        renderer.render(body, route)


@pytest.mark.parametrize(
    ("engine", "served_names", "fields", "adapter"),
    [
        ("vllm", (), {"model": "sql"}, None),
        ("vllm", ["m", "alias"], {"model": "alias"}, None),
        ("vllm", ["m"], {}, None),
        ("vllm", "model", {"model": "m"}, "m"),
        ("sglang", ["m"], {"model": "sql"}, None),
        ("sglang", ["m:7b"], {"model": "m:7b"}, None),
        ("sglang", ["m:7b"], {"model": "m:7b:sql"}, "sql"),
        ("sglang", (), {"model": "m:sql", "lora_path": "other"}, "sql"),
        ("sglang", (), {"model": "m", "lora_path": ["sql"]}, "sql"),
    ],
)
def test_the_adapter(small_model, engine, served_names, fields, adapter):
    assert (
        Renderer(small_model, engine=engine, served_names=served_names).render(HI | fields).lora_name
        == adapter
    )


def test_sglangs_extra_key_matches_nothing(small_model):
    prompt = Renderer(small_model, engine="sglang").render(HI | {"extra_key": "tenant"})
    assert (len(prompt.token_ids), prompt.partial) == (0, True)


def test_a_query_takes_a_prompt_with_its_salt(renderer, conductor, publishers):
    publisher = publishers()
    follow(conductor, publisher)
    prompt = renderer.render(HI)
    publisher.send(stored([1, 2], prompt.token_ids[:8].tolist()))
    settle(conductor, publisher)
    assert conductor.query("m", prompt)["w1", 0].matched_tokens == 8
    salted = renderer.render(HI | {"cache_salt": "pepper"})
    assert (salted.token_ids, salted.cache_salt) == (prompt.token_ids, "pepper")
    assert not any(match.matched_tokens for match in conductor.query("m", salted).values())


def test_the_engines_flags(small_model):
    template = "{{ [tools is none, colour, size, messages[0].content is string] }}"
    body = HI | {
        "tools": [{"function": {"name": "f"}}],
        "tool_choice": "none",
        "chat_template_kwargs": {"size": 2},
    }
    assert Renderer(small_model, template).text(body) == "[False, Undefined, 2, True]"
    renderer = Renderer(
        small_model,
        template,
        chat_template_kwargs={"colour": "teal", "size": 1},
        chat_template_content_format="openai",
        exclude_tools_when_tool_choice_none=True,
    )
    assert renderer.text(body) == "[True, 'teal', 2, False]"


@pytest.mark.parametrize(
    ("engine", "template", "before", "after"),
    [
        ("vllm", PARTS, "<|im_start|>Hi<|im_end|><|im_start|>Look.", "<image>Nice?<|im_end|>"),
        ("sglang", PARTS, "<|im_start|>Hi<|im_end|><|im_start|>Look.", "<image>Nice?<|im_end|>"),
        # For a template that takes strings, vLLM puts the picture before its message's text.
        (
            "vllm",
            models.CHATML,
            "<|im_start|>user\nHi<|im_end|>\n<|im_start|>user\n",
            "<image>\nLook.\nNice?",
        ),
        ("vllm", "<s>{{ 'Seeing' if 'image' in messages|string else 'Blind' }}" + PARTS, "<s>", "Seeing"),
    ],
)
def test_with_a_picture_the_prompt_is_what_comes_before_it(small_model, engine, template, before, after):
    renderer = Renderer(small_model, template, engine)
    contents = [[text("Hi")], [text("Look."), PICTURE, text("Nice?")]]
    body = {"messages": [{"role": "user", "content": content} for content in contents]}
    prompt = renderer.render(body)
    known, whole = (
        renderer.render({"prompt": each}, COMPLETIONS).token_ids for each in (before, before + after)
    )
    assert (renderer.text(body), prompt.partial) == (before, True)
    assert prompt.token_ids == whole[: len(prompt.token_ids)]
    assert max(len(known) - 1, 1) <= len(prompt.token_ids) <= len(known)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, models.chat([text("Hi"), {"type": "input_audio", "input_audio": {"data": "AA=="}}])),
        (RESPONSES, {"input": [{"role": "user", "content": [text("Hi"), {"type": "input_image"}]}]}),
        (MESSAGES, models.chat([text("Hi"), {"type": "image", "source": {"type": "url"}}])),
    ],
)
def test_media_on_every_route(small_model, route, body):
    renderer = Renderer(small_model, PARTS)
    assert (renderer.text(body, route), renderer.render(body, route).partial) == ("<|im_start|>Hi", True)


def test_nothing_is_known_of_a_prompt_with_a_picture_that_loses_its_start(renderer):
    prompt = renderer.render(models.chat("Hi", "Yes", [PICTURE], truncate_prompt_tokens=500))
    assert (len(prompt.token_ids), prompt.partial) == (0, True)


def test_no_url_is_fetched(renderer):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        assert renderer.render(models.chat([{"type": "image_url", "image_url": {"url": url}}])).partial
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_folder_needs_no_other_library(small_model):
    program = f"""
import sys, kvconductor
assert "kvconductor.rendering" not in sys.modules
kvconductor.Renderer({str(small_model)!r}).render({HI!r})
assert not {{"huggingface_hub", "jinja2", "tokenizers", "torch", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
