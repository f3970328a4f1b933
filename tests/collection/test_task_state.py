"""What a task takes from a save, and what it refuses."""

import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

import rltask
from rltask import ReplayStore, RLTask, Stack, compat
from tests.checkpoint.test_trax import DATA
from tests.helpers import Counter, assert_same, episode, everything, numbers, zero_policy


@pytest.fixture
def path(tmp_path):
    return tmp_path / "task.pkl"


def collected(task, *epochs):
    for epoch in epochs:
        task.collect_trajectories(zero_policy, 1, epoch)
    return task


def resumed(path, env=Counter, **given):
    (task := RLTask(env, **given)).init_from_file(path)
    return task


@pytest.mark.parametrize(
    ("saved", "given", "epochs"),
    [
        ({"n_replay_epochs": 10}, {}, [1, 2, 3, 4, 5, 6]),
        ({"n_replay_epochs": None}, {}, [1, 2, 3, 4, 5, 6]),
        ({"max_replay_steps": 12}, {}, [3, 4, 5, 6]),
        ({"n_replay_epochs": 10}, {"n_replay_epochs": 1}, [6]),
        ({"n_replay_epochs": 3}, {"max_replay_steps": 99}, [3, 4, 5, 6]),
        ({"max_replay_steps": 9}, {"n_replay_epochs": 99}, [3, 4, 5, 6]),
    ],
)
def test_a_task_takes_up_the_saved_limits_unless_it_was_given_either(path, saved, given, epochs):
    collected(RLTask(Counter, [], **saved), 1, 2, 3, 4, 5).save_to_file(path)
    collected(resumed(path, **given), 6).save_to_file(path)
    assert ReplayStore.load(path).epochs == epochs


def test_a_limit_that_was_set_later_counts_as_given(path):
    collected(RLTask(Counter, [], n_replay_epochs=9), 1, 2).save_to_file(path)
    (task := compat.RLTask(Counter)).set_n_replay_epochs(2)
    task.init_from_file(path)
    task.collect_trajectories(zero_policy, 1, epoch_id=3)
    assert task.store.epochs == [2, 3]


@pytest.mark.parametrize(
    ("stack", "given", "seen"),
    [
        (Stack(3, axis=-1), {}, [[0, 0, 1]]),
        (Stack(3), {}, [[0], [0], [1]]),
        (Stack(3, axis=-1), {"num_stacked_frames": 1}, [1]),
        (None, {"num_stacked_frames": 2}, [[0, 1]]),
    ],
)
def test_a_task_takes_up_the_saved_stack_unless_it_was_given_one(path, stack, given, seen):
    ReplayStore(stack=stack).save(path)
    task, shown = resumed(path, **given), []
    task.collect_trajectories(lambda t: (shown.append(t.last_observation.tolist()) or 0, None), 1)
    task.collect_steps(lambda o, _: (shown.append(o[0].tolist()) or np.zeros(1, int), None), 2)
    assert shown[1] == shown[4] == everything(task.store).observations[1].tolist() == seen
    assert task.observation_space.shape == np.shape(seen)


def test_a_stack_of_zeros_shows_policies_what_batches_have(path):
    ReplayStore(stack=Stack(3, "zeros")).save(path)
    task, shown = resumed(path, "CartPole-v1", max_steps=2), []
    task.collect_steps(lambda o, _: (shown.append(o[0]) or np.zeros(1, int), None), 4)
    assert_same(np.array(shown), everything(task.store).observations)


def test_a_task_takes_up_the_saved_info_keys(path):
    collected(RLTask("FrozenLake-v1", [], info_keys=["prob"], n_replay_epochs=9), 1).save_to_file(
        path
    )
    assert collected(resumed(path, "FrozenLake-v1"), 2).trajectories[2][0].extras["prob"].all()


@pytest.mark.parametrize(
    "way",
    [
        lambda task, path: task.store.save(path),
        lambda task, path: task.save_to_file(path) or ReplayStore.load(path).save(path),
        lambda task, path: pickle.loads(pickle.dumps(task.store)).save(path),
        lambda task, path: pickle.loads(pickle.dumps(task)).store.save(path),
    ],
)
def test_every_save_of_a_tasks_store_keeps_its_counters_and_limits(path, way):
    way(collected(RLTask(Counter, [], max_steps=2, time_limit=9, seed=7), 1, 2), path)
    task = resumed(path)
    assert (task.n_interactions(), task.max_steps, task.time_limit, task.seed) == (3, 2, 9, 7)


def demonstrations(kind, path):
    store, given = ReplayStore(), [rltask.play(Counter, zero_policy)]
    store.add(given)
    store.save(path.with_name("given.pkl"))
    return {"list": given, "dict": {0: given}, "store": store, "path": path.with_name("given.pkl")}[
        kind
    ]


@pytest.mark.parametrize("kind", ["list", "dict", "store", "path"])
def test_given_trajectories_stay_also_after_a_resume(path, kind):
    task = collected(RLTask(Counter, demonstrations(kind, path)), 1, 2)
    task.save_to_file(path)
    for each in (task, resumed(path), pickle.loads(pickle.dumps(task))):
        each.collect_steps(lambda *_: (np.zeros(1, int), None), 3, epoch_id=3)
        assert collected(each, 4).store.epochs == [0, 4]
    (store := ReplayStore.load(path)).add(task.trajectories[4], 9)
    assert store.epochs == [0, 9]


