import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rltask
from rltask.learners import AWR, networks
from tests.helpers import Counter

SMALL = {"hidden_sizes": [16], "steps_per_epoch": 100, "updates_per_epoch": 100}


class Constant(Counter):
    def step(self, action):
        return np.zeros(1, np.float32), *super().step(action)[1:]


@pytest.mark.parametrize(("length", "value"), [(1, 1), (99, 2)])
def test_the_critic_does_not_take_a_time_limit_for_a_terminal_state(length, value):
    task = rltask.RLTask(Constant(length), gamma=0.5, max_steps=1, seed=0)
    learner = AWR(task, **SMALL | {"updates_per_epoch": 400}, learning_rate=0.02, slice_length=2)
    learner.train_epoch(1)
    output = networks.mlp(learner.state.params["critic"], jnp.zeros(1))
    assert output[0] * learner.state.value_scale == pytest.approx(value, abs=0.05)


class Guess(gymnasium.Env):
    """One step, rewarded for how near the action is to the target that is shown."""

    observation_space = gymnasium.spaces.Dict(target=gymnasium.spaces.Discrete(2, start=5))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = 5 + self.np_random.integers(2)
        return {"target": self.target}, {}

    def step(self, action):
        assert action in self.action_space
        return {"target": self.target}, -np.abs(action - self.target).sum(), True, False, {}


@pytest.mark.parametrize(
    "space", [gymnasium.spaces.Discrete(4, start=4), gymnasium.spaces.Box(3, 7, (1,))], ids=str
)
def test_it_learns_and_compiles_each_step_once(space, caplog):
    task = rltask.RLTask(Guess(space), 20, seed=0)
    learner = AWR(task, **SMALL, learning_rate=0.01, batch_size=64, slice_length=1, action_std=0.1)
    with jax.log_compiles():
        means = [np.mean(learner.train_epoch(epoch)[0]) for epoch in range(1, 9)]
    assert means[0] < -0.45
    assert means[-1] > -0.25
    compiled = [r.getMessage() for r in caplog.records if r.getMessage().startswith("Compiling")]
    assert [sum(name in line for line in compiled) for name in ("_update", "(act)")] == [1, 1]


def test_it_acts_and_learns_on_converted_observations():
    def convert(step):
        return (step.observation, np.ones(2)), step.action, None, step.reward, None

    learner = AWR(rltask.RLTask(Counter(), timestep_to_np=convert), **SMALL, slice_length=3)
    assert learner.train_epoch(1)[0] == [3] * 34
    assert learner.state.params["actor"][0][0].shape == (3, 16)


def test_an_action_space_that_it_cannot_learn_is_named():
    env = Counter()
    env.action_space = gymnasium.spaces.MultiBinary(2)
    with pytest.raises(rltask.Error, match="MultiBinary.*Discrete or a float Box"):
        AWR(rltask.RLTask(env))
