import os
import random
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rltask
from rltask import ReplayStore, Trajectory
from rltask.checkpoint.files import paths
from rltask.cli import main
from rltask.distributed import ShardedStore, ShardLost
from rltask.samplers import Keys, Prioritized
from tests.checkpoint.test_interrupts import on_alarm
from tests.helpers import Counter, assert_same, contents, episode, everything, numbers
from tests.real_ray.helpers import ask, kill


def without_keys(batch):
    return batch._replace(keys=None)


def uneven(store):
    """Shard 0 has ten steps, and shard 1 a hundred. A step's action is its number."""
    for start, stop in [(0, 10), (10, 40), (40, 110)]:
        steps = np.arange(start, stop + 1)
        made = Trajectory.from_arrays(steps, steps[:-1], np.ones(stop - start), terminated=True)
        store.add(made, shard=int(start > 0))
    return store


CHANGES = st.tuples(
    st.sampled_from("aaar"), st.integers(0, 5), st.lists(st.integers(1, 6), min_size=1, max_size=3)
)


@settings(max_examples=40)
@given(st.lists(CHANGES, max_size=8), st.sampled_from([None, 2]), st.sampled_from([None, 9]))
def test_it_holds_what_one_store_does_and_saves_as_one(fresh, tmp_path, changes, keep, cap):
    options = {"n_replay_epochs": keep, "max_replay_steps": cap, "stack": 2, "gamma": 0.5}
    stores = fresh(**options), ReplayStore(**options)
    for at, (change, epoch, lengths) in enumerate([*changes, ("a", None, [3])]):
        more = {"dist_inputs": np.ones(lengths[0])} if epoch == 4 else {}
        made = [
            episode(4 * at + i, n, terminated=n % 2, **{} if i else more)
            for i, n in enumerate(lengths)
        ]
        is_refused = []
        for store in stores:
            try:
                store.add(made, epoch) if change == "a" else store.remove_epoch(epoch)
            except rltask.Error as error:
                is_refused.append("keeps none that old" in str(error))
        assert is_refused in ([], [True, True])
    assert_same(*((store.epochs, store.n_steps, store.nbytes) for store in stores))
    for epochs in (None, [-1, 3]):
        assert_same(*(without_keys(everything(store, n_step=2, epochs=epochs)) for store in stores))
    stores[0].save(tmp_path / "task.pkl")
    assert_same(contents(ReplayStore.load(tmp_path / "task.pkl")), contents(stores[1]))


def test_what_one_store_would_refuse_changes_no_shard(fresh):
    (store := fresh()).add(Trajectory.from_arrays([2**60 + 1, 0], [0], [1]))
    before = everything(store)
    for bad in ([0.5, 1.5], [[0], [1]]):
        with pytest.raises(rltask.Error, match="observations"):
            store.add(
                [Trajectory.from_arrays([1, 2], [0], [1]), Trajectory.from_arrays(bad, [0], [1])]
            )
    with pytest.raises(rltask.Error, match=r"priorities\[0\]=nan"):
        store.update_priorities(before.keys, [np.nan])
    assert_same(everything(store), before)


def test_a_save_draws_the_same_next_batch_and_loads_on_any_number_of_shards(fresh, tmp_path):
    store, path = uneven(fresh(gamma=0.5, max_replay_steps=200)), tmp_path / "run/task.pkl"
    store.metadata["step"] = 7
    store.update_priorities(everything(store).keys, 1.0 + np.arange(110))
    store.save(path, compression="zstd")
    before, plain = set(os.listdir(path.parent)), ReplayStore.load(path)
    with ShardedStore.load(path) as same, ShardedStore.load(path, 3) as other:
        assert_same(*(next(s.slices(9, 2, sampler=Prioritized())) for s in (same, store)))
        assert (same.shard_steps, other.shard_steps) == ([10, 100], [10, 30, 70])
        for loaded in (other, plain):
            assert_same(*(without_keys(everything(s, n_step=2)) for s in (loaded, store)))
            batch = next(loaded.transitions(50, sampler=Prioritized(1, 1)))
            np.testing.assert_allclose(batch.weights, 1 / (1 + batch.actions), 1e-6)
            loaded.add(Trajectory.from_arrays(np.arange(101), np.arange(100), np.ones(100)), 1)
            assert (loaded.metadata, loaded.n_steps) == ({"step": 7}, 200)
        same.add(Trajectory.from_arrays([1, 2], [0], [1]), 1)
        same.save(path, compression="zstd")
        [new] = (name for name in set(os.listdir(path.parent)) ^ before if "epoch" in name)
        assert new.startswith("task_shard0_epoch1.")
        other.save(path, overwrite=True)
    assert main(["verify", str(path)]) == 0
    plain.save(path)
    assert not list(path.parent.glob("*shard*"))
    [aside] = path.parent.glob("*replaced*/task.pkl")
    assert ReplayStore.load(aside).n_steps == 200