@pytest.mark.parametrize("limit", [{"n_replay_epochs": 1}, {"max_replay_steps": 3}])
def test_given_trajectories_go_by_a_given_limit_and_random_ones_by_any(path, limit):
    given = demonstrations("list", path)
    RLTask(Counter, given).save_to_file(path)
    (told_later := RLTask(Counter, given)).set_n_replay_epochs(1)
    tasks = RLTask(Counter, given, **limit), resumed(path, **limit), told_later, RLTask(Counter, 2)
    assert [collected(task, 1).store.epochs for task in tasks] == [[1]] * 4


def test_an_epoch_that_takes_a_removed_ones_id_is_not_kept(path):
    task = RLTask(Counter, demonstrations("list", path))
    task.remove_epoch(0)
    assert collected(task, 0, 1).store.epochs == [1]


def test_what_trax_saved_stays_unless_a_limit_is_given():
    path = DATA / "t141_cartpole/trajectories.pkl"
    tasks = resumed(path, "CartPole-v1"), resumed(path, "CartPole-v1", n_replay_epochs=2)
    assert [collected(task, 3, 4).store.epochs for task in tasks] == [[0, 1, 2, 4], [3, 4]]


def wider():
    (env := Counter()).action_space = gymnasium.spaces.Discrete(3)
    return env


def normalized(env="CartPole-v1"):
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(gymnasium.make(env)))


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        ("FrozenLake-v1", "CliffWalking-v1"),
        ("MountainCar-v0", "MountainCarContinuous-v0"),
        ("FrozenLake-v1", lambda: gymnasium.make("FrozenLake-v1", map_name="8x8")),
        (Counter, wider),
        (normalized, "CartPole-v1"),
        ("CartPole-v1", normalized),
    ],
)
def test_a_save_of_another_environment_is_refused(path, saved, other):
    RLTask(saved, max_steps=3).save_to_file(path)
    task = RLTask(other, [episode(9, 1)])
    with pytest.raises(ValueError, match="task.pkl was saved.*initial_trajectories"):
        task.init_from_file(path)
    assert (numbers(task.store.trajectories()), task.max_steps) == ([9], None)
    assert RLTask(other, path).store.n_steps


@pytest.mark.parametrize(
    "same", ["gymnasium.envs:CartPole-v1", lambda: gymnasium.make("CartPole-v1").unwrapped]
)
def test_the_same_environment_by_another_name_is_not(path, same):
    RLTask("CartPole-v1", 2, num_stacked_frames=2).save_to_file(path)
    assert resumed(path, same, num_stacked_frames=3).n_trajectories([0]) == 2


def test_a_save_of_the_last_release_is_compared_by_its_id():
    path = DATA.parent / "release_0.1.0/trained/AWR/task.pkl"
    assert resumed(path, "gymnasium.envs:CartPole-v1").store.epochs == [1, 2]
    with pytest.raises(ValueError, match="'CartPole-v1'.*'Acrobot-v1'.*initial_trajectories"):
        resumed(path, "Acrobot-v1")


def in_vector(kind):
    return lambda: kind([normalized] * 2)


NORMALIZED = {
    "one": (normalized, {}),
    "several": (normalized, {"n_envs": 2}),
    "sync": (in_vector(gymnasium.vector.SyncVectorEnv), {}),
    "async": (in_vector(gymnasium.vector.AsyncVectorEnv), {}),
    "around": (
        lambda: wrappers.vector.NormalizeObservation(gymnasium.make_vec("CartPole-v1", 2)),
        {},
    ),
}


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("kind", NORMALIZED)
def test_normalising_statistics_are_saved_and_play_has_them_frozen(path, kind):
    make, options = NORMALIZED[kind]

    def collect(task):
        task.collect_steps(lambda seen, _: ((seen[:, 2] > 0) * 1, None), 400, 1)
        return task

    def played(task):
        return task.play(zero_policy).to_np().observations

    task = collect(RLTask(make, [], seed=0, **options))
    before = task._player.normalizers.read()
    task.save_to_file(path)
    other, ours = resumed(path, make, **options), played(task)
    assert_same(played(other), ours)
    assert_same(task._player.normalizers.read(), before)
    assert_same(other._player.normalizers.read(), before)
    # CartPole moves its cart by 0.02 of its velocity. That holds only under frozen statistics.
    mean, variance, count = before["obs_rms"][0]
    raw = ours * np.sqrt(variance + 1e-8) + mean
    np.testing.assert_allclose(np.diff(raw[:, 0]), 0.02 * raw[:-1, 1], atol=1e-5)
    assert collect(other)._player.normalizers.read()["obs_rms"][0][2] > count + 150
    for each in (task, other):
        each.close()
    task.save_to_file(path)


def test_play_in_the_tasks_own_environment_teaches_its_wrappers_nothing():
    task = collected(RLTask(normalized(), [], seed=0), 1)
    before = task._player.normalizers.read()
    task.play(zero_policy)
    assert_same(task._player.normalizers.read(), before)
    assert collected(task, 2).env.env.obs_rms.count > before["obs_rms"][0][2]
