"""The engine as the fallback, and as the judge of what is rendered here."""

import asyncio
import logging
import shutil
import socket
import time

import pytest

from kvconductor.errors import InvalidInputError, NotRenderableError, UnavailableError
from kvconductor.rendering import Renderer
from tests.rendering import models
from tests.support import wait_until

HI = models.chat("secret")
OTHER_TEMPLATE = "Be kind. " + models.CHATML
UNKNOWN_FILTER = "{{ 'a'|wordwrap }}" + models.CHATML


@pytest.fixture
def let_time_pass(monkeypatch):
    def let_pass(seconds):
        clock = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: clock() + seconds)

    return let_pass


def test_an_engine_that_agrees_is_left_alone(small_model, engines):
    engine = engines()
    renderer = Renderer(small_model, engine_url=engine.url + "/v1/")
    assert len(engine.requests) > 5
    engine.requests.clear()
    assert renderer.render(HI).token_ids.tolist() == engine.ids(HI)
    assert (renderer.problem, engine.requests) == (None, [])
    # It has told its context, which is 20.
    assert len(renderer.render(models.chat("word " * 100, truncate_prompt_tokens=-1)).token_ids) == 19


@pytest.mark.parametrize(
    ("kind", "routes"), [("vllm", "render"), ("vllm", "tokenize"), ("sglang", "tokenize")]
)
def test_the_probes_notice_another_template(small_model, engines, caplog, kind, routes):
    engine = engines(chat_template=OTHER_TEMPLATE, routes=routes)
    renderer = Renderer(small_model, engine=kind, engine_url=engine.url)
    assert "renders a first turn differently, from token 0" in renderer.problem
    assert renderer.problem in caplog.text
    prompt = renderer.render(HI | {"cache_salt": "pepper"})
    assert (prompt.token_ids.tolist(), prompt.cache_salt) == (engine.ids(HI), "pepper")
    assert asyncio.run(renderer.render_async(HI)).token_ids == prompt.token_ids
    assert renderer.stats()["asked_engine"] == 2
    with pytest.raises(NotRenderableError, match="differently"):
        renderer.render_here(HI)


def test_the_probes_notice_another_tokenizer(tmp_path, engines):
    model = models.save(tmp_path, models.trained(byte_level=False), chat_template=models.CHATML)
    assert "a plain text" in Renderer(model, engine_url=engines().url).problem


def test_counts_show_drift_and_the_probes_end_it(small_model, engines, caplog, let_time_pass):
    caplog.set_level(logging.DEBUG, "kvconductor")
    engine = engines()
    renderer = Renderer(small_model, engine_url=engine.url)
    prompt = renderer.render(HI)
    engine.chat_template = OTHER_TEMPLATE
    for _ in range(3):
        assert renderer.problem is None
        renderer.observe(prompt, len(engine.ids(HI)))
    assert "other lengths" in renderer.problem
    assert renderer.render(HI).token_ids.tolist() == engine.ids(HI)

    let_time_pass(61)
    wait_until(lambda: renderer.render(HI) and "a first turn" in renderer.problem)
    engine.chat_template = None
    let_time_pass(121)
    wait_until(lambda: renderer.render(HI) and renderer.problem is None)
    assert renderer.render_here(HI) == prompt
    assert "secret" not in caplog.text


def test_rare_odd_counts_and_partial_prompts_are_no_drift(renderer):
    partial = renderer.render({"prompt": ["one", "two"]}, "/v1/completions")
    for number in range(200):
        renderer.observe(10, 10 if number % 20 else 11)
        renderer.observe(partial, 999)
    assert renderer.problem is None
    assert (renderer.stats()["counts_compared"], renderer.stats()["counts_differed"]) == (200, 10)


def test_an_engine_that_starts_later_is_probed_then(small_model, engines, let_time_pass):
    engine = engines(chat_template=OTHER_TEMPLATE)
    engine.forced = 503, {}, {}
    renderer = Renderer(small_model, engine_url=engine.url)
    assert renderer.problem is None
    engine.forced = None
    let_time_pass(11)
    wait_until(lambda: renderer.render(HI) and renderer.problem)


def test_a_new_engine_is_probed(renderer, engines):
    renderer.engine_url = engines(chat_template=OTHER_TEMPLATE).url
    wait_until(lambda: renderer.render(HI) and renderer.problem)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokenizer_config": {}}, "no chat template"),
        ({"tokenizer_config": {"chat_template": "{% include 'other' %}"}}, "include"),
        ({"config": {"model_type": "gpt_oss"}}, "gpt_oss with code of its own"),
        ({"config": {"architectures": ["DeepseekV32ForCausalLM"]}}, "code of its own"),
        ({"params": {}}, "Mistral"),
        ({"tokenizer_config": {"tokenizer_class": "OtherTokenizer"}}, "OtherTokenizer"),
    ],
)
def test_a_model_that_is_not_rendered_here(small_model, tmp_path, engines, change, cause):
    model = models.write(shutil.copytree(small_model, tmp_path / "model"), **change)
    with pytest.raises(NotRenderableError, match=cause):
        Renderer(model).render(HI)
    engine = engines()
    renderer = Renderer(model, engine_url=engine.url)
    assert cause in renderer.problem
    assert renderer.render(HI).token_ids.tolist() == engine.ids(HI)


