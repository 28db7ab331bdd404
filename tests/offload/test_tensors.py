import asyncio
import random

import pytest

from kvconductor import AsyncClient, Client, InvalidInputError, Router, block_hashes, offload
from kvconductor.offload import devices, host
from tests.support import A, B, C, follow, serve, settle, stored

torch = pytest.importorskip("torch", reason="torch is not installed, so hashing on tensors is not tested")
xxh3 = pytest.importorskip("kvconductor.offload.xxh3")

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


class OffHost(torch.Tensor):
    """Takes the path of an accelerator's tensor, on any machine."""

    is_cpu = False


def off_host(tokens):
    return torch.tensor(tokens).as_subclass(OffHost)


def unsigned(tensor):
    assert tensor.dtype == torch.int64
    return [value % 2**64 for value in tensor.tolist()]


def words(count, seed=0):
    generator = random.Random(seed)
    return [generator.getrandbits(32) for _ in range(count)]


@pytest.fixture(autouse=True)
def _unchecked_devices(monkeypatch):
    monkeypatch.setattr(devices, "_passed", set())
    monkeypatch.setattr(devices, "_refused", set())


@pytest.fixture
def saturating_products(monkeypatch):
    """A device whose int64 products do not wrap."""
    monkeypatch.setattr(xxh3, "_join", lambda low, high: low + high.clamp(max=2**31 - 1) * 2**32)


@pytest.mark.parametrize("device", DEVICES)
def test_every_block_size_gives_the_cores_hashes(device):
    for size in [*range(1, 530), 767, 768, 769, 1023, 1024, 1025, 2048, 5000]:
        tokens = words(3 * size + size // 2, seed=size)
        hashes = offload.block_hashes(torch.tensor(tokens, device=device), size)
        assert hashes.device.type == device
        assert unsigned(hashes) == block_hashes(tokens, size), size


def test_known_hashes():
    assert unsigned(offload.block_hashes(torch.tensor([*A, -1, 0, 0, 0]), 4)) == [
        14643705804678351452,
        12955531991796727719,
    ]
    assert unsigned(offload.block_hashes(torch.arange(128), 128)) == [9509643624113304476]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "uint32", "int64"])
def test_any_integer_type(dtype):
    tensor = torch.tensor(words(256)).to(getattr(torch, dtype))
    assert unsigned(offload.block_hashes(tensor, 16)) == block_hashes(tensor.tolist(), 16)


@pytest.mark.parametrize("size", [1, 4, 16, 128])
def test_batches_and_strided_views(size):
    grid = torch.tensor(words(300 * 600)).reshape(300, 600)
    before = grid.clone()
    for batch in (grid[:3], grid[:6:2, 1::3], grid.T[:3], grid[:1].expand(3, -1), grid[:1]):
        hashes = offload.block_hashes(batch, size)
        assert [unsigned(row) for row in hashes] == [block_hashes(row, size) for row in batch.tolist()]
    assert unsigned(offload.block_hashes(grid[:, 5], size)) == block_hashes(grid[:, 5].tolist(), size)
    assert torch.equal(grid, before)


@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_is_never_hashed(side):
    prompts = [words(length, seed=length) for length in (0, 3, 4, 11, 18)]
    padding = [[-100] * (18 - len(prompt)) for prompt in prompts]
    rows = [a + b if side == "right" else b + a for a, b in zip(prompts, padding, strict=True)]
    hashes = offload.block_hashes(torch.tensor(rows), 4, lengths=list(map(len, prompts)), padding_side=side)
    assert [unsigned(row) for row in hashes] == [
        (block_hashes(prompt, 4) + [0] * 4)[:4] for prompt in prompts
    ]


@pytest.mark.parametrize(
    ("shape", "expected"), [((0,), (0,)), ((3,), (0,)), ((2, 3), (2, 0)), ((0, 8), (0, 2))]
)
def test_no_whole_block(shape, expected):
    assert offload.block_hashes(torch.zeros(shape, dtype=torch.int32), 4).shape == expected


