"""What a gateway finds out from URLs alone."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web

from kvconductor import InvalidInputError
from kvconductor.gateway.addresses import Origin
from kvconductor.gateway.discovery import Load, NotServingError, Rank, describe, read_loads
from tests.gateway.harness import CHAT, COMMAND, PREDICTED, WORKER, cached, chat, topic
from tests.support import free_port, wait_until


def discover(replies, address="192.0.2.7", events_port=None, replay_port=None):
    """Nothing is connected to: `replies` stands for the engine, and has a body or a status for each path."""

    async def get(path):
        reply = replies.get(path, 404)
        if isinstance(reply, int):
            return reply, b""
        return 200, (reply if isinstance(reply, str) else json.dumps(reply)).encode()

    async def both():
        description = await describe(get, address, events_port, replay_port)
        return description, await read_loads(get, description)

    return asyncio.run(both())


MODELS = {"/v1/models": {"data": [{"id": "m", "root": "org/m"}]}}


@pytest.mark.parametrize(
    ("address", "named", "used"),
    [
        ("192.0.2.7", "tcp://*:5557", "tcp://192.0.2.7:5557"),
        ("2001:db8::7", "tcp://[::]:5557", "tcp://[2001:db8::7]:5557"),
        ("192.0.2.7", "tcp://127.0.0.1:5557", "tcp://192.0.2.7:5557"),
        ("192.0.2.7", "tcp://192.0.2.8:40123", "tcp://192.0.2.8:40123"),
        ("192.0.2.7", "ipc:///run/events", None),
        ("127.0.0.1", "ipc:///run/events", "ipc:///run/events"),
        ("127.0.0.1", "inproc://events", None),
    ],
)
def test_a_socket_is_reached_as_seen_from_the_gateway(address, named, used):
    description, _ = discover(MODELS | {"/kv_event_sources": {"0": {"endpoint": named}}}, address)
    assert description.ranks == (Rank(0, used),)


def test_sglang_describes_itself_in_its_own_way():
    cards = [
        {"id": "m", "owned_by": "sglang", "root": "m"},
        {"id": "sql", "owned_by": "sglang", "parent": "m"},
    ]
    events = {"endpoint_host": "*", "endpoint_port_base": 5557, "replay_endpoint_port_base": 6557}
    info = {"tokenizer_path": "org/m", "max_total_num_tokens": 9000, "dp_size": 1, "attn_dp_size": 2}
    rows = [{"dp_rank": rank, "num_running_reqs": rank + 3, "num_waiting_reqs": rank} for rank in (1, 0)]
    replies = {
        "/v1/models": {"data": cards},
        "/server_info": info | {"kv_events": events | {"block_size": 64, "dp_size": 2}},
        "/v1/loads?include=core": {"loads": rows},
    }
    found, loads = discover(replies)
    assert (found.kind, found.names, found.adapters) == ("sglang", ("m",), ("sql", "m:sql"))
    assert (found.tokenizer, found.block_size, found.cache_tokens) == ("org/m", 64, 9000)
    assert found.ranks[1] == Rank(1, "tcp://192.0.2.7:5558", "tcp://192.0.2.7:6558")
    assert loads == [Load(3, 0), Load(4, 1)]
    assert discover(replies | {"/server_info": info | {"kv_events": None}})[0].ranks == (Rank(0), Rank(1))


def test_a_real_vllms_own_replies():
    replies = json.loads(Path(__file__).with_name("vllm-0.36-two-ranks.json").read_text())
    found, loads = discover(replies)
    assert (found.kind, found.names, found.tokenizer) == (
        "vllm",
        ("smol",),
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    )
    assert (found.block_size, found.cache_tokens, loads) == (32, 32 * 128, [Load(0, 0)] * 2)
    assert found.ranks[1] == Rank(1, "tcp://192.0.2.7:5568", "tcp://192.0.2.7:6568")
    del replies["/kv_event_sources"]  # as in older versions
    assert discover(replies)[0].ranks == (Rank(0), Rank(1))
    assert discover(replies, events_port=5567, replay_port=6567)[0] == found


@pytest.mark.parametrize(
    "replies",
    [
        {},
        {"/v1/models": "<html>"},
        {"/v1/models": {"data": []}},
        {"/v1/models": {"data": [7]}},
        MODELS | {"/health": 503},
        MODELS | {"/kv_event_sources": ["odd"]},
    ],
)
def test_what_is_no_working_engine_is_not_taken_for_one(replies):
    with pytest.raises(NotServingError):
        discover(replies)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("http://gpu:8000/v1/", "gpu:8000"),
        ("https://gpu", "gpu:443"),
        (" HTTP://[::1]:8000/llm/v1\n", "[::1]:8000/llm"),
    ],
)
def test_urls_as_people_write_them(url, name):
    assert Origin.parse(url).name == name


@pytest.mark.parametrize(
    "url", ["gpu:8000", "tcp://gpu:5557", "http://", "http://gpu:port", "http://a:secret@gpu"]
)
def test_a_wrong_url_is_refused_without_showing_a_password(url):
    with pytest.raises(InvalidInputError, match="URL") as refusal:
        Origin.parse(url)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--tokenizer=/no/such/folder", "/no/such/folder"),
        ("--chat-template=demo=absent.jinja", "absent.jinja"),
        ("--chat-template-kwargs=[]", "JSON object"),
        ("127.0.0.1:8000", "http://HOST:PORT"),
    ],
)
def test_a_wrong_flag_stops_it_with_one_line(flag, named):
    arguments = [*COMMAND, "http://127.0.0.1:1", "--port=0", "--conductor-port=0", flag]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=60, env={"HF_HUB_OFFLINE": "1"})
    assert (done.returncode, done.stdout, done.stderr.count("\n"), named in done.stderr) == (2, "", 1, True)


def assert_chats_stay_where_they_began(gateway, workers):
    texts = [topic() for _ in range(4)]
    first = [gateway.post(chat(text)).headers[WORKER] for text in texts]
    assert len(set(first)) == workers
    for text, worker in reversed(list(zip(texts, first, strict=True))):
        reply = gateway.post(chat(text, "Yes.", "Go on."))
        assert (reply.headers[WORKER], int(reply.headers[PREDICTED])) == (worker, cached(reply))
        assert cached(reply) >= 400


def test_engines_whose_events_cannot_be_had_are_served_from_recent_choices(lab):
    followed, off, walled, *twins = [lab.engine(events=number != 1) for number in range(5)]
    walled.answer("/kv_event_sources", {"0": {"endpoint": f"tcp://*:{free_port()}"}})
    for twin in twins:
        twin.answer("/kv_event_sources", {"0": {"endpoint": twins[0].ranks[0].publisher.endpoint}})
    gateway = lab.gateway(followed, off, walled, *twins)
    states = [gateway.workers()[engine.name]["events"] for engine in (followed, off, walled, *twins)]
    assert states == ["followed", "off", "unreachable", "ambiguous", "ambiguous"]
    findings = gateway.findings()
    assert "--kv-events-config" in findings["no_events"]["remedy"]
    counts = [findings[code]["count"] for code in ("no_events", "events_unreachable", "events_ambiguous")]
    assert counts == [1, 1, 2]
    assert_chats_stay_where_they_began(gateway, workers=4)


def test_a_fleet_without_any_events_is_served_too(lab):
    assert_chats_stay_where_they_began(lab.gateway(*(lab.engine(events=False) for _ in range(2))), workers=2)


def test_a_server_for_some_of_the_ranks_is_told_their_place_among_its_own(lab):
    engine = lab.engine(ranks=2)
    sources = {str(4 + at): {"endpoint": rank.publisher.endpoint} for at, rank in enumerate(engine.ranks)}
    engine.answer("/kv_event_sources", sources)
    gateway = lab.gateway(engine)
    workers = {gateway.post(chat(topic())).headers[WORKER] for _ in range(2)}
    assert workers == {f"{engine.name} rank 4", f"{engine.name} rank 5"}
    assert [rank.requests for rank in engine.ranks] == [1, 1]
    assert gateway.findings()["no_replay"]["count"] == 2


def test_the_tokenizer_is_the_users_or_else_the_engines_or_else_the_engine_is_asked(lab):
    engine = lab.engine(folder="/only/on/the/engines/disk")
    told, untold = lab.gateway(engine, f"--tokenizer=demo={lab.folder}"), lab.gateway(engine)
    for gateway in (told, untold):
        assert_chats_stay_where_they_began(gateway, workers=1)
    assert told.findings() == {}
    assert "--tokenizer" in untold.findings()["rendering_drift"]["remedy"]


def test_another_template_than_the_engines_is_noticed_and_worked_around(lab, tmp_path):
    (template := tmp_path / "other.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    gateway = lab.gateway(lab.engine(), lab.engine(), f"--chat-template={template}")
    assert gateway.wait_for_finding("rendering_drift")["subjects"][0].startswith("demo (")
    assert_chats_stay_where_they_began(gateway, workers=2)


# The gateway, with a name server that reads one file.
WITH_NAME_SERVER = """
import pathlib, socket, sys
from kvconductor.cli import main
file, real = pathlib.Path(sys.argv.pop(1)), socket.getaddrinfo
def look_up(host, *rest, **options):
    addresses = file.read_text().split() if host == "engines.test" else [host]
    if not addresses:
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
    return [entry for address in addresses for entry in real(address, *rest, **options)]
