import pickle
import sys

import gin
import gym
import gymnasium
import numpy as np
import pytest

import rltask
from rltask import compat
from rltask.compat.spaces import as_gym
from tests.compat.helpers import episode, plain
from tests.helpers import Counter, zero_policy


def outline(trajectories):
    return [(int(t.timesteps[0].observation[0]), len(t) - 1, t.done) for t in trajectories]


def test_episodes_go_on_across_epochs_up_to_the_time_limit():
    task = compat.RLTask(Counter(99), 1, max_steps=2, time_limit=5, n_replay_epochs=3)
    assert task.collect_trajectories(zero_policy, 3) == 5 / 3
    assert task.collect_trajectories(zero_policy, n_interactions=4, epoch_id=2) == 4 / 3
    assert [outline(own) for own in task.trajectories.values()] == [
        [(0, 2, False)],
        [(2, 2, False), (4, 1, True), (0, 2, False)],
        [(2, 2, False), (4, 1, True), (0, 1, False)],
    ]
    assert (task.n_trajectories(), task.n_interactions(), task.n_interactions([0])) == (6, 9, 2)
    assert not any(t.terminated for t in task.store.trajectories())


@pytest.mark.parametrize(("env", "start"), [(lambda: Counter(99), 2), (Counter(99), 0)])
def test_an_evaluation_stores_nothing_and_never_joins_two_episodes(env, start):
    task = compat.RLTask(env, 1, max_steps=2, time_limit=5)
    assert task.collect_trajectories(zero_policy, 2, only_eval=True, max_steps=9) == 5
    assert task.collect_trajectories(zero_policy, n_interactions=3, only_eval=True) == 1.5
    assert outline([task.play(zero_policy, 9, only_eval=True)]) == [(0, 5, False)]
    assert (list(task.trajectories), task.n_interactions()) == ([0], 0)
    assert outline([task.play(zero_policy)]) == [(start, 2, False)]


def test_a_collection_needs_a_budget_and_is_all_or_nothing():
    task, actions = compat.RLTask(Counter(), 0), iter([0] * 4)
    with pytest.raises(ValueError, match="both None"):
        task.collect_trajectories(zero_policy)
    with pytest.raises(StopIteration):
        task.collect_trajectories(lambda _: (next(actions), None), n_interactions=9)
    assert task.collect_trajectories(zero_policy, 0) == 0
    assert (dict(task.trajectories), outline([task.play(zero_policy)])) == ({}, [(0, 3, True)])


class Masking(Counter):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"control_mask": self.state[0] == 2, "discount_mask": 0, "other": object()}


def test_the_infos_masks_are_kept_through_a_save_and_a_path(tmp_path):
    task = compat.RLTask(Masking(), 1, gamma=0.5, n_replay_epochs=2)
    task.collect_trajectories(zero_policy, 2)
    task.save_to_file(tmp_path / "trajectories.pkl")
    loaded = compat.RLTask(Counter(), str(tmp_path), gamma=0.25)
    drawn = plain(next(loaded.trajectory_slice_stream()))
    assert drawn["env_info"] == {"control_mask": [0, 1, 0], "discount_mask": [0, 0, 0]}
    assert (drawn["return_"], len(loaded.trajectories[0])) == ([3, 2, 1], 3)
    assert len(loaded.load_initial_trajectories_from_path(tmp_path, start_epoch_to_load=1)) == 2


def test_the_store_follows_a_change_to_trajectories():
    task = compat.RLTask(Counter(), {0: [episode(1, 1)]}, n_replay_epochs=2)
    task.trajectories[0].append(episode(2, 2))
    task.trajectories[1] = [rltask.Trajectory.from_arrays([5, 6], [0], [1], truncated=True)]
    assert [(len(t), t.done) for e in (0, 1) for t in task.trajectories[e]] == [
        (2, 1),
        (3, 1),
        (2, 1),
    ]
    with pytest.raises(rltask.Error, match="3 is not a Trajectory"):
        task.trajectories[0].append(3)
    assert pickle.loads(pickle.dumps(task)).store.n_steps == 4


def test_gin_gives_what_the_caller_leaves_out():
    gin.parse_config(["RLTask.env = 'CartPole-v1'", "RLTask.gamma = 0.5", "RLTask.seed = 1"])
    gin.parse_config(["RLTask.initial_trajectories = 0", "short/RLTask.max_steps = 2"])
    with gin.config_scope("short"):
        task = compat.RLTask(gamma=0.99)
    assert (task.env_name, task.gamma, task.max_steps) == ("CartPole-v1", 0.99, 2)
    assert (compat.RLTask().gamma, task.store.n_steps) == (0.5, 0)
    assert "RLTask.env = 'CartPole-v1'" in gin.operative_config_str()


def test_an_unknown_argument_is_named_with_the_nearest():
    with pytest.raises(TypeError, match="no argument 'timelimit'. Did you mean 'time_limit'"):
        compat.RLTask(Counter(), timelimit=3)


def test_the_spaces_are_gyms():
    task = compat.RLTask("Pendulum-v1", max_steps=1)
    assert task.action_space == gym.spaces.Box(-2, 2, (1,))
    assert isinstance(task.observation_space, gym.spaces.Box)
    nested = [
        kinds.Dict(a=kinds.Tuple([kinds.Discrete(2, start=1), kinds.MultiDiscrete([2, 3])]))
        for kinds in (gymnasium.spaces, gym.spaces)
    ]
    assert as_gym(nested[0], 0) == nested[1]
    assert as_gym(nested[1], 0) is nested[1]


def test_only_the_spaces_need_gym(monkeypatch):
    monkeypatch.setitem(sys.modules, "gym", None)
    task = compat.RLTask("CartPole-v1")
    assert next(task.trajectory_batch_stream(2, max_slice_length=3)).done.dtype == np.dtype(bool)
    with pytest.raises(ImportError, match=r"\[gym\]"):
        task.action_space.sample()
