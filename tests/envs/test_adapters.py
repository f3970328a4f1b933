"""Every environment API gives the same trajectories."""

import dm_env
import gym
import gymnasium
import numpy as np
import pytest
from dm_env import specs

import rltask
from tests.helpers import Counter, assert_same, contents, zero_policy

LIMIT = 5


class FourValues:
    """Old gym's API, with no base class and no spaces."""

    def __init__(self, length):
        self.inner, self.seeds = Counter(length), []

    def seed(self, seed):
        self.seeds.append(seed)

    def reset(self):
        return self.inner.reset()[0]

    def step(self, action):
        observation, reward, done, _, _ = self.inner.step(action)
        if observation[0] == LIMIT:
            return observation, reward, True, {"TimeLimit.truncated": not done}
        return observation, reward, done, None


class FiveValues(FourValues):
    def reset(self):
        return self.inner.reset()

    def step(self, action):
        observation, reward, done, _, info = self.inner.step(action)
        return observation, reward, done, observation[0] == LIMIT, info


class Gym26(gym.Env):
    def __init__(self, length):
        inner = Counter(length)
        self.reset, self.step = inner.reset, inner.step


class Dm(dm_env.Environment):
    def __init__(self, length):
        self.inner = Counter(length)

    def reset(self):
        return dm_env.restart(self.inner.reset()[0])

    def step(self, action):
        observation, reward, done, _, _ = self.inner.step(action)
        if done:
            return dm_env.termination(reward, observation)
        make = dm_env.truncation if observation[0] == LIMIT else dm_env.transition
        return make(reward, observation)

    def observation_spec(self):
        return specs.Array((1,), np.float32)

    def action_spec(self):
        return {"gear": specs.DiscreteArray(3), "push": specs.BoundedArray((2,), float, -1, [1, 2])}


APIS = {
    "gymnasium": lambda n: gymnasium.wrappers.TimeLimit(Counter(n), LIMIT),
    "gym 0.26": lambda n: gym.wrappers.TimeLimit(Gym26(n), LIMIT),
    "four values": FourValues,
    "five values": FiveValues,
    "dm_env": Dm,
}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("length", "max_steps", "steps", "terminated"),
    [
        (3, None, 3, True),
        (9, None, 5, False),
        (5, None, 5, True),
        (9, 2, 2, False),
        (3, 3, 3, True),
    ],
)
def test_a_time_limit_is_told_from_a_terminal_state(api, length, max_steps, steps, terminated):
    task = rltask.RLTask(APIS[api](length), [], dm_suite=api == "dm_env", max_steps=max_steps)
    assert task.collect_trajectories(zero_policy, 2) == steps
    for trajectory in task.trajectories[1]:
        assert trajectory.to_np().observations.ravel().tolist() == list(range(steps + 1))
        assert (trajectory.terminated, trajectory.truncated) == (terminated, not terminated)


def test_dm_env_is_recognised_and_its_specs_become_spaces():
    task = rltask.RLTask(Dm(9), 3)
    assert task.observation_space.shape == (1,)
    assert task.action_space["gear"].n == 3
    assert task.action_space["push"].high.tolist() == [1, 2]
    assert task.trajectories[0][0].truncated
    assert task.trajectories[0][0].to_np().actions["push"].shape == (LIMIT, 2)


def test_dm_suite_on_another_api_is_refused():
    with pytest.raises(rltask.Error, match="dm_suite=False"):
        rltask.play(Counter(), zero_policy, dm_suite=True)


def test_old_gym_is_seeded_through_its_seed_method():
    seeds = []
    for _ in range(2):
        task = rltask.RLTask(FourValues(2), [], seed=4)
        task.collect_trajectories(zero_policy, 2)
        seeds.append(task.env.seeds)
    assert seeds[0] == seeds[1]
    assert len(set(seeds[0])) == 2


def test_an_old_observation_that_looks_like_a_pair_with_info_stays_whole():
    class Pair:
        part = gym.spaces.Discrete(9)
        observation_space = gym.spaces.Tuple([part, gym.spaces.Dict({"x": part})])

        def reset(self):
            return 1, {"x": 2}

        def step(self, action):
            return (3, {"x": 4}), 0, True, {}

    observations = rltask.play(Pair(), zero_policy).to_np().observations
    assert_same(observations, (np.array([1, 3]), {"x": np.array([2, 4])}))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"])
@pytest.mark.parametrize("library", ["gymnasium", "gym"])
def test_real_environments_repeat_with_a_seed(library, env_id):
    def held(seed):
        env = env_id if library == "gymnasium" else gym.make(env_id, disable_env_checker=True)
        return contents(rltask.RLTask(env, 5, seed=seed).store)

    assert_same(held(1), held(1))
    with pytest.raises(AssertionError):
        assert_same(held(1), held(2))


def test_a_step_of_another_form_is_explained():
    env = Counter()
    env.step = lambda action: (0, 1)
    with pytest.raises(rltask.Error, match=r"step returned \(0, 1\)"):
        rltask.play(env, zero_policy)