def test_without_any_files_the_engine_does_it_all(tmp_path, engines):
    engine = engines(routes="tokenize", api_key="key")
    renderer = Renderer(tmp_path / "absent", engine_url=engine.url, api_key="key")
    assert "is not a folder" in renderer.problem

    def ids(body, route="/v1/completions"):
        prompt = renderer.render(body, route)
        return prompt.token_ids.tolist(), prompt.partial

    assert ids({"prompt": ["one", "two"]}) == (engine.ids({"prompt": "one"}), True)
    assert ids({"prompt": [5, 6, 7], "truncate_prompt_tokens": 2}) == ([6, 7], False)
    # vLLM's /tokenize neither truncates nor reads reasoning_content.
    body = models.chat("word " * 30, "Yes", truncate_prompt_tokens=-1)
    body["messages"][1]["reasoning_content"] = "Hm."
    assert ids(body, "/v1/chat/completions") == (engine.ids(body)[-19:], False)
    assert engine.requests[-1][1]["messages"][1]["reasoning"] == "Hm."
    assert "reasoning" not in body["messages"][1]
    with pytest.raises(NotRenderableError, match="no route"):
        ids({"input": "Hi"}, "/v1/responses")


def test_a_stored_response_is_asked_of_the_engine(small_model, engines):
    engine = engines()
    renderer, body = (
        Renderer(small_model, engine_url=engine.url),
        {"input": "Hi", "previous_response_id": "r1"},
    )
    with pytest.raises(NotRenderableError, match="does not render stored responses"):
        renderer.render(body, "/v1/responses")
    engine.forced = 200, {}, {"token_ids": [1, 2]}
    assert renderer.render(body, "/v1/responses").token_ids.tolist() == [1, 2]


def test_neither_media_nor_a_malformed_request_goes_to_the_engine(small_model, engines):
    engine = engines()
    renderer = Renderer(small_model, UNKNOWN_FILTER, engine_url=engine.url)
    engine.requests.clear()
    with pytest.raises(NotRenderableError, match="media"):
        renderer.render(models.chat([{"type": "image_url", "image_url": {"url": engine.url}}]))
    with pytest.raises(InvalidInputError):
        renderer.render(HI | {"chat_template": "{{ 1 }}"})
    assert engine.requests == []


def test_a_template_in_a_request_never_reaches_the_engine(tmp_path, engines):
    engine = engines()
    renderer = Renderer(tmp_path, engine_url=engine.url)
    for fields in ({"chat_template": "a"}, {"chat_template_kwargs": {"chat_template": "a"}}):
        with pytest.raises(InvalidInputError, match="never run"):
            renderer.render(HI | fields)
    assert engine.requests == []


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ((400, {}, {"error": "secret"}), InvalidInputError),
        ((404, {}, {"error": "The model `secret` does not exist."}), InvalidInputError),
        ((401, {}, {}), UnavailableError),
        ((500, {}, {"error": "secret"}), UnavailableError),
        ((307, {"Location": "/elsewhere"}, {}), UnavailableError),
        ((200, {}, b"secret"), UnavailableError),
        ((200, {}, {"token_ids": "secret"}), UnavailableError),
        ((200, {}, {"token_ids": [-1]}), UnavailableError),
        ((200, {}, []), UnavailableError),
    ],
)
def test_a_bad_reply(tmp_path, engines, reply, error):
    engine = engines()
    engine.forced = reply
    with pytest.raises(error) as caught:
        Renderer(tmp_path, engine_url=engine.url).render(HI)
    assert "secret" not in str(caught.value)
    assert len(engine.requests) == 1


def test_a_silent_engine_does_not_hold_up_the_event_loop(tmp_path):
    async def render_and_count_turns(renderer):
        task, turns = asyncio.ensure_future(renderer.render_async(HI)), 0
        while not task.done():
            turns += 1
            await asyncio.sleep(0)
        assert turns > 2
        return task.result()

    with socket.create_server(("127.0.0.1", 0)) as silent:
        renderer = Renderer(tmp_path, engine_url=f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.3)
        with pytest.raises(UnavailableError, match="timed out"):
            asyncio.run(render_and_count_turns(renderer))
