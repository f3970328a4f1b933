import os
import random
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import rltask
from rltask import Ragged, ReplayStore, Trajectory
from rltask.checkpoint.files import paths
from rltask.cli import main
from rltask.distributed import ShardedStore, ShardLost
from rltask.samplers import Keys, Passes, Prioritized, Uniform, Weighted
from tests.checkpoint.test_interrupts import on_alarm
from tests.helpers import Counter, assert_same, contents, episode, everything, numbers
from tests.real_ray.helpers import ask, kill


@pytest.fixture(scope="module")
def actors(nodes):
    with ShardedStore(2) as store:
        yield store


@pytest.fixture
def fresh(actors, tmp_path):
    """Gives an empty store with some settings, on actors that are running already."""

    def make(**options):
        ReplayStore(seed=0, **options).save(tmp_path / "empty.pkl", overwrite=True)
        actors.take_up(paths.resolve(tmp_path / "empty.pkl"))
        return actors

    return make


def without_keys(batch):
    return batch._replace(keys=None)


def uneven(store):
    """Shard 0 has ten steps, and shard 1 a hundred. A step's action is its number."""
    for start, stop in [(0, 10), (10, 40), (40, 110)]:
        steps = np.arange(start, stop + 1)
        made = Trajectory.from_arrays(steps, steps[:-1], np.ones(stop - start), terminated=True)
        store.add(made, shard=int(start > 0))
    return store


def assert_drawn_in_proportion(stream, odds):
    actions = np.concatenate([next(stream).actions.reshape(2000, -1)[:, 0] for _ in range(25)])
    counts = np.bincount(actions, minlength=len(odds))
    assert not counts[odds == 0].any()
    expected = odds / odds.sum() * len(actions)
    assert stats.chisquare(counts[odds > 0], expected[odds > 0]).pvalue > 1e-3
    # A row's shard says nothing of the next row's, so a large batch can be split.
    pairs = (actions < 10).reshape(-1, 2) @ [2, 1]
    if (table := np.bincount(pairs, minlength=4).reshape(2, 2)).all():
        assert stats.chi2_contingency(table).pvalue > 1e-3


def test_uniform_draws_are_uniform_over_shards_of_one_to_ten(fresh):
    store, steps = uneven(fresh()), np.arange(110)
    assert store.shard_steps == [10, 100]
    assert_drawn_in_proportion(store.transitions(2000), np.ones(110))
    starts = ~np.isin(steps, [8, 9, 38, 39, 108, 109])
    assert_drawn_in_proportion(store.slices(2000, 3), 1.0 * starts)
    by_trajectory = np.repeat([1 / 10, 1 / 30, 1 / 70], [10, 30, 70])
    assert_drawn_in_proportion(
        store.transitions(2000, sampler=Uniform("trajectory")), by_trajectory
    )
    assert_drawn_in_proportion(
        store.transitions(2000, sampler=Uniform(newest=104)), 1.0 * (steps >= 6)
    )


@pytest.mark.parametrize("factors", [(10, 1), (1, 10)])
def test_prioritized_draws_and_weights_are_those_of_one_store(fresh, factors):
    store = uneven(fresh())
    priorities = np.repeat(factors, [10, 100]) * (1 + np.arange(110) % 3.0)
    store.update_priorities(everything(store).keys, priorities)
    store.add(Trajectory.from_arrays([110, 111], [110], [1]), shard=factors.index(1))
    masses, sampler = np.append(priorities, 30) ** 0.7, Prioritized(0.7, 0.1)
    assert_drawn_in_proportion(stream := store.transitions(2000, sampler=sampler), masses)
    sampler.beta = 0.5
    batch = next(stream)
    assert batch.weights.dtype == np.float32
    np.testing.assert_allclose(batch.weights, (masses[batch.actions] / masses.min()) ** -0.5, 1e-6)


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


