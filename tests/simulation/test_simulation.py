import json
import random
import subprocess
import sys

import pytest

from kvconductor import InvalidInputError
from kvconductor.simulation import (
    AgentTraffic,
    Concurrency,
    EngineModel,
    Request,
    best_case,
    read_trace,
    replay,
    without_reuse,
)

SMALL_FLEET = EngineModel(workers=4, cache_tokens=200_000)


def request(timestamp, hash_ids, length=None):
    return Request(
        timestamp=timestamp, input_length=length or 512 * len(hash_ids), output_length=10, hash_ids=hash_ids
    )


@pytest.fixture
def trace_file(tmp_path):
    """Sixty documents, more than one worker's cache holds, each asked about many times."""
    generator, moment, lines = random.Random(1), 0, []
    for number in range(800):
        moment += generator.expovariate(1 / 100)
        document = generator.randrange(60)
        lines.append(
            request(moment, [*range(100 * document, 100 * document + 20), -number - 1]).model_dump_json()
        )
    path = tmp_path / "trace.jsonl"
    path.write_text("\n".join(lines) + "\n")
    return path


def simulate(*arguments):
    command = [sys.executable, "-m", "kvconductor", "simulate", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_run_that_can_be_worked_out_by_hand():
    # At load 1 the 4,096 tokens arrive over 4 s: at 0, 0 and 4. They take 1 s, 1 + 0.5 s and 0.5 s.
    trace = [request(0, [1, 2]), request(0, [1, 2, 3]), request(7, [1, 2, 3])]
    model = EngineModel(workers=1, prefill_rate=1024)
    result = replay(trace, "balanced", 1, model)
    assert (result.hit_rate, result.mean_ttft, result.p50_ttft, result.p99_ttft) == (0.5, 1, 1, 1.5)
    assert best_case(trace, model).mean_ttft == pytest.approx(2 / 3)


def test_a_full_cache_evicts_a_prompt_from_its_end():
    trace = [request(0, [1, 2, 3]), request(1, [4]), request(2, [1, 2, 3, 5])]
    assert replay(trace, "balanced", 0.1, EngineModel(workers=1, cache_tokens=3 * 512)).hit_rate == 2 / 8


def test_decoding_requests_slow_the_prefill():
    trace = [request(0, [1]), request(1, [2])]
    result = replay(trace, "balanced", 1, EngineModel(workers=1, prefill_rate=512, decode_ms=1000))
    assert (result.p50_ttft, result.p99_ttft) == (1, pytest.approx(1.02))


@pytest.mark.parametrize("load", [0.5, 1.0])
def test_the_default_policy_holds_its_lead(trace_file, load):
    trace = read_trace(trace_file)
    ttft = {
        policy: replay(trace, policy, load, SMALL_FLEET).mean_ttft
        for policy in ("balanced", "unified", "dynamo", "round_robin")
    }
    assert best_case(trace, SMALL_FLEET).mean_ttft < ttft["balanced"]
    assert ttft["balanced"] <= min(ttft["unified"], ttft["dynamo"], ttft["round_robin"] / 2)


def test_without_reuse_nothing_hits(trace_file):
    result = replay(without_reuse(read_trace(trace_file)), "balanced", 0.5, SMALL_FLEET)
    assert result.hit_rate == 0
    assert result.imbalance < 1.05


def test_an_id_counts_only_under_its_own_prefix(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text("\n".join(request(0, ids).model_dump_json() for ids in ([7, 8], [9, 8], [7, 8])))
    assert [each.hash_ids for each in read_trace(path)] == [[1, 2], [3, 4], [1, 2]]


@pytest.mark.parametrize("size", [1, 16, 48, 100, 512, 2048])
@pytest.mark.parametrize("ticks_a_second", [1, 1000])
def test_any_size_of_id_and_unit_of_time_gives_the_same_run(tmp_path, size, ticks_a_second):
    rows = [
        {
            "chat_id": 2 * chat + turn,
            "parent_chat_id": 2 * chat + 1 if turn == 2 else -1,
            "timestamp": (3.5 * chat + turn) * ticks_a_second,
            "input_length": 64 * size * turn,
            "output_length": 40,
            "hash_ids": list(range(128 * chat, 128 * chat + 64 * turn)),
        }
        for chat in range(20)
        for turn in (1, 2)
    ]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trace, model = read_trace(path), EngineModel(prefill_rate=64 * size)
    assert (trace[0].tokens_per_id, len({request.conversation for request in trace})) == (size, 20)
    for policy in ("balanced", "sticky"):
        result = replay(trace, policy, 0.05, model)
        assert (result.hit_rate, result.mean_ttft) == pytest.approx((1 / 3, 1))
    with pytest.raises(InvalidInputError, match=f"line 1: hash_ids: expected one id per {2 * size} tokens"):
        read_trace(path, 2 * size)


def test_each_turn_of_an_agent_extends_the_last_and_all_share_the_header():
    traffic = AgentTraffic(chats=30, at_once=5, header_tokens=640)
    last = {}
    for turn in traffic.trace():
        before = last.get(turn.conversation, list(range(1, 11)))
        assert turn.hash_ids[: len(before)] == before
        last[turn.conversation] = turn.hash_ids
    own = [block for blocks in last.values() for block in blocks[10:]]
    assert (len(last), len(set(own))) == (30, len(own))
    assert traffic.trace() == traffic.trace()


def test_a_turn_waits_for_the_one_before_it_and_a_concurrency_ignores_the_times():
    trace = [request(0, [1, 2]), request(0, [1, 2, 3])]
    model = EngineModel(workers=1, prefill_rate=1024)
    assert replay(trace, "balanced", Concurrency(2), model).p99_ttft == 1.5
    assert replay(trace, "balanced", Concurrency(1), model).p99_ttft == 1
    chat = [turn.model_copy(update={"conversation": 0}) for turn in trace]
    assert replay(chat, "balanced", 1, model).p99_ttft == 1


def test_several_routers_and_a_failing_worker_give_the_same_result_every_time():
    trace = AgentTraffic(chats=60, at_once=20).trace()
    model = EngineModel(workers=4, failing_workers=1)
    first, second = (replay(trace, "balanced", Concurrency(4), model, routers=3) for _ in range(2))
    assert first == second
    assert 0 < first.refusals < len(trace) / 8


def test_a_trace_saved_on_windows_reads_the_same(trace_file):
    expected = read_trace(trace_file)
    trace_file.write_bytes(trace_file.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert read_trace(trace_file) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no requests"),
        ("\n{", "line 2: Invalid JSON"),
        ('{"timestamp": 0, "input_length": 5, "output_length": 1}', "line 1: hash_ids"),
        (
            '{"timestamp": 0, "input_length": 1024, "output_length": 1, "hash_ids": [1, 2]}\n'
            '{"timestamp": 0, "input_length": 64, "output_length": 1, "hash_ids": [1, 2, 3, 4]}',
            "line 2: hash_ids: expected one id per 512",
        ),
    ],
)
def test_a_bad_trace_is_named_by_line(tmp_path, text, message):
    path = tmp_path / "trace.jsonl"
    path.write_text(text)
    with pytest.raises(InvalidInputError, match=message):
        read_trace(path)


def test_the_command_prints_and_draws(trace_file, tmp_path):
    options = [trace_file, "--policy", "balanced", "--policy", "round_robin", "--load", 0.5]
    rows = json.loads(simulate(*options, "--json").stdout)["results"]
    assert [(row["policy"], row["load"]) for row in rows] == [("balanced", 0.5), ("round_robin", 0.5)]
    done = simulate(*options, "--plot", tmp_path / "plot.png")
    assert f"{rows[0]['hit_rate']:.1%}" in done.stdout
    assert "Simulated" in done.stdout
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_makes_up_agent_traffic():
    done = simulate("--agents", "--chats", 20, "--concurrency", 2, "--routers", 2, "--json")
    rows = json.loads(done.stdout)["results"]
    assert (rows[-1]["policy"], rows[-1]["concurrency"], done.stderr.strip()) == ("sticky", 2, "")
    assert rows[-1]["hit_rate"] > 0.7


@pytest.mark.parametrize(
    ("option", "value"),
    [("--policy", "fastest"), ("--policy", "sticky"), ("--load", 0), ("--concurrency", 0)],
)
def test_the_command_refuses_bad_options(trace_file, option, value):
    done = simulate(trace_file, option, value)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"error: {option[2:]}:" in done.stderr
