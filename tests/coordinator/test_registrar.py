import threading

import pytest

from kvconductor import Client, Conductor, FleetRegistrar
from kvconductor.config import ConductorConfig
from kvconductor.coordinator import Instance, Reconciliation
from tests.support import A, B, free_port, matched, pool_event, serve, settle, stored, wait_until

POOL, FIRST, SECOND = ("mooncake-pool", 0), ("vllm-prefill-1", 0), ("vllm-prefill-2", 0)


def prefill(id, ip="127.0.0.1", model="m", **fields):
    return Instance(id=id, role="prefill", model=model, ip=ip, **fields)


def pattern(url):
    return f"tcp://*:{url.rsplit(':', 1)[1]}"


def config_with(**settings):
    defaults = {"npu_endpoint": f"tcp://*:{free_port()}", "pool_endpoint": f"tcp://127.0.0.1:{free_port()}"}
    settings = defaults | {"re_register_interval_sec": 0} | settings
    return ConductorConfig(
        block_size=4, **{key: value for key, value in settings.items() if value is not None}
    )


def listed(conductor):
    return {
        (instance["instance_id"], int(rank)): entry["medium_endpoints"]
        for instance in conductor.workers()["workers"]
        for rank, entry in instance["endpoints"].items()
    }


def test_pool_events_meet_the_engines_although_the_model_path_differs(conductor, publishers):
    engine, pool = publishers(), publishers(replay=False, first_seq=1)
    config = config_with(
        npu_endpoint=pattern(engine.url),
        replay_endpoint=pattern(engine.replay_url),
        pool_endpoint=pool.url,
        model_path="/weights/m",
    )
    conductor.register("someone-elses", model="other", block_size=4)
    assert FleetRegistrar(conductor, config).update([prefill(1)]) == Reconciliation([POOL, FIRST])
    engine.wait_for_subscriber()
    pool.wait_for_subscriber()
    engine.send(stored([1], A), stored([2], B, parent=1, medium="cpu"))
    pool.send(pool_event("stored", [2]))
    settle(conductor, engine, pool)
    assert matched(conductor, A + B, FIRST[0]) == 8


@pytest.mark.parametrize("backend", ["Mooncake", "YuanRong"])
def test_a_fleet_in_order_is_left_alone(conductor, backend):
    ports = {name: f"tcp://*:{free_port()}" for name in ("cpu_endpoint", "replay_endpoint")}
    registrar = FleetRegistrar(conductor, config_with(store_backend=backend, **ports))
    assert len(registrar.update([prefill(1, dp_size=2)]).registered) == 3
    assert registrar.reconcile() == Reconciliation()


def test_missing_and_changed_entries_are_repaired(conductor):
    registrar = FleetRegistrar(conductor, config_with())
    registrar.update([prefill(1), prefill(2, "127.0.0.2")])
    expected = listed(conductor)
    conductor.unregister(*POOL)
    conductor.register(
        SECOND[0], model="m", block_size=4, endpoints={"npu": f"tcp://127.0.0.3:{free_port()}"}
    )
    assert registrar.reconcile() == Reconciliation([POOL, SECOND])
    assert listed(conductor) == expected


def test_an_instance_that_moves_or_changes_its_model_is_registered_again(conductor):
    registrar = FleetRegistrar(conductor, config_with(pool_endpoint=""))
    registrar.update([prefill(1, dp_size=2)])
    registrar.update([prefill(1, "127.0.0.2", dp_size=2)])
    assert listed(conductor)[FIRST]["npu"].startswith("tcp://127.0.0.2:")
    assert not registrar.update([prefill(1, "127.0.0.2", model="next", dp_size=2)]).failures
    assert [instance["model_name"] for instance in conductor.workers()["workers"]] == ["next"]
    assert registrar.reconcile() == Reconciliation()


def test_only_its_own_surplus_is_removed(conductor):
    conductor.register("vllm-prefill-9", model="m", block_size=4)
    registrar = FleetRegistrar(conductor, config_with())
    registrar.update([prefill(1), prefill(2, "127.0.0.2")])
    old = listed(conductor)
    assert registrar.update([]) == Reconciliation(unregistered=[FIRST, SECOND])
    assert listed(conductor).keys() == {POOL, ("vllm-prefill-9", 0)}

    # One comes back as it was, as from an old snapshot. The other name now belongs to someone else.
    conductor.register(FIRST[0], model="m", block_size=4, endpoints=old[FIRST])
    conductor.register(SECOND[0], model="m", block_size=4)
    assert registrar.reconcile() == Reconciliation(unregistered=[FIRST])
    assert SECOND in listed(conductor)


