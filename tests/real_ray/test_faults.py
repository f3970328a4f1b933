"""Runners, shards and a node die in mid-run, and writes fail."""

import contextlib
import os
import threading
import time

import gin
import numpy as np
import pytest

import rltask
from rltask import ReplayStore, Trajectory
from rltask.checkpoint.files import paths
from rltask.distributed import RayCollector, ShardedStore, ShardLost
from rltask.samplers import Keys, Prioritized
from tests.helpers import assert_same, episode, everything, numbers
from tests.real_ray.helpers import ask, kill, node_of, obeying
from tests.real_ray.test_collector import GO, walk_task

LENGTH = 25


@pytest.fixture
def task():
    gin.bind_parameter("Walk.length", LENGTH)
    return walk_task(n_envs=2)


def assert_sound(store, task, lost, path):
    """Each trajectory is consecutive steps of one episode, and all steps are held or counted."""
    store.save(path)
    held = ReplayStore.load(path)
    for own in held.trajectories():
        episodes, times = own.to_np().observations.T
        assert (len(set(episodes)), times[0], set(np.diff(times))) == (1, own.first_step, {1})
        assert own.terminated == (times[-1] == LENGTH)
    assert len(np.unique(everything(store).observations, axis=0)) == held.n_steps == store.n_steps
    assert store.n_steps == task.n_interactions() - sum(loss.n_steps for loss in lost())
    return held


def test_a_runner_that_dies_loses_at_most_a_round_that_no_shard_has_fetched(fresh, task, tmp_path):
    import ray

    with RayCollector(task, obeying, 1, store=(store := fresh()), max_staleness=1) as collector:
        collector.collect(GO, 6)
        ray.wait(list(collector._flights))
        kill(collector._runners[0])  # It has played a round, and still holds it.
        victim = ask(collector._runners[0], os.getpid)
        collector.collect(GO, 6)
        assert (collector.lost_steps, task.n_interactions()) == (6, 6)
        collector.collect(GO | {"sleep": {victim: 60}}, 6)
        threading.Timer(0.2, os.kill, (victim, 9)).start()  # In mid-round.
        for _ in range(9):
            collector.collect(GO, 6)
        assert (collector.restarts, collector.lost_steps) == (2, 6)
        # The dead runners' episodes have ended, so their last n-step windows can be drawn.
        drawn = np.unique(next(store.transitions(2000, n_step=5)).observations, axis=0)
        assert (drawn[:, 1] < 3).sum() == 6 * 3
    held = assert_sound(store, task, list, tmp_path / "task.pkl")
    ends = [(len(own) - 1, own.truncated) for own in held.trajectories()]
    assert ends == [(3, True)] * 4 + [(LENGTH, False)] * 2 + [(2, True)] * 2


def test_a_shard_that_dies_within_episodes_joins_nothing_to_what_it_lost(fresh, task, tmp_path):
    store, path = fresh(), tmp_path / "task.pkl"
    n_before = len(store.losses)
    with RayCollector(task, obeying, 1, store=store) as collector:
        collector.collect(GO, 8)
        store.save(path)
        collector.collect(GO, 6), collector.collect(GO, 4)
        before = everything(store)
        is_lost = (before.keys[:, 1] >> 24 == 1) & (before.observations[:, 1] >= 4)
        kill(store._shards.actors[1])
        with pytest.warns(ShardLost, match="Shard 1 .* is back from.* 5 steps in 1 traj"):
            collector.collect(GO, 40)
        collector.collect(GO, 40)
        [found] = store.transitions(len(is_lost), sampler=Keys(before.keys))
        assert (found.mask == ~is_lost).all()
    held = assert_sound(store, task, lambda: store.losses[n_before:], path)
    spans = [(own.first_step, len(own) - 1, own.truncated) for own in held.trajectories()]
    assert spans[:3] == [(0, LENGTH, False), (0, 4, True), (9, LENGTH - 9, False)]