socket.getaddrinfo = look_up
main()
"""


def test_a_name_with_several_addresses_is_a_changing_set_of_engines(lab, tmp_path):
    def publish(*engines):
        (tmp_path / "new").write_text(" ".join(["::1", *(each.host for each in engines)]) if engines else "")
        (tmp_path / "new").replace(tmp_path / "addresses")

    async def show_host(request, _):
        return web.Response(text=request.headers["host"])

    port = free_port()
    a, b, c = (lab.engine(f"127.0.0.{number}", port) for number in (2, 3, 4))
    publish(a, b)
    command = (sys.executable, "-c", WITH_NAME_SERVER, tmp_path / "addresses", "gateway")
    gateway = lab.gateway(f"http://engines.test:{port}", command=command)
    assert list(gateway.workers()) == [a.name, b.name]

    publish(b, c)
    gateway.wait_for_workers([b.name, c.name], events="followed")
    assert [row["instance_id"] for row in gateway.status()["workers"]] == [b.name, c.name]
    b.routes[CHAT] = c.routes[CHAT] = show_host
    replies = [gateway.post(chat(topic())) for _ in range(4)]
    assert {(each.headers[WORKER], each.text) for each in replies} == {
        (each.name, f"engines.test:{port}") for each in (b, c)
    }

    publish()
    assert "engines.test" in gateway.wait_for_finding("engine_down")["subjects"][0]
    assert list(gateway.workers()) == [b.name, c.name]


def test_an_adapter_that_is_loaded_later_is_found(lab):
    plain, other = lab.engine(), lab.engine(adapters=("sql",))
    other.answer("/v1/models", {"data": [{"id": "demo", "root": lab.folder}]})
    gateway = lab.gateway(plain, other)
    other.routes.clear()
    wait_until(lambda: {gateway.post(chat(topic(), model="sql")).status_code for _ in range(6)} == {200})


def test_a_restart_from_a_snapshot_keeps_no_engine_that_has_left(lab, tmp_path):
    stays, leaves, env = lab.engine(), lab.engine(), {"KVCONDUCTOR_STATE_DIR": str(tmp_path)}
    first = lab.gateway(stays, leaves, env=env)
    first.http.post(stays.url + CHAT, json=(body := chat(topic())))
    first.settle(stays)
    first.process.terminate()
    assert first.process.wait(30) == 0
    second = lab.gateway(stays, env=env)
    assert [row["instance_id"] for row in second.status()["workers"]] == [stays.name]
    assert second.post(body).headers[PREDICTED] == "416"
