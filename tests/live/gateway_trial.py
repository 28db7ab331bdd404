"""What test_gateway.py runs in its own network. Arguments: vLLM's Python, and a folder for the logs."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai

from tests.gateway.harness import COMMAND, PREDICTED, WORKER, Gateway
from tests.support import wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE = 32
# The chats come to about 8,000 tokens, so they fit only if all three ranks are used.
CACHE_BLOCKS = 128
CHATS, TURNS = 18, 4
WORDS = ("red", "green", "river", "stone", "run", "open", "small", "north", "paper", "light", "seven", "door")
BRIEF = {"model": "smol", "temperature": 0}

chance = random.Random(0)


def words(count):
    return " ".join(chance.choices(WORDS, k=count))


def start_engine(python, folder, number, ranks):
    events = {"endpoint": f"tcp://*:55{number}7", "replay_endpoint": f"tcp://*:65{number}7"}
    flags = {
        "served-model-name": "smol",
        "host": "127.0.0.1",
        "port": 8000 + number,
        "worker-cls": "cpu_vllm.Worker",
        "distributed-executor-backend": "uni",
        "max-model-len": 2048,
        "block-size": BLOCK_SIZE,
        "num-gpu-blocks-override": CACHE_BLOCKS,
        "data-parallel-size": ranks,
        "api-server-count": 1,
        "kv-events-config": json.dumps({"enable_kv_cache_events": True, **events}),
    }
    switches = ["--enforce-eager", "--no-async-scheduling", "--enable-prompt-tokens-details"]
    script = Path(__file__).with_name("cpu_vllm.py")
    with Path(folder, f"engine-{number}.log").open("w") as log:
        return subprocess.Popen(
            [
                python,
                script,
                "serve",
                MODEL,
                *switches,
                *(f"--{name}={value}" for name, value in flags.items()),
            ],
            env=os.environ | {"PYTHONPATH": str(script.parent), "VLLM_ENABLE_RESPONSES_API_STORE": "1"},
            cwd=folder,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


class LeastPrefill:
    """What one cache of any size would have computed."""

    def __init__(self):
        self.tokens = 0
        self._prefixes = set()

    def add(self, prompt, output):
        ends = range(BLOCK_SIZE, len(prompt), BLOCK_SIZE)
        hit = max((end for end in ends if tuple(prompt[:end]) in self._prefixes), default=0)
        self.tokens += len(prompt) - hit
        cached = prompt + output[:-1]
        self._prefixes.update(tuple(cached[:end]) for end in range(BLOCK_SIZE, len(cached) + 1, BLOCK_SIZE))


def send_agent_chats(client):
    header = {"role": "system", "content": words(250)}
    chats = [[header, {"role": "user", "content": words(200)}] for _ in range(CHATS)]
    least, computed, wrong, workers = LeastPrefill(), 0, [], set()
    for _ in range(TURNS):
        for messages in chance.sample(chats, CHATS):
            raw = client.chat.completions.with_raw_response.create(
                **BRIEF,
                messages=messages,
                max_tokens=3,
                stream=True,
                stream_options={"include_usage": True},
                extra_body={"return_token_ids": True},
            )
            chunks = list(raw.parse())
            choices, usage = [chunk.choices[0] for chunk in chunks if chunk.choices], chunks[-1].usage
            hit = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
            if int(raw.headers[PREDICTED]) != hit:
                wrong.append((raw.headers[WORKER], raw.headers[PREDICTED], hit))
            workers.add(raw.headers[WORKER])
            computed += usage.prompt_tokens - hit
            output = [token for choice in choices for token in choice.model_extra.get("token_ids") or ()]
            least.add(chunks[0].prompt_token_ids, output)
            messages.append(
                {"role": "assistant", "content": "".join(each.delta.content or "" for each in choices)}
            )
            messages.append({"role": "user", "content": words(50)})
    print(f"{CHATS * TURNS} chat requests on {len(workers)} workers, {len(wrong)} predicted wrongly")
    print(f"{computed} tokens computed, {computed / least.tokens:.3f} times the least ({least.tokens})")
    assert (wrong, len(workers)) == ([], 3)
    assert computed <= 1.10 * least.tokens


def use_the_other_apis(client, gateway):
    def complete(text):
        raw = client.completions.with_raw_response.create(**BRIEF, prompt=text, max_tokens=1)
        details = raw.parse().usage.prompt_tokens_details
        return raw.headers, details.cached_tokens if details else 0

    def respond(text):
        raw = client.responses.with_raw_response.create(**BRIEF, input=text, max_output_tokens=2)
        return raw.headers, raw.parse().usage.input_tokens_details.cached_tokens

    def message(text):
        body = BRIEF | {
            "system": "Be brief.",
            "messages": [{"role": "user", "content": text}],
            "max_tokens": 1,
        }
        reply = gateway.post(body, "/v1/messages")
        return reply.headers, reply.json()["usage"].get("cache_read_input_tokens", 0)

    for ask in (complete, respond, message):
        text = words(150)
        for headers, hit in (ask(text), later := ask(f"{text} {words(40)}")):
            assert int(headers[PREDICTED]) == hit, (ask.__name__, headers, hit)
        assert later[1] >= 128

    for _ in range(3):
        first = client.responses.with_raw_response.create(**BRIEF, input=words(100), max_output_tokens=2)
        follow_up = client.responses.with_raw_response.create(
            **BRIEF, input="Go on.", previous_response_id=first.parse().id, max_output_tokens=2
        )
        assert follow_up.headers[WORKER] == first.headers[WORKER]
        assert follow_up.parse().usage.input_tokens_details.cached_tokens >= 96
    assert [model.id for model in client.models.list()] == ["smol"]
    print("Completions, Responses and Messages were predicted exactly, and follow-ups found their responses")


def kill_an_engine(client, gateway, engine, name):
    def ask(stream):
        """Whether it got a whole reply, or else had begun to stream."""
        messages = [{"role": "user", "content": words(300)}]
        reply = client.chat.completions.create(**BRIEF, messages=messages, max_tokens=2, stream=stream)
        try:
            return "whole" if not stream or list(reply) else "empty"
        except openai.APIError, httpx.TransportError:
            return "cut"

    def doomed(field):
        return sum(row[field] for worker, row in gateway.workers().items() if worker.startswith(name))

    with ThreadPoolExecutor(12) as threads:
        outcomes = threads.map(ask, [True, False] * 6)
        wait_until(lambda: doomed("open_requests") >= 4)
        os.killpg(engine.pid, signal.SIGKILL)
        outcomes = [*outcomes, *map(ask, [True, False])]
    print(f"killed {name}: {doomed('failures')} requests failed there; the clients got {outcomes}")
    assert doomed("failures") > outcomes.count("cut")
    assert set(outcomes) <= {"whole", "cut"}
    gateway.wait_for_finding("engine_down")


def main(python, folder):
    engines = [start_engine(python, folder, number, ranks) for number, ranks in ((5, 1), (6, 2))]
    urls = ["http://127.0.0.1:8005", "http://127.0.0.1:8006"]
    with contextlib.closing(Gateway([*urls, "--explain"], {}, COMMAND)) as gateway:

        def follows_all():
            time.sleep(1)  # the engines need the CPU
            assert all(engine.poll() is None for engine in engines), f"an engine has ended; see {folder}"
            return [row["events"] for row in gateway.workers().values()] == ["followed"] * 3

        wait_until(follows_all, timeout=900)
        client = openai.OpenAI(base_url=f"{gateway.wait_until_ready().url}/v1", api_key="none", max_retries=0)
        send_agent_chats(client)
        use_the_other_apis(client, gateway)
        assert gateway.findings() == {}, gateway.findings()
        kill_an_engine(client, gateway, engines[1], "127.0.0.1:8006")


if __name__ == "__main__":
    main(*sys.argv[1:])