def test_a_shard_that_dies_as_it_commits_loses_its_share_and_lost_keys_stay_unused(
    fresh, tmp_path, monkeypatch
):
    (store := fresh()).add([episode(1, 2), episode(2, 2)])
    store.save(path := tmp_path / "task.pkl")
    store.take_up(paths.resolve(path))
    lost_keys, enter = everything(store).keys[2:], store._shards._enter
    for part in tmp_path.glob("task_shard1*"):
        part.unlink()
    with monkeypatch.context() as patch:
        actor = store._shards.actors[1]
        patch.setattr(store._shards, "_enter", lambda *given: kill(actor) or enter(*given))
        with pytest.warns(ShardLost, match="Shard 1 .* is empty.* 5 steps in 2 traj"):
            store.add([episode(3, 3), episode(4, 3)])
    store.add(episode(5, 9), shard=1)
    assert store.shard_steps == [5, 9]
    assert set(everything(store).actions // 100) == {1, 3, 5}
    assert not store.read(lost_keys).present.any()


@contextlib.contextmanager
def on_both_nodes(task, nodes):
    """Gives shards, runners, and which of them are on the second node."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    homes = iter([nodes.cluster.head_node.node_id, nodes.second.node_id] * 2)
    create = ray.actor.ActorClass._remote

    def placed(cls, *arguments, **options):
        where = NodeAffinitySchedulingStrategy(next(homes), soft=True)
        return create(cls, *arguments, **options | {"scheduling_strategy": where})

    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:  # By itself Ray only tries to spread them.
            patch.setattr(ray.actor.ActorClass, "_remote", placed)
            store = stack.enter_context(ShardedStore(2))
            collector = stack.enter_context(RayCollector(task, obeying, 2, store=store))
        assert node_of(store._shards.actors[1]) == nodes.second.node_id
        assert node_of(collector._runners[1]) == nodes.second.node_id
        yield store, collector


def test_the_death_of_a_node_loses_only_what_its_shard_had_not_saved(nodes, task, tmp_path):
    with on_both_nodes(task, nodes) as (store, collector):
        collector.collect(GO, 20)
        store.save(path := tmp_path / "task.pkl")
        collector.collect(GO, 12)
        assert store.shard_steps == [16, 16]
        nodes.kill_second()
        try:
            with pytest.warns(ShardLost, match="is back from"):
                collector.collect(GO, 20)
        finally:
            nodes.add_second()
        collector.collect(GO, 80)
        [loss] = store.losses
        assert (collector.restarts, loss.shard, loss.n_steps, loss.n_trajectories) == (1, 1, 6, 2)
        assert task.n_interactions() + collector.lost_steps == 132
        assert_sound(store, task, lambda: store.losses, path)


@contextlib.contextmanager
def patched(actor, module, name, replacement):
    """Replaces a module's function in an actor. The replacement takes the original first."""

    def put():
        import functools
        import importlib

        owner = importlib.import_module(module)
        setattr(owner, name, functools.partial(replacement, getattr(owner, name)))

    def take():
        import sys

        own = getattr(owner := sys.modules[module], name)
        setattr(owner, name, getattr(own, "args", [own])[0])

    ask(actor, put)
    try:
        yield
    finally:
        ask(actor, take)


@pytest.mark.parametrize("observation", [1, 0.5])
def test_an_add_that_one_shard_has_no_memory_for_leaves_nothing_on_the_other(fresh, observation):
    store = fresh(n_replay_epochs=1, max_replay_steps=2**17)
    store.add([Trajectory.from_arrays([t, t], [t], [1]) for t in (1, 2)], 1)
    long = Trajectory.from_arrays(np.full(2**17, observation), *np.ones((2, 2**17 - 1), int))
    before = everything(store)

    def refuse(*_):
        raise MemoryError

    with (
        patched(store._shards.actors[1], "rltask.store.columns.blocks", "zeros", refuse),
        pytest.raises(MemoryError),
    ):
        store.add([long, long], 2)
    assert (store.epochs, store.shard_steps) == ([1], [1, 1])
    assert_same(everything(store), before)
    store.add([long, long], 2)
    assert (store.epochs, store.shard_steps) == ([2], [1, 2**17 - 1])


def test_a_background_save_has_the_steps_of_its_start_and_the_shards_serve_on(fresh, tmp_path):
    (store := fresh(max_replay_steps=4)).add([episode(1, 2), episode(2, 2)])
    store.update_priorities(everything(store).keys, [1, 0, 0, 0])
    path, gate, actor = tmp_path / "task.pkl", str(tmp_path / "gate"), store._shards.actors[1]

    def gated(fsync, descriptor):
        while not os.path.exists(gate):
            time.sleep(0.01)
        fsync(descriptor)

    with patched(actor, "os", "fsync", gated):
        saving = store.save(path, wait=False)
        store.update_priorities(everything(store).keys, [0, 0, 0, 1])
        store.add(episode(3, 2))
        assert everything(store).actions.tolist() == [200, 201, 300, 301]
        assert (saving.done(), path.exists()) == (False, False)
        open(gate, "x").close()
        saving.result(60)
        saved = ReplayStore.load(path)
        assert numbers(saved.trajectories()) == [1, 2]
        assert set(next(saved.transitions(50, sampler=Prioritized())).actions) == {100}

        os.remove(gate)
        store.add(episode(4, 1), shard=1)
        files, saving = set(tmp_path.glob("task*")), store.save(path, wait=False)
        kill(actor)
        with pytest.raises(rltask.Error, match="shard 1 has died"):
            saving.result(60)
    assert files <= set(tmp_path.glob("task*"))
    assert numbers(ReplayStore.load(path).trajectories()) == [1, 2]
    with pytest.warns(ShardLost, match="is back from.*lost 1 steps"):
        saving = store.save(path, wait=False)
    store.save(tmp_path / "other.pkl")
    assert saving.done()
    assert everything(ReplayStore.load(path)).actions.tolist() == [201, 300, 301]