def test_a_shard_that_cannot_write_leaves_the_last_save(fresh, tmp_path):
    (store := fresh()).add([episode(1, 2), episode(2, 2)])
    store.save(path := tmp_path / "task.pkl")
    store.add([episode(3, 2), episode(4, 2)])
    actor = store._shards.actors[1]
    ask(
        actor,
        lambda: setattr(os, "saved", os.fsync) or setattr(os, "fsync", lambda _: os.close(-1)),
    )
    with pytest.raises(rltask.Error, match="Cannot save"):
        store.save(path)
    ask(actor, lambda: setattr(os, "fsync", os.saved))
    assert len(list(tmp_path.glob("task*"))) == 3
    assert numbers(ReplayStore.load(path).trajectories()) == [1, 2]
    store.save(path)
    assert len(list(tmp_path.glob("task*"))) == 5


def test_a_killed_shard_comes_back_from_its_save_and_says_what_it_lost(fresh, tmp_path):
    store = fresh(n_replay_epochs=2)
    for number, epoch in enumerate([0, 0, 1, 1, None, 2, 2]):
        store.save(tmp_path / "task.pkl") if epoch is None else store.add(episode(number, 2), epoch)
    stream, lost_keys = store.transitions(200), everything(store).keys[-2:]
    kill(store._shards.actors[1])
    with pytest.warns(ShardLost, match="Shard 1 died, and is back from.*lost 2 steps in 1 traj"):
        assert set(next(stream).actions // 100) == {2, 3, 5}
    kill(store._shards.actors[1])
    with pytest.warns(ShardLost, match="lost 0 steps"):
        store.add(episode(7, 2), 2)
    assert (store.shard_steps, [loss.n_steps for loss in store.losses[-2:]]) == ([4, 4], [2, 0])
    assert not next(store.transitions(2, sampler=Keys(lost_keys))).mask.any()

    for part in tmp_path.glob("task_shard0*"):
        part.unlink()
    kill(store._shards.actors[0])
    with pytest.warns(ShardLost, match="Shard 0.*is empty.*missing.*lost 4 steps"):
        store.save(tmp_path / "task.pkl")
    assert numbers(ReplayStore.load(tmp_path / "task.pkl").trajectories()) == [3, 7]


def test_a_save_from_a_handler_in_mid_add_has_all_of_it_or_none(fresh, tmp_path):
    store, path, chance, sizes = fresh(), tmp_path / "task.pkl", random.Random(0), []

    def handle(*_):
        store.save(path)
        sizes.append(len(ReplayStore.load(path).trajectories()))
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 5e-3) * (len(sizes) < 60))

    with on_alarm(handle):
        signal.setitimer(signal.ITIMER_REAL, 1e-3)
        while len(sizes) < 60:
            store.add([episode(1, 2), episode(2, 2)])
    store.save(path)
    assert ({size % 2 for size in sizes}, ReplayStore.load(path).n_steps) == ({0}, store.n_steps)


def test_a_tasks_counters_and_given_epochs_survive_shards(tmp_path):
    task = rltask.RLTask(Counter(), [episode(1, 2)], max_steps=5)
    task.save_to_file(path := tmp_path / "task.pkl")
    with ShardedStore.load(path, 2) as store:
        for epoch in (1, 2):
            store.add(episode(1 + epoch, 2), epoch)
        assert (store.epochs, store.n_steps) == ([0, 2], 4)
        store.save(path)
    (task := rltask.RLTask(Counter())).init_from_file(path)
    task.store.add(episode(9, 2), 3)
    assert (task.max_steps, numbers(task.store.trajectories())) == (5, [1, 9])
    assert not list(tmp_path.glob("*replaced*"))


def test_shards_keep_their_steps_compressed(nodes, tmp_path):
    frames = np.arange(3001, dtype=np.int32).repeat(512).reshape(3001, -1)
    with ShardedStore(1, compression="zstd") as store:
        store.add([Trajectory.from_arrays(frames, np.arange(3000), np.ones(3000))] * 2)
        store.save(tmp_path / "task.pkl")
        store.take_up(paths.resolve(tmp_path / "task.pkl"))
        batch = next(store.transitions(64))
        assert store.memory_usage()["observations"] < frames.nbytes / 2
    with ShardedStore.load(tmp_path / "task.pkl", compression=False) as plain:
        assert (store.compression, plain.compression) == ("zstd", None)
        assert plain.memory_usage()["observations"] >= 2 * frames.nbytes
    assert (batch.observations == frames[batch.actions]).all()
    assert 20 * sum(file.stat().st_size for file in tmp_path.iterdir()) < frames.nbytes
