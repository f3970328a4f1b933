import gin
import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import rltask
from rltask import RLTask, learners
from rltask.learners import PPO
from rltask.learners.distributions import Distribution, joint
from tests.helpers import Counter, everything

SMALL = {"hidden_sizes": [16], "rollout_length": 32, "batch_size": 64, "value_scale": 1}
KEY = jax.random.PRNGKey(0)


def test_each_key_has_its_log_probability_and_entropy_and_the_joint_is_their_sum():
    arm = spaces.Dict(grip=spaces.Box(0, 1, (), bool), gear=spaces.Discrete(2))
    distribution = Distribution(spaces.Dict(move=spaces.Discrete(3), arm=arm))
    inputs = {
        "move": np.log([0.2, 0.3, 0.5]),
        "arm": {"grip": np.log([1 / 3]), "gear": np.log([0.8, 0.2])},
    }
    action = {"move": np.array(2), "arm": {"grip": np.array(True), "gear": np.array(0)}}
    logs = distribution.log_probs(inputs, action)
    assert jax.tree_util.tree_leaves(logs) == pytest.approx(
        [-0.223144, -1.386294, -0.693147], abs=1e-5
    )
    assert joint(logs) == pytest.approx(-2.302585)
    greedy = distribution.mode(inputs)
    assert greedy == {"move": 2, "arm": {"grip": False, "gear": 0}}
    assert distribution.log_probs(inputs, greedy)["arm"]["grip"] == pytest.approx(np.log(0.75))
    entropies = [stats.entropy(p) for p in ([0.8, 0.2], [0.25, 0.75], [0.2, 0.3, 0.5])]
    assert jax.tree_util.tree_leaves(distribution.entropies(inputs)) == pytest.approx(entropies)


def test_a_clipped_action_has_the_probability_of_its_tail():
    distribution, inputs = (
        Distribution(spaces.Box(0, 4, (1,))),
        np.tile([0.5, np.log(0.5)], (9999, 1)),
    )
    normal, actions = stats.norm(3, 1), np.array([[0], [2.5], [4]])
    expected = [normal.logcdf(0), normal.logpdf(2.5), normal.logsf(4)]
    assert distribution.log_probs(inputs[:3], actions).tolist() == pytest.approx(expected, rel=1e-5)
    assert (distribution.sample(KEY, inputs) == 4).mean() == pytest.approx(normal.sf(4), abs=0.01)
    assert distribution.entropies(inputs[0]) == pytest.approx(normal.entropy())


class Match(gymnasium.Env):
    """One step, rewarded for each part of the action that matches what is shown."""

    observation_space = spaces.Discrete(2)

    def __init__(self):
        switches = spaces.Tuple([spaces.MultiBinary(1), spaces.MultiDiscrete([2, 3], start=[0, 5])])
        dial = spaces.Box(-0.1, 1.1, (1,), np.float64)
        self.action_space = spaces.Dict(
            pick=spaces.Discrete(2, start=1), dial=dial, switches=switches
        )

    def reset(self, *, seed=None, options=None):
        self.shown = seed % 2
        return self.shown, {}

    def step(self, action):
        assert action in self.action_space
        binary, (low, high) = action["switches"]
        parts = [action["pick"] - 1, action["dial"][0], binary[0], low, high - 5]
        return 0, -sum(abs(part - self.shown) for part in parts), True, False, {}


def test_it_learns_nested_actions_and_compiles_once():
    task = RLTask(Match, [], n_envs=4, seed=0)
    agent = PPO(task, learning_rate=0.01, rollouts_per_epoch=25, **SMALL)
    agent.train_epoch(1)
    greedy = [task.play(lambda t: agent.policy(t, greedy=True)) for _ in range(8)]
    assert {t[0].observation for t in greedy} == {0, 1}
    assert min(t.total_return for t in greedy) > -0.2
    assert len({float(task.play(agent.policy)[0].action["dial"][0]) for _ in range(9)}) > 2
    stored = everything(task.store)
    assert jax.tree_util.tree_structure(stored.extras["log_probs"]) == jax.tree_util.tree_structure(
        stored.actions
    )
    assert (agent._update._cache_size(), agent._evaluate._cache_size()) == (1, 1)


class Constant(Counter):
    def step(self, action):
        return np.zeros(1, np.float32), *super().step(action)[1:]


@pytest.mark.parametrize(
    ("length", "max_steps", "value"), [(1, None, 1), (99, 1, 2), (10**9, None, 2)]
)
def test_the_critic_bootstraps_at_time_limits_and_cuts_alone(length, max_steps, value):
    task = RLTask(lambda: Constant(length), [], gamma=0.5, max_steps=max_steps, n_envs=2, seed=0)
    PPO(task, learning_rate=0.02, rollouts_per_epoch=30, **SMALL).train_epoch(1)
    assert everything(task.store).extras["targets"] == pytest.approx(value, abs=0.1)


def test_a_run_resumes_and_repeats_an_unbroken_one_if_no_episode_was_open(tmp_path):
    gin.parse_config(
        [
            "RLTask.env = 'Pendulum-v1'",
            "RLTask.seed = 0",
            "RLTask.n_envs = 2",
            "RLTask.max_steps = 16",
        ]
        + [f"PPO.{name} = {value}" for name, value in (SMALL | {"rollouts_per_epoch": 2}).items()]
    )
    runs = [
        learners.train(tmp_path / name, learner=PPO, n_epochs=n)
        for name, n in zip("abb", (2, 1, 2), strict=True)
    ]
    for row in runs[0] + runs[2]:
        del row["seconds"]
    assert runs[0] == runs[2]


def test_an_action_space_that_it_cannot_use_is_named():
    env = Counter()
    env.action_space = spaces.Dict(say=spaces.Text(5))
    with pytest.raises(rltask.Error, match="actions have Text"):
        PPO(RLTask(env, []))


def test_a_store_that_cannot_hold_a_rollout_is_refused():
    with pytest.raises(rltask.Error, match="max_replay_steps=20, but one rollout needs 384"):
        PPO(RLTask(Counter, [], n_envs=3, max_replay_steps=20))