@pytest.mark.parametrize(
    ("tensor", "size", "options", "message"),
    [
        (torch.ones(8), 4, {}, "expected integers"),
        (torch.ones(8, dtype=torch.bool), 4, {}, "expected integers"),
        (torch.tensor(1), 4, {}, "1-D or 2-D"),
        (A, 4, {}, "torch tensor"),
        (torch.tensor(A), 0, {}, "block_size"),
        (torch.tensor([A]), 4, {"lengths": [5]}, "lengths"),
        (torch.tensor([A]), 4, {"lengths": [1, 1]}, "lengths"),
        (torch.tensor([A]), 4, {"padding_side": "top"}, "padding_side"),
    ],
)
def test_bad_input_is_named(tensor, size, options, message):
    with pytest.raises(InvalidInputError, match=message):
        offload.block_hashes(tensor, size, **options)


@pytest.mark.usefixtures("saturating_products")
def test_a_device_that_differs_is_refused_and_its_queries_send_tokens(conductor, publishers):
    with pytest.raises(offload.DeviceError, match="differ from the CPU's"):
        offload.block_hashes(torch.tensor(A), 4)
    with pytest.raises(offload.DeviceError, match="failed the comparison"):
        offload.block_hashes(torch.arange(128), 128)
    follow(conductor, engine := publishers())
    engine.send(stored([1, 2], A + B))
    settle(conductor, engine)
    assert conductor.query("m", off_host(A + B), block_size=4)["w1", 0].matched_tokens == 8


def test_only_hashes_leave_a_device_and_host_tensors_stay_tokens():
    assert [value % 2**64 for value in offload.device_hashes(off_host(A + B), 4)] == block_hashes(A + B, 4)
    assert offload.device_hashes(torch.tensor(A + B), 4) is None
    assert list(offload.to_host(torch.tensor(A + B, dtype=torch.int32)[::2])) == [1, 3, 5, 7]


@pytest.mark.parametrize("block_size", [4, None])
def test_a_device_query_goes_by_hash(conductor, publishers, block_size):
    follow(conductor, engine := publishers())
    engine.send(stored([1, 2], A + B))
    settle(conductor, engine)
    assert conductor.query("m", off_host(A + B + C), block_size=block_size)["w1", 0].matched_tokens == 8
    routes = conductor.index.query_stats()["routes"]
    assert (routes["query"]["results"]["hit"], routes["query_by_hash"]["results"]["hit"]) == (0, 1)


PAIRS = [[token, token + 1] for token in A + B]


@pytest.mark.parametrize(
    "event",
    [stored([1, 2], A + B), stored([1], A + B, block_size=8), stored([1, 2], PAIRS)],
    ids=["same-size", "other-size", "eagle"],
)
def test_a_tensor_gets_the_answer_of_its_tokens(conductor, publishers, event):
    def answer(matches):
        return {worker: (match.matched_tokens, match.npu_blocks) for worker, match in matches.items()}

    async def ask_async(url, tensor, size):
        async with AsyncClient(url) as client:
            return await client.query("m", tensor, block_size=size)

    with serve() as server, Client(server.url) as client:
        engine = publishers()
        follow(conductor, engine)
        follow(client, engine)
        engine.send(event)
        settle(conductor, engine)
        settle(client, engine)
        for size in (None, 4, 8, 2):
            expected = answer(conductor.query("m", A + B + C, block_size=size))
            assert expected["w1", 0][0] == 8
            for tensor in (torch.tensor(A + B + C), off_host(A + B + C)):
                assert answer(conductor.query("m", tensor, block_size=size)) == expected
                assert answer(client.query("m", tensor, block_size=size)) == expected
                assert answer(asyncio.run(ask_async(server.url, tensor, size))) == expected
        assert Router(conductor, "m", [("w1", 0)]).route(off_host(A + B + C)).confirmed_tokens == 8


@pytest.mark.parametrize(("device_secs", "device_calls"), [(2.0, 0), (0.5, 2)])
def test_host_tokens_go_to_the_device_only_if_it_measured_faster(monkeypatch, device_secs, device_calls):
    timings, calls = iter([1.0, device_secs]), []
    monkeypatch.setattr(host, "_best_time", lambda _: next(timings))
    monkeypatch.setattr(host, "block_hashes", lambda *args: calls.append(args) or offload.block_hashes(*args))
    hasher = offload.HostHasher("cpu")
    for tokens in (words(100), words(110)):
        assert hasher(tokens, 16) == block_hashes(tokens, 16)
    assert len(calls) == device_calls


def test_host_hashing_with_real_timings():
    for tokens in ([], words(1000)):
        assert offload.HostHasher("cpu")(tokens, 16) == block_hashes(tokens, 16)
