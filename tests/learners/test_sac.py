import gin
import gymnasium
import jax
import numpy as np
import pytest
from scipy import stats

import rltask
from rltask import RLTask, Trajectory, learners
from rltask.learners import SAC, fitting
from tests.learners.helpers import assert_resumes_exactly


class Line(gymnasium.Env):
    """A point that is to reach a goal within five steps. Its actions' box is off centre."""

    def __init__(self):
        space = gymnasium.spaces.Box(-99, 99, (1,))
        self.observation_space = gymnasium.spaces.Dict(achieved_goal=space, desired_goal=space)
        self.action_space = gymnasium.spaces.Box(0, 4, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = np.float32(self.np_random.uniform(-2, 2, (2, 1)))
        return {"achieved_goal": self.at, "desired_goal": self.goal}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.at = self.at + action - 2
        given = self.at, self.goal, {}
        seen = {"achieved_goal": self.at, "desired_goal": self.goal.copy()}
        return seen, float(self.compute_reward(*given)), self.compute_terminated(*given), False, {}

    def compute_reward(self, achieved, desired, info):
        return (abs(achieved - desired)[..., 0] < 0.2) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return bool(abs(achieved - desired).max() < 0.2)


gymnasium.register("Line-v0", Line, max_episode_steps=5)


def mlp(layers, x, normalize=False):
    for weights, biases in layers[:-1]:
        x = x @ weights + biases
        x = np.maximum((x - x.mean()) / np.sqrt(x.var() + 1e-5) if normalize else x, 0)
    return x @ layers[-1][0] + layers[-1][1]


def test_the_losses_are_those_of_a_loop_over_rows():
    task, generator = RLTask("Line-v0", 9, gamma=0.9, seed=0), np.random.default_rng(0)
    options = {"layer_norm": True, "cloning_weight": 3, "batch_size": 16, "n_step": 2}
    agent = SAC(task, hidden_sizes=[8], demonstrations=task.store, **options)
    agent._experience.begin(1)
    params, targets, _ = jax.tree_util.tree_map(
        lambda x: np.float32(generator.normal(0, 0.3, np.shape(x))), agent.state
    )
    batch = jax.tree_util.tree_map(lambda x: x[0], agent._experience.draw(0))
    batch = batch._replace(weights=np.float32(generator.random(16)))
    noise = np.float32(generator.normal(size=(2, 16, 1)))
    _, (errors, metrics) = jax.jit(agent._loss)(params, targets, batch, noise)

    def drawn(x, noise):
        mean, raw = np.float64(mlp(params["actor"], x))
        std = np.exp(2) / (1 + np.exp(2 - raw))
        unit = np.tanh(z := mean + std * noise[0])
        return unit, stats.norm.logpdf(z, mean, std) - np.log(1 - unit**2)

    def q(critics, x, unit):
        return np.array([mlp(critic, np.append(x, unit), True)[0] for critic in critics])

    temperature, rows = np.exp(params["log_temperature"]), []
    for i, taken in enumerate(batch.actions[:, 0] / 2 - 1):
        x, after = (
            np.append(seen["achieved_goal"][i], seen["desired_goal"][i])
            for seen in (batch.observations, batch.next_observations)
        )
        unit, log_prob = drawn(after, noise[0, i])
        later = min(q(targets, after, unit)) - temperature * log_prob
        own = batch.rewards[i] + batch.discounts[i] * later - q(params["critics"], x, taken)
        unit, log_prob = drawn(x, noise[1, i])
        value, distance = min(q(params["critics"], x, unit)), (drawn(x, [0])[0] - taken) ** 2
        rows.append(
            [abs(own).mean(), batch.weights[i] * np.mean(own**2), value, log_prob, distance]
        )
    sizes, squares, values, log_probs, distances = np.transpose(rows)
    actor = (
        np.mean(temperature * log_probs - values) + 3 * abs(values).mean() * distances[1::2].mean()
    )
    np.testing.assert_allclose(errors, sizes, rtol=1e-3)
    expected = [actor, squares.mean(), values.mean(), -log_probs.mean(), temperature]
    np.testing.assert_allclose(metrics, expected, rtol=1e-3)


def test_offline_it_learns_the_value_and_clones_the_action():
    seen = dict.fromkeys(["achieved_goal", "desired_goal"], np.ones((2, 1), np.float32))
    given = Trajectory.from_arrays(seen, np.float32([[3]]), [1.0], truncated=True)
    task = RLTask("Line-v0", [given], gamma=0.5, seed=0)
    options = {"hidden_sizes": [], "batch_size": 16, "learning_rate": 0.01, "tau": 0.1}
    options |= {"steps_per_epoch": 0, "evaluation_episodes": 2, "initial_temperature": 1e-9}
    agent = SAC(task, cloning_weight=100, updates_per_epoch=500, **options)
    returns, metrics = [agent.train_epoch(epoch) for epoch in (1, 2)][-1]
    assert (len(returns), task.n_interactions(), task.store.n_steps) == (2, 0, 1)
    assert metrics["temperature"] < 1e-9 or metrics["entropy"] < -1
    assert metrics["critic_loss"] < 0.05
    assert agent.policy(given, greedy=True)[0] == pytest.approx([3], abs=0.05)
    assert jax.jit(agent.apply)(agent.params, seen) == pytest.approx(np.full((2, 1), 3), abs=0.05)


@pytest.mark.parametrize("learner", [SAC, learners.AWR])
@pytest.mark.parametrize("cap", [3, 5, 7])
def test_offline_a_cap_that_drops_some_of_the_data_is_refused(learner, cap):
    given = RLTask("Pendulum-v1", 2, max_steps=5, seed=0).store.trajectories()[::-1]
    with pytest.raises(rltask.Error, match=r"Bind RLTask\.max_replay_steps = None"):
        learner(RLTask("Pendulum-v1", given, max_replay_steps=cap), steps_per_epoch=0)
    fitting.check_whole(RLTask("Pendulum-v1", given, max_replay_steps=10))


def test_with_every_option_a_resumed_run_repeats_an_unbroken_one(tmp_path):
    RLTask("Line-v0", 3, gamma=0.5, seed=1).save_to_file(shown := tmp_path / "shown.pkl")
    options = {"hidden_sizes": [], "batch_size": 4, "n_step": 2, "learning_starts": 10}
    options |= {"steps_per_epoch": 16, "steps_per_round": 3, "updates_per_step": 0.5}
    options |= {"prioritized": True, "hindsight": True, "demonstrations": str(shown)}
    gin.parse_config(
        ["RLTask.env = 'Line-v0'", "RLTask.seed = 0", "RLTask.n_envs = 2"]
        + ["RLTask.max_replay_steps = 30", "Hindsight.strategy = 'episode'"]
        + [f"SAC.{name} = {value!r}" for name, value in options.items()]
    )
    agents = []

    def learner(task):
        agents.append(SAC(task))
        agents[-1]._update = agents[0]._update  # They are pure, and slow to compile.
        agents[-1]._actor.act = agents[0]._actor.act
        return agents[-1]

    assert_resumes_exactly(learner, tmp_path)
    assert agents[0]._update._cache_size() == 1
    assert agents[0].state.optimizer_state[1].count == 2 * (48 // 4 - 2)


def with_actions(space):
    env = Line()
    env.action_space = space
    return env


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v1", {}, "Discrete.*float Box with bounds"),
        (with_actions(gymnasium.spaces.Box(0, np.inf, (1,))), {}, "float Box with bounds"),
        ("Line-v0", {"updates_per_step": 0.3}, "8 steps, which makes 2.4 updates"),
        ("Line-v0", {"steps_per_epoch": 0}, "Bind RLTask.initial_trajectories"),
        ("Line-v0", {"cloning_weight": -1}, "0 or more"),
        ("Line-v0", {"tau": 0}, "tau=0"),
    ],
)
def test_what_it_cannot_do_is_refused_at_once(env, options, message):
    with pytest.raises(rltask.Error, match=message):
        SAC(RLTask(env, []), **options)
