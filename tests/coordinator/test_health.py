import asyncio
import concurrent.futures
import contextlib
import itertools
import logging
from collections import Counter

import pytest

from kvconductor import AsyncClient, AsyncRouter, Client, Router, UnavailableError
from kvconductor.coordinator import Load
from tests.support import A, B, C, follow, free_port, serve, wait_until

W1, W2, W3, W4 = WORKERS = [(f"w{number}", 0) for number in (1, 2, 3, 4)]
OUTPUT = {"choices": [{"text": "a"}]}


def chosen(fleet, router, count=40, **options):
    leases = [router.route(fleet.fresh(8), **options) for _ in range(count)]
    for lease in leases:
        lease.release()
    return {lease.worker for lease in leases}


def fail(router, worker, times=3):
    for _ in range(times):
        router.route(None, worker=worker).fail()


def test_a_worker_whose_stream_is_down_is_chosen_only_as_a_last_resort(fleet):
    router = fleet.router()
    fleet.engines[W2].close()
    wait_until(lambda: router.health()[W2] == "down")
    assert chosen(fleet, router) == {W1, W3, W4}
    assert chosen(fleet, router, exclude=[W1, W3, W4]) == chosen(fleet, router, worker=W2) == {W2}
    fleet.engines[W2].open()
    wait_until(lambda: router.health()[W2] == "up")
    assert chosen(fleet, router) == set(WORKERS)


def test_a_stream_that_never_connects_is_down_after_a_moment(fleet):
    nowhere = {"npu": f"tcp://127.0.0.1:{free_port()}"}
    fleet.conductor.register("dead", model="m", block_size=4, endpoints=nowhere)
    router = fleet.router([W1, ("dead", 0)])
    wait_until(lambda: fleet.conductor.worker_states("m")[W1][0] == "up")
    router.health()
    fleet.now = 1
    assert chosen(fleet, router) == {W1}


def test_without_workers_the_registered_ones_are_followed(conductor):
    def spread():
        return {router.route(None).worker for _ in range(20)}

    router = Router(conductor, "m")
    for instance_id, model in (("w1", "m"), ("w2", "m"), ("w3", "other")):
        conductor.register(instance_id, model=model, block_size=4)
    conductor.register("mooncake-pool", model="m", block_size=4, endpoint=f"tcp://127.0.0.1:{free_port()}")
    assert spread() == {W1, W2}
    conductor.unregister("w1")
    assert spread() == {W2}
    router.set_workers([W4])
    assert spread() == {W4}
    router.set_workers(None)
    conductor.unregister("w2")
    with pytest.raises(UnavailableError, match="no worker"):
        spread()


def test_both_routers_follow_the_fleet_over_http_and_through_a_restart(publishers, caplog):
    async def spread(url):
        async with AsyncClient(url) as client:
            router = AsyncRouter(client, "m")
            return {lease.worker for lease in await asyncio.gather(*(router.route(A) for _ in range(20)))}

    caplog.set_level(logging.INFO)
    port, engines = free_port(), {"w1": publishers(), "w2": publishers()}
    with Client(f"http://127.0.0.1:{port}") as client:
        router = Router(client, "m")
        with serve(port=port) as server:
            for name, engine in engines.items():
                follow(client, engine, name)
            assert asyncio.run(spread(server.url)) == {W1, W2}
            engines["w2"].close()
            wait_until(lambda: router.route(A) and router.health() == {W1: "up", W2: "down"})
        assert router.route(A).worker == W1
        with serve(port=port) as server, Client(server.url) as other:
            assert router.route(A).worker == W1
            other.register("w3", model="m", block_size=4)
            wait_until(lambda: (lease := router.route(A)).worker == W3 and lease.matches is not None)
    assert "the conductor answers for m again" in caplog.text


def test_workers_that_the_conductor_does_not_know_are_logged_once(fleet, caplog):
    router = fleet.router([W1, ("typo", 0)])
    chosen(fleet, router)
    router.set_workers([W1, W2, ("typo", 0)])
    fleet.conductor.unregister("w4")
    chosen(fleet, router)
    assert (caplog.text.count("('typo', 0)"), caplog.text.count("('w1', 0)")) == (1, 0)


