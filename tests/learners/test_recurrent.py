"""The recurrent DQN, against a loop in NumPy that takes one step at a time."""

import gin
import gymnasium
import jax
import numpy as np
import pytest

import rltask
from rltask import RLTask, learners
from rltask.learners import DQN, recurrent
from tests.helpers import Counter
from tests.learners.helpers import assert_resumes_exactly

HIDDEN = "rltask.envs.cartpole:HiddenVelocityCartPole-v1"
SIZE, LENGTH, N_STEP, GAMMA, ETA = 3, 4, 3, 0.9, 0.75
SMALL = {"hidden_sizes": [], "gru_size": SIZE, "sequence_length": LENGTH, "n_step": N_STEP}


def q_and_output(params, state, observation):
    [(weights, biases)], (hidden, last) = params["mlp"], params["head"]
    own, given = np.split(state @ params["gru"], 3), np.split(observation @ weights + biases, 3)
    reset, keep = (1 / (1 + np.exp(-own[i] - given[i])) for i in (0, 1))
    output = keep * state[:SIZE] + (1 - keep) * np.tanh(reset * own[2] + given[2])
    value, *advantages = np.maximum(output @ hidden[0] + hidden[1], 0) @ last[0] + last[1]
    return value + np.array(advantages) - np.mean(advantages), output


def unrolled(params, state, steps, first=0):
    """Returns {t: Q} and {t: state} from step `first` to the end. Actions are 1 and 2."""
    params, values, states = jax.device_get(params), {}, {first: state}
    for t in range(first, len(steps.observations)):
        values[t], output = q_and_output(params, states[t], steps.observations[t])
        if t < len(steps.actions):
            action, reward = steps.actions[t], steps.rewards[t]
            states[t + 1] = np.array([*output, action == 1, action == 2, np.tanh(reward)])
    return values, states


def squashed(x):
    return np.sign(x) * (np.sqrt(abs(x) + 1) - 1) + 0.001 * x


def unsquashed(y):
    return np.sign(y) * (((np.sqrt(1 + 0.004 * (abs(y) + 1.001)) - 1) / 0.002) ** 2 - 1)


def errors_of(params, target_params, trajectory, start, burn_in):
    """Returns the errors of the sequence that begins at a step."""
    steps, first = trajectory.to_np(), max(start - burn_in, 0)
    state, end = trajectory.extras["state"][first], min(start + LENGTH, len(trajectory) - 1)
    online, target = (unrolled(p, state, steps, first)[0] for p in (params, target_params))
    errors = []
    for t in range(start, end):
        stop = min(t + N_STEP, end)
        is_terminal = trajectory.terminated and stop == len(trajectory) - 1
        total = 0 if is_terminal else unsquashed(float(target[stop][online[stop].argmax()]))
        for k in reversed(range(t, stop)):
            total = steps.rewards[k] + GAMMA * trajectory.discounts[k] * total
        errors.append(abs(squashed(total) - online[t][steps.actions[t] - 1]))
    return np.array(errors)


class Shifted(Counter):
    """Its actions are 1 and 2, and are their own rewards."""

    def __init__(self, length=3):
        super().__init__(length)
        self.action_space = gymnasium.spaces.Discrete(2, start=1)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action), *rest


def random_like(params, generator):
    return jax.tree_util.tree_map(lambda x: np.float32(generator.normal(size=x.shape)), params)