def test_discounts_fields_shapes_and_shares_are_those_of_one_store(fresh):
    stores = fresh(gamma=1), ReplayStore(gamma=1)
    for store in stores:
        store.add([episode(1, 2), episode(2, 3, discounts=[0.5, -1, 0.25]), episode(3, 1)])
    for share in (0, 1):
        options = {"sampler": Passes(shard=(share, 2)), "seed": 0, "n_step": 2}
        batches = [
            next(store.transitions((2, 2), fields=["rewards", "discounts"], **options))
            for store in stores
        ]
        assert_same(*map(without_keys, batches))
        assert (batches[0].mask.shape, batches[0].mask.sum()) == ((2, 2), 3)
    with pytest.raises(rltask.Error, match="Use a ReplayStore"):
        stores[0].transitions(1, sampler=Weighted(lambda items: items.steps))


def test_all_shards_have_one_schema_and_text_and_lists_are_merged(fresh):
    def made(n, reply, dtype):
        seen = {
            "say": f"s{n}",
            "ids": Ragged(range(n), [0.5] * n),
            "reply": reply,
            "x": dtype(n + 0.5),
        }
        (result := Trajectory(seen)).extend(n, None, 1, seen, terminated=True)
        return result

    stores = fresh(), ReplayStore()
    for store in stores:
        for arguments in [(2, None, int), (0, 1, int), (3, 1, float), (1, None, int)]:
            store.add(made(*arguments))
    assert stores[0].shard_steps == [2, 2]
    for size in (None, 4):
        batches = [
            next(s.slices(5, 2, sampler=Passes(shuffle=False), ragged_size=size)) for s in stores
        ]
        assert_same(*map(without_keys, batches))
    assert (batches[0].rewards.flags.writeable, batches[0].rewards.ctypes.data % 64) == (True, 0)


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


def test_a_stream_says_what_is_lacking_and_works_once_it_is_there(fresh):
    stream = (store := fresh()).slices(2, 4, min_length=4, epochs=[1])
    for steps, epoch, message in [
        (9, 0, "empty"),
        (2, 1, r"holds epochs \[0\]"),
        (4, 1, "min_length=4"),
    ]:
        with pytest.raises(rltask.NotEnoughData, match=message):
            next(stream)
        store.add(episode(steps, steps), epoch)
    assert next(stream).actions.tolist() == [[400, 401, 402, 403]] * 2


def test_passes_give_every_step_once_and_keys_stay_in_line(fresh):
    store = uneven(fresh())
    batches = list(store.transitions(64, sampler=Passes(2)))
    assert [int(batch.mask.sum()) for batch in batches] == [64, 46] * 2
    seen = np.concatenate([batch.actions[batch.mask > 0] for batch in batches[:2]]).tolist()
    assert sorted(seen) == list(range(110)) != seen
    keys = [*everything(store).keys[[50, 3]], [0, 0], [1, 255 << 24]]
    [batch] = store.transitions(5, sampler=Keys(keys))
    assert (batch.actions.tolist(), batch.mask.tolist()) == ([50, 3, 0, 0, 0], [1, 1, 0, 0, 0])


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


def test_a_sharded_stream_has_a_state_mixes_and_refuses_hindsight(fresh):
    store, local = uneven(fresh()), ReplayStore(seed=0)
    local.add(episode(9, 5))
    for sampler in (Uniform(), Passes(2), Keys(everything(store).keys)):
        first, second = (
            rltask.mix([store.transitions(40, sampler=sampler), local.transitions(4)])
            for _ in range(2)
        )
        batch = next(first)
        state, expected = first.get_state(), [next(first), next(first)]
        second.set_state(state)
        assert_same([next(second), next(second)], expected)
    first.update_priorities(batch.keys, 0)
    assert next(store.transitions(500, sampler=Prioritized())).actions.min() == 40
    with pytest.raises(ValueError, match="^goals=.*shards do not relabel"):
        store.transitions(1, goals=rltask.Hindsight(max))


def test_shards_keep_their_steps_compressed(nodes, tmp_path):
    frames = np.arange(3001, dtype=np.int32).repeat(512).reshape(3001, -1)
    with ShardedStore(1, compression="zstd") as store:
        store.add([Trajectory.from_arrays(frames, np.arange(3000), np.ones(3000))] * 2)
        store.save(tmp_path / "task.pkl")
        store.take_up(paths.resolve(tmp_path / "task.pkl"))
        batch = next(store.transitions(64))
    assert (batch.observations == frames[batch.actions]).all()
    assert 20 * sum(file.stat().st_size for file in tmp_path.iterdir()) < frames.nbytes
