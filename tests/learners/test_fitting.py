"""Learners beside data and spaces that are out of the ordinary."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import rltask
from rltask import RLTask, Trajectory, learners
from tests.envs.test_dtypes import PIXELS, SCALED, Film

AWR = {"steps_per_epoch": 4, "updates_per_epoch": 1, "slice_length": 2, "hidden_sizes": ()}
PPO = {"rollout_length": 4, "rollouts_per_epoch": 1, "passes": 1, "hidden_sizes": ()}


def given(observation, action):
    return [Trajectory.from_arrays([observation] * 2, [action], [0])]


@pytest.mark.parametrize(
    ("space", "real", "data", "message"),
    [
        (None, PIXELS, given(PIXELS, 2), r"actions has the value 2, which is not in Discrete\(2\)"),
        (None, PIXELS, given(PIXELS, 0.5), "actions has the value 0.5"),
        (None, PIXELS, given(PIXELS, [1]), r"actions has the shape \(1,\)"),
        (None, PIXELS, given(SCALED, 0), "value 0.784314.*pixels from 0 to 255"),
        (Box(0, 255, (2,)), np.float32(PIXELS), given(PIXELS, 0), "uint8 is divided by 255"),
        (Box(0, 1, (2,)), SCALED, given([np.nan, 0], 0), "observations has the value nan"),
        (Box(0, 1, (2,)), SCALED, given(np.float32(PIXELS), 0), "observations has the value 200"),
        (Discrete(3, start=1), 1, given(0, 0), "observations has the value 0"),
    ],
)
def test_given_data_that_does_not_fit_the_spaces_is_refused(space, real, data, message):
    task = RLTask(Film(real, real, space=space), data)
    with pytest.raises(rltask.Error, match=message):
        learners.AWR(task, **AWR | {"steps_per_epoch": 0})


@pytest.mark.parametrize("name", ["AWR", "DQN", "PPO"])
def test_so_is_what_the_environment_gives_later(name):
    env = Film(1, 2, 2, space=Discrete(2, start=1))
    options = {"AWR": AWR, "PPO": PPO, "DQN": {"learning_starts": 0, "steps_per_update": 4}}[name]
    agent = getattr(learners, name)(RLTask(env), **options)
    env.frames = 1, 3, 2
    with pytest.raises(rltask.Error, match="observations has the value 3"):
        agent.train_epoch(1)


def test_pixels_are_divided_whatever_dtype_they_were_saved_in():
    states = []
    for frame in (PIXELS, np.float64(PIXELS)):
        task = RLTask(Film(PIXELS, PIXELS), given(frame, 0), seed=0)
        agent = learners.AWR(task, **AWR | {"steps_per_epoch": 0, "evaluation_episodes": 0})
        states.append(agent.train_epoch(1)[1])
    assert states[0] == pytest.approx(states[1])


LARGEST = np.finfo(np.float32).max


@pytest.mark.parametrize("name", ["AWR", "PPO"])
@pytest.mark.parametrize(
    "space",
    [
        gymnasium.spaces.Box(
            np.array([-LARGEST, -1e300, 0, 0.1]),
            np.array([LARGEST, 1e300, LARGEST, 0.1000001]),
            dtype=np.float64,
        ),
        Box(-LARGEST, LARGEST, (4,)),
        Box(-1, 1, (4,), np.float16),
    ],
    ids=lambda space: space.dtype.name,
)
def test_every_action_is_finite_and_in_its_space(name, space):
    env = Film(PIXELS, PIXELS, PIXELS)
    env.action_space = space
    task = RLTask(env, given(PIXELS, np.float32([0, 0, 0, 0.1])))
    agent = getattr(learners, name)(task, **{"AWR": AWR, "PPO": PPO}[name])
    env.actions.clear()
    assert np.isfinite([*agent.train_epoch(1)[1].values()]).all()
    assert all(space.contains(action) and abs(action).max() < 10 for action in env.actions)


class Bandit(Film):
    def step(self, action):
        return PIXELS, float(action), True, False, {}


@pytest.mark.parametrize("name", ["AWR", "PPO"])
def test_the_actor_learns_from_batches_of_one_step(name):
    task, options = RLTask(Bandit(PIXELS), seed=0), {"batch_size": 1, "learning_rate": 0.03}
    options = {
        "AWR": AWR | options | {"steps_per_epoch": 20, "updates_per_epoch": 20, "temperature": 0.3},
        "PPO": PPO | options | {"rollout_length": 20, "value_scale": 1},
    }[name]
    agent = getattr(learners, name)(task, **options)
    for epoch in range(1, 7):
        agent.train_epoch(epoch)
    assert jax.nn.softmax(agent.policy(Trajectory(PIXELS))[1])[1] > 0.8