def test_the_loss_and_the_priorities_are_those_of_a_naive_loop():
    generator, burn_in = np.random.default_rng(0), 3
    endings = [(1, "terminated"), (7, "terminated"), (8, "terminated"), (6, "truncated"), (5, "")]
    given = [
        rltask.Trajectory.from_arrays(
            np.float32(generator.random((n + 1, 1))),
            generator.integers(1, 3, n),
            generator.normal(size=n),
            extras={"state": np.float32(generator.normal(size=(n, SIZE + 3)))},
            discounts=generator.uniform(-1, 1, n),
            terminated=ending == "terminated",
            truncated=ending == "truncated",
        )
        for n, ending in endings
    ]
    task = RLTask(Shifted(), given, gamma=GAMMA, seed=0)
    agent = DQN(task, burn_in=burn_in, eta=ETA, batch_size=128, **SMALL)
    params = [random_like(agent.state.params, generator) for _ in range(2)]
    batch = agent._experience.draw(0)._replace(weights=np.float32(generator.random(128)))

    def loss_of(observations):
        return agent._recurrent.loss(*params, batch._replace(observations=observations))

    differentiated = jax.jit(jax.value_and_grad(loss_of, has_aux=True))
    (loss, (priorities, _)), gradients = differentiated(batch.observations)
    assert np.any(np.asarray(gradients), axis=(0, 2)).tolist() == [0] * burn_in + [1] * LENGTH

    drawn = task.store.read(agent._recurrent.keys(batch))
    starts = list(zip(drawn.step_numbers + drawn.steps_left, drawn.step_numbers, strict=True))
    assert set(starts) == {(n, t) for n, _ in endings for t in range(0, n, LENGTH // 2)}
    by_length = {len(trajectory) - 1: trajectory for trajectory in given}
    errors = [errors_of(*params, by_length[n], t, burn_in) for n, t in starts]
    expected = [ETA * row.max() + (1 - ETA) * row.mean() for row in errors]
    np.testing.assert_allclose(priorities, expected, rtol=1e-4, atol=1e-5)
    squares = [weight * row**2 for weight, row in zip(batch.weights, errors, strict=True)]
    assert loss == pytest.approx(np.concatenate(squares).mean(), rel=1e-4)


def test_each_step_is_stored_with_its_state_which_is_zero_where_an_episode_begins():
    task = RLTask(Shifted(9), [], time_limit=7, max_replay_steps=100, seed=0)
    agent = DQN(task, steps_per_epoch=2, **SMALL)  # So short that episodes outlast epochs.
    params = random_like(agent.state.params, np.random.default_rng(6))
    agent.state = agent.state._replace(params=params)
    while task.n_interactions() < 14:
        agent.train_epoch(max(task.store.epochs, default=0) + 1)
    pieces = task.store.trajectories()
    assert [piece.first_step for piece in pieces] == [0, 4, 0, 3]
    played = task.play(agent.policy)
    forgetful = task.play(lambda trajectory: agent.policy(trajectory)[:2])
    for piece in [*pieces, played]:
        if not piece.first_step:
            state = np.zeros(SIZE + 3)
        values, states = unrolled(params, state, piece.to_np())
        *expected, state = states.values()
        np.testing.assert_allclose(piece.extras["state"], expected, atol=1e-5)
    best = [values[t].argmax() + 1 for t in range(7)]
    assert played.to_np().actions.tolist() == forgetful.to_np().actions.tolist() == best
    assert set(best) == {1, 2}
    steps, state, rewards = played.to_np(), agent.initial_state(1), np.zeros(1, np.float32)
    apply = jax.jit(agent.apply)
    for t in range(7):
        actions, state = apply(params, steps.observations[t : t + 1], None, state, rewards)
        assert actions.tolist() == [best[t]]
        rewards = steps.rewards[t : t + 1]


def test_values_of_any_size_come_back_from_the_networks_units():
    values = np.float32([0, 1e-6, -0.01, 1, -333, 1e7])
    back = jax.jit(lambda x: recurrent.unsquashed(recurrent.squashed(x)))(values)
    np.testing.assert_allclose(back, values, rtol=1e-5)


def test_a_resumed_run_repeats_an_unbroken_one(tmp_path):
    options = SMALL | {"learning_starts": 0, "steps_per_epoch": 40, "exploration_steps": 50}
    gin.parse_config(
        [f"RLTask.env = '{HIDDEN}'", "RLTask.seed = 0", "RLTask.max_replay_steps = 70"]
        + [f"DQN.{name} = {value}" for name, value in options.items()]
        + ["DQN.prioritized = True", "DQN.batch_size = 4", "DQN.burn_in = 0"]
    )
    agents = []

    def learner(task):
        agents.append(DQN(task))
        agents[-1]._update = agents[0]._update  # It is pure, and slow to compile.
        return agents[-1]

    assert_resumes_exactly(learner, tmp_path)
    assert agents[0]._update._cache_size() == 1
    gin.parse_config("DQN.gru_size = None")
    with pytest.raises(rltask.Error, match="other shapes"):
        learners.train(tmp_path / "b", n_epochs=4)


def test_the_hidden_cartpole_shows_the_position_and_the_angle():
    hidden, whole = gymnasium.make(HIDDEN), gymnasium.make("CartPole-v1")
    assert hidden.reset(seed=0)[0].tolist() == whole.reset(seed=0)[0][[0, 2]].tolist()
    assert hidden.step(1)[0].tolist() == whole.step(1)[0][[0, 2]].tolist()
    assert hidden.spec.max_episode_steps == 500


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gru_size": 0}, "gru_size=0"),
        ({"sequence_length": 0}, "sequence_length=0"),
        ({"burn_in": -1}, "burn_in=-1"),
        ({"n_step": 0}, "n_step=0"),
        ({"eta": 2}, "eta=2"),
    ],
)
def test_what_it_cannot_do_is_refused_at_once(options, message):
    with pytest.raises(rltask.Error, match=message):
        DQN(RLTask(Counter(), []), **SMALL | options)
