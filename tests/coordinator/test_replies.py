import json
import random
from pathlib import Path

import pytest

from kvconductor import Router

W1 = ("w1", 0)
# Each was recorded from vLLM, for a prompt of 150 tokens of which it had cached 128.
RECORDINGS = sorted(Path(__file__).with_name("replies").iterdir())


def event(body):
    return f"data: {json.dumps(body)}\n\n".encode()


def chunk(usage, **choice):
    return {"choices": [choice], "usage": {"prompt_tokens": 150, **usage}}


def hit(count):
    return {"prompt_tokens_details": {"cached_tokens": count}}


@pytest.fixture
def router(conductor):
    return Router(conductor, "m", [W1])


def counts(router, frames):
    with router.route(range(150)) as lease:
        for frame in frames:
            lease.observe(frame)
        assert router.loads()[W1].queued_tokens == 0
    return lease.cached_tokens, lease.reported_prompt_tokens


def cuttings(data):
    yield from ([data[:at], data[at:]] for at in range(0, len(data), 1 if len(data) < 2000 else 7))
    yield [data[at : at + 1] for at in range(len(data))]
    chance = random.Random(0)
    for _ in range(50):
        cuts = sorted(chance.choices(range(len(data)), k=20))
        yield [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda path: path.stem)
def test_real_replies_are_read_however_they_are_cut(router, recording, newline):
    data = recording.read_bytes().replace(b"\n", newline)
    assert {counts(router, pieces) for pieces in cuttings(data)} == {(128, 150)}


@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda path: path.stem)
def test_real_replies_are_read_in_every_form(router, recording):
    lines = recording.read_text().splitlines()
    texts = [line.removeprefix("data: ") for line in lines if line.endswith("}")]
    bodies = [json.loads(text) for text in texts]
    indented = [line for body in bodies for line in json.dumps(body, indent=2).splitlines(keepends=True)]
    for frames in (lines, texts, bodies, indented, [memoryview(recording.read_bytes())]):
        assert counts(router, frames) == (128, 150)


@pytest.mark.parametrize("form", [event, dict])
@pytest.mark.parametrize(
    ("bodies", "expected"),
    [
        ([chunk({"prompt_tokens_details": None}, delta={})], None),
        ([chunk({"prompt_tokens_details": None}, delta={}), chunk(hit(64), delta={})], 64),
        ([chunk({}, text="a", finish_reason="stop"), {"choices": [], "usage": hit(64)}], 64),
        ([chunk({}, text="a", finish_reason="stop")], 0),
        ([chunk({}, message={})], 0),
        ([{"choices": [], "usage": {"prompt_tokens": 150}}, chunk(hit(64), delta={})], 0),
        ([chunk(hit(600), text="a")], 150),
        ([{"type": "message", "usage": {"input_tokens": 150}}], 0),
        ([{"type": "message", "content": [{"input": {"usage": hit(64), "cached_tokens": 64}}]}], None),
        (
            [
                {"type": "message_start", "message": {"usage": {"input_tokens": 150}}},
                {"type": "message_delta", "usage": {"input_tokens": 86, "cache_read_input_tokens": 64}},
            ],
            64,
        ),
        (
            [
                {"type": "response.created", "response": {"usage": hit(0)}},
                {"type": "response.completed", "response": {"usage": {"input_tokens": 150, **hit(64)}}},
            ],
            64,
        ),
    ],
)
def test_which_usage_is_the_requests(router, form, bodies, expected):
    assert counts(router, map(form, bodies))[0] == expected
    stats = router.stats()
    assert (stats.reported_requests, stats.actual_hit_tokens) == (expected is not None, expected or 0)


def test_frames_from_before_the_prefill_leave_it_queued(router):
    [stream] = [path.read_bytes() for path in RECORDINGS if path.stem.endswith("responses-stream")]
    early = b": keep-alive\n\n" + event({"type": "ping"}) + stream[: stream.index(b"event: response.output")]
    for pieces in cuttings(early):
        with router.route([7] * 150) as lease:
            for piece in pieces:
                lease.observe(piece)
            assert (router.loads()[W1].queued_tokens > 0, lease.first_token_secs) == (True, None)


@pytest.mark.parametrize("frame", [b"Hello", b"data: Hello\n\n", b"\xff\xd8\xff", "{}", {}])
def test_any_other_output_ends_the_prefill(router, frame):
    assert counts(router, [frame]) == (None, None)


def test_endless_and_deep_bodies_do_no_harm(router):
    frames = [b'data: {"text": "', *[b"a" * 2**20] * 17, b"\n", b"data: " + b'{"a_tokens":' * 10**5 + b"}\n"]
    assert counts(router, [*frames, event(chunk(hit(64), delta={}))]) == (64, 150)
