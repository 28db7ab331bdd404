"""Follows vLLM's own publisher, and predicts the cached tokens that its scheduler reports."""

import random

import pytest

from kvconductor import Client
from tests.support import free_port, matched, serve, wait_until

BLOCK_SIZE = 16


class Traffic:
    """Prompts that repeat, continue and branch from earlier ones, under several adapters and salts."""

    def __init__(self, engine):
        self.engine, self.random = engine, random.Random(0)
        self.past = [([], {})]
        self.last_seq = None

    def next_request(self):
        tokens, identity = self.random.choice(self.past[-12:])
        if self.random.random() < 0.15:
            identity = {
                "lora_name": self.random.choice([None, "sql"]),
                "cache_salt": self.random.choice([None, "s"]),
            }
        cut = self.random.choice(
            [len(tokens), len(tokens) // BLOCK_SIZE * BLOCK_SIZE, self.random.randint(0, 200)]
        )
        tokens = tokens[: cut if cut < 250 else 40]
        more = self.random.choice([0, 5, 60]) if tokens else 80
        return tokens + self.random.choices(range(1000), k=more), identity

    def run(self, tokens, identity):
        result = self.engine("generate", token_ids=tokens, new_tokens=self.random.randint(1, 20), **identity)
        self.past.append((result["token_ids"], identity))
        self.last_seq = result["last_seq"]
        return min(result["cached_tokens"], (len(tokens) - 1) // BLOCK_SIZE * BLOCK_SIZE)

    def predict(self, client, requests):
        def caught_up():
            return [(each["state"], each["last_seq"]) for each in client.streams()] == [
                ("live", self.last_seq)
            ]

        hits = 0
        for _ in range(requests):
            wait_until(caught_up, explain=client.streams)
            tokens, identity = self.next_request()
            predicted = matched(client, tokens[:-1], **identity)
            assert predicted == self.run(tokens, identity)
            hits += predicted > 0
        assert hits > requests // 5


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("groups", "blocks", "cpu_blocks"),
    [(["full"], 64, 0), (["full"], 32, 100), (["window", "full"], 128, 0), (["full", "mamba"], 128, 0)],
    ids=["plain", "cpu-offload", "window", "mamba"],
)
def test_predictions_equal_the_schedulers_counts(start, groups, blocks, cpu_blocks):
    engine = start("KVCONDUCTOR_TEST_VLLM_PYTHON", "vllm_scheduler.py")
    urls = {name: f"tcp://127.0.0.1:{free_port()}" for name in ("endpoint", "replay_endpoint")}
    settings = urls | {"groups": groups, "blocks": blocks, "cpu_blocks": cpu_blocks}
    engine("open", **settings)
    traffic = Traffic(engine)
    for _ in range(30):  # before the conductor is there, so that these batches must be replayed
        traffic.run(*traffic.next_request())
    with serve() as server, Client(server.url) as client:
        # Given a concrete address, vLLM connects to it.
        client.register(
            "w1",
            model="m",
            block_size=BLOCK_SIZE,
            endpoints={"npu": urls["endpoint"]},
            replay_endpoint=urls["replay_endpoint"],
            bind=True,
        )
        traffic.predict(client, 200)

        assert engine("reset")
        traffic.run([1, 2, 3], {})  # the clear leaves with the next scheduler step
        traffic.predict(client, 100)

        engine("open", **settings)  # a restart at the same addresses
        traffic.run(list(range(40)), {})
        traffic.predict(client, 100)