def test_a_node_pool_goes_with_the_last_worker_on_its_node(conductor):
    config = config_with(store_backend="YuanRong", cpu_endpoint=f"tcp://*:{free_port()}")
    registrar = FleetRegistrar(conductor, config)
    registrar.update([prefill(1), prefill(2)])
    assert registrar.update([prefill(1)]).unregistered == [SECOND]
    assert registrar.update([]).unregistered == [("yuanrong-pool-127.0.0.1-m", 0), FIRST]


def test_one_refusal_does_not_hold_up_the_rest():
    with Conductor(max_name_bytes=30) as conductor:
        outcome = FleetRegistrar(conductor, config_with()).update([prefill("x" * 30), prefill(2)])
    assert outcome.registered == [POOL, SECOND]
    assert "max_name_bytes" in outcome.failures[0]


def test_the_timer_restores_workers_and_the_pool_after_a_conductor_restart():
    port = free_port()
    config = config_with(re_register_interval_sec=0.05)
    with (
        Client(f"http://127.0.0.1:{port}") as client,
        FleetRegistrar(client, config) as registrar,
    ):
        assert registrar.update([prefill(1)]).failures
        for _ in range(2):
            with serve(port=port) as server, Client(server.url) as observer:
                wait_until(lambda: listed(observer).keys() == {POOL, FIRST})


@pytest.mark.parametrize(("interval", "runs"), [(None, True), (60, True), (0, False), (-1, False)])
def test_the_timer_runs_unless_it_is_turned_off_and_until_closed(conductor, interval, runs):
    def timers():
        return sum(thread.name == "kvconductor-fleet" for thread in threading.enumerate())

    before = timers()
    with FleetRegistrar(conductor, config_with(re_register_interval_sec=interval)):
        assert timers() - before == runs
    assert timers() == before


@pytest.mark.parametrize("backend", ["Mooncake", "YuanRong"])
def test_what_a_restored_snapshot_brings_back_is_removed_again(tmp_path, backend):
    class Restarting:
        def __getattr__(self, name):
            return getattr(conductor, name)

    config = config_with(store_backend=backend, cpu_endpoint=f"tcp://*:{free_port()}")
    with FleetRegistrar(Restarting(), config) as registrar:
        with Conductor(state_dir=tmp_path) as conductor:
            registrar.update([prefill(1), prefill(2, "127.0.0.2")])
        with Conductor() as conductor:
            registrar.update([prefill(1), prefill(2, "127.0.0.3")])
            registrar.update([prefill(1)])
            expected = listed(conductor).keys()
        with Conductor(state_dir=tmp_path) as conductor:
            assert SECOND in registrar.reconcile().unregistered
            assert {(stream["instance_id"], 0) for stream in conductor.streams()} == expected


@pytest.mark.parametrize("is_new_registrar", [False, True])
def test_a_pool_keeps_its_blocks_when_the_fleet_gains_or_loses_a_model(
    conductor, publishers, is_new_registrar
):
    engine, pool = publishers(), publishers(replay=False, first_seq=1)
    config = config_with(npu_endpoint=pattern(engine.url), pool_endpoint=pool.url)
    registrar = FleetRegistrar(conductor, config)
    registrar.update([prefill(1)])
    engine.wait_for_subscriber()
    pool.wait_for_subscriber()
    engine.send(stored([1], A), stored([2], B, parent=1, medium="cpu"))
    pool.send(pool_event("stored", [2]))
    settle(conductor, engine, pool)
    if is_new_registrar:
        registrar = FleetRegistrar(conductor, config)
    for fleet in ([prefill(1), prefill(2, "127.0.0.2", model="another")], [prefill(1)]):
        registrar.update(fleet)
        assert matched(conductor, A + B, FIRST[0]) == 8
    registrar.update([prefill(3, "127.0.0.2", model="next")])
    assert {instance["model_name"] for instance in conductor.workers()["workers"]} == {"next"}
