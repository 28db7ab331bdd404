"""An etcd that is new, wiped or restored from a backup, under replicas that start in any order."""

import itertools
import shutil

import pytest

from kvconductor import Conductor
from tests.support import A, B, X, listed, matched, register, removed, stored, wait_until


def wipe(etcd):
    etcd.kill(lose_data=True)
    etcd.start()


@pytest.mark.parametrize("order", list(itertools.permutations(["empty", "stale", "current"])), ids="-".join)
def test_the_latest_change_of_each_worker_wins_in_any_order(etcd, replica, tmp_path, order):
    with replica(state_dir=tmp_path / "current") as current:
        with replica(state_dir=tmp_path / "stale") as stale:
            for name in ("kept", "moved", "removed"):
                register(stale, name)
        register(current, "moved", model="other")
        register(current, "late")
        current.apply_events("kept", [stored([1], A)])
        current.unregister("removed")
    wipe(etcd)
    replicas = {name: replica(state_dir=tmp_path / name) for name in order}
    expected = {"kept": "m", "late": "m", "moved": "other"}
    for each in replicas.values():
        wait_until(
            lambda each=each: {row["instance_id"]: row["model_name"] for row in each.members()} == expected
        )
    assert matched(replicas["current"], A, "kept") == 4


def test_a_removal_after_the_wipe_holds_against_a_replica_that_comes_late(etcd, replica, tmp_path):
    first = replica()
    with replica(state_dir=tmp_path / "late") as late:
        register(late, "w1")
    wait_until(lambda: listed(first))
    wipe(etcd)
    first.unregister("w1")
    assert listed(replica(state_dir=tmp_path / "late")) == []


def test_a_crash_just_before_the_wipe_loses_no_registration(etcd, replica, served_replica, tmp_path):
    server, client = served_replica("--state-dir", tmp_path / "state")
    register(client, "w1")
    server.kill()
    wipe(etcd)
    assert listed(replica()) == []
    assert listed(replica(state_dir=tmp_path / "state")) == ["w1"]


def test_a_fleet_larger_than_a_transaction_from_a_conductor_that_was_alone(replica, tmp_path):
    with Conductor(state_dir=tmp_path / "state") as alone:
        for number in range(300):
            register(alone, f"w{number}")
    first = replica()
    assert len(listed(replica(state_dir=tmp_path / "state"))) == 300
    wait_until(lambda: len(listed(first)) == 300)


def test_an_etcd_from_a_backup_neither_loses_nor_revives_a_worker(etcd, replica, tmp_path):
    conductor = replica()
    register(conductor, "removed")
    etcd.kill()
    shutil.copytree(etcd.directory, tmp_path / "backup")
    etcd.start()
    for _ in range(10):
        register(conductor, "w1")
    conductor.unregister("removed")
    etcd.kill(lose_data=True)
    shutil.copytree(tmp_path / "backup", etcd.directory)
    etcd.start()
    newcomer = replica()
    wait_until(lambda: listed(newcomer) == listed(conductor) == ["w1"])


@pytest.mark.parametrize("is_wiped", [True, False])
def test_an_empty_replica_that_starts_first_gets_the_blocks_and_takes_none_away(
    etcd, served_replica, tmp_path, is_wiped
):
    server, client = served_replica("--state-dir", tmp_path / "state")
    register(client, "w1")
    client.apply_events("w1", [stored([1, 2], A + B)])
    server.stop()
    if is_wiped:
        wipe(etcd)
    _, empty = served_replica()
    register(empty, "w1")
    wait_until(etcd.announced)
    _, saved = served_replica("--state-dir", tmp_path / "state")
    assert matched(saved, A + B) == 8
    wait_until(lambda: matched(empty, A + B) == 8)


def test_saved_blocks_go_if_a_replica_was_fed_for_that_worker_meanwhile(etcd, replica, tmp_path):
    with replica(state_dir=tmp_path / "state") as saved:
        for name in ("w1", "w2"):
            register(saved, name)
            saved.apply_events(name, [stored([1], A)])
    wipe(etcd)
    empty = replica()
    register(empty, "w1")
    empty.apply_events("w1", [removed([1]), stored([9], X)])
    wait_until(lambda: any('"w1"' in offer for offer in etcd.values_under("offers/")))
    saved = replica(state_dir=tmp_path / "state")
    assert (list(saved.query("m", A)), matched(empty, X)) == ([("w2", 0)], 4)