@pytest.mark.parametrize("frames", [[], [{"type": "response.created"}], [OUTPUT]])
def test_a_worker_that_keeps_failing_is_probed_ever_more_rarely(fleet, frames):
    router, attempts = fleet.router(), []
    for step in range(1200):
        fleet.now = step / 8
        with router.route(fleet.fresh(8)) as lease:
            if lease.worker == W3:
                attempts.append(fleet.now)
                for frame in frames:
                    lease.observe(frame)
                lease.fail()
    pauses = [int(later - earlier) for earlier, later in itertools.pairwise(attempts[2:])]
    assert pauses[:7] == [1, 2, 4, 8, 16, 30, 30]
    assert router.worker_stats()[W3].failures == router.stats().failures == len(attempts)


def test_one_probe_is_sent_and_its_success_ends_the_pause(fleet):
    router = fleet.router()
    fail(router, W1)
    assert router.health()[W1] == "failing"
    fleet.now = 1
    leases = [router.route(fleet.fresh(8)) for _ in range(40)]
    [probe] = [lease for lease in leases if lease.worker == W1]
    probe.observe(OUTPUT)
    fail(router, W1, times=2)
    assert router.health()[W1] == "up"


def test_failures_between_successes_leave_nobody_out(fleet):
    router = fleet.router()
    for _ in range(10):
        fail(router, W1, times=2)
        router.route(A, worker=W1).release()
    assert router.health()[W1] == "up"


def test_requests_from_before_a_pause_neither_lengthen_nor_end_it(fleet):
    router = fleet.router()
    survivor, *doomed = (router.route(fleet.fresh(8), worker=W1) for _ in range(50))
    for lease in doomed:
        lease.fail()
    survivor.observe(OUTPUT)
    assert router.health()[W1] == "failing"
    fleet.now = 1
    assert router.health()[W1] == "up"


def test_never_are_all_left_out_and_all_return_together(fleet):
    router = fleet.router()
    for _ in range(100):
        router.route(fleet.fresh(8)).fail()
    assert set(router.health().values()) == {"failing"}
    router.route(fleet.fresh(8)).observe(OUTPUT)
    assert chosen(fleet, router) == set(WORKERS)


@pytest.mark.parametrize(
    ("error", "frames", "failures", "predicted"),
    [
        (ConnectionError, [], 1, 0),
        (TimeoutError, [b": keep-alive\n\n", {"type": "response.created"}], 1, 0),
        (ValueError, [b'data: {"error": {"code": 500}}\n\ndata: [DONE]\n\n'], 1, 0),
        (ConnectionError, [OUTPUT], 0, 8),
        (asyncio.CancelledError, [], 0, 0),
        (concurrent.futures.CancelledError, [], 0, 0),
        (GeneratorExit, [], 0, 0),
    ],
)
def test_an_exception_before_any_output_is_a_failure(fleet, error, frames, failures, predicted):
    router = fleet.router()
    with contextlib.suppress(error), router.route(A + B, worker=W1) as lease:
        for frame in frames:
            lease.observe(frame)
        raise error
    assert (router.stats().failures, router.loads()[W1]) == (failures, Load())
    assert router.route(A + B + C, worker=W1).predicted_tokens == predicted


def test_a_failure_takes_back_only_its_own_prefix(fleet):
    router = fleet.router([W1])
    router.route(A + B)
    router.route(A + B + C).fail()
    assert router.route(A + B + C + A).predicted_tokens == 8


def test_a_request_at_fault_counts_against_nobody(fleet):
    router = fleet.router([W1])
    for _ in range(10):
        with router.route(A + B) as lease:
            assert lease.predicted_tokens == 0
            lease.fail(blame=False)
    assert (router.health(), router.stats().failures) == ({W1: "up"}, 0)


def test_a_frame_books_an_expired_lease_again(fleet):
    router = fleet.router([W1], lease_secs=10)
    lease = router.route(A + B)
    for frame, load in (
        (b": keep-alive\n\n", Load(1, 8, 8)),
        (OUTPUT, Load(1, 8, 0)),
        (OUTPUT, Load(1, 8, 0)),
    ):
        fleet.now += 10
        assert router.loads()[W1] == Load()
        lease.observe(frame)
        assert router.loads()[W1] == load
    lease.release()
    lease.observe(OUTPUT)
    assert router.loads()[W1] == Load()


def test_an_engines_report_adds_what_others_have_sent_it(fleet):
    router = fleet.router([W1, W2])
    router.route(fleet.fresh(100), worker=W1).observe(OUTPUT)
    router.report_load(W1, running=1, waiting=0)
    router.report_load(W2, running=7.0, waiting=3.0)
    assert router.loads() == {W1: Load(1, 100, 0), W2: Load(10, 1000, 400)}
    assert Counter(router.route(fleet.fresh(100)).worker for _ in range(2)) == {W1: 2}
    fleet.now = 5
    assert router.loads()[W2] == Load()
