import gin
import gymnasium
import numpy as np
import pytest

import rltask
from rltask import RLTask, learners
from rltask.learners import DQN
from tests.helpers import Counter

SMALL = {"hidden_sizes": [32], "learning_starts": 0, "steps_per_update": 1, "batch_size": 32}


class Forever(Counter):
    """One state, in which action 1 pays 1. Every step ends the episode in the given way."""

    def __init__(self, ending):
        super().__init__()
        self.ending, self.action_space = ending, gymnasium.spaces.Discrete(2, start=1)

    def step(self, action):
        flags = [self.ending == name for name in ("terminated", "truncated")]
        return self.state, float(action == 1), *flags, {}


@pytest.mark.parametrize(
    ("ending", "value", "prioritized"),
    [("terminated", 1, False), ("truncated", 2, True), (None, 2, False)],
)
def test_it_bootstraps_at_a_time_limit_and_not_at_a_terminal_state(ending, value, prioritized):
    task = RLTask(Forever(ending), [], gamma=0.5, max_replay_steps=100, seed=0)
    options = {"learning_rate": 0.02, "target_period": 10, "exploration_steps": 100}
    agent = DQN(
        task, steps_per_epoch=400, final_epsilon=0, prioritized=prioritized, **SMALL, **options
    )
    metrics = [agent.train_epoch(epoch)[1] for epoch in (1, 2)]
    assert metrics[-1]["q_value"] == pytest.approx(value, abs=0.05)
    assert task.play(agent.policy, max_steps=1).total_return == 1
    assert agent._update._cache_size() == 1


def test_a_resumed_run_repeats_an_unbroken_one(tmp_path, no_curve):
    gin.parse_config(
        ["RLTask.env = 'CartPole-v1'", "RLTask.seed = 0", "RLTask.max_replay_steps = 150"]
        + [f"DQN.{name} = {value}" for name, value in SMALL.items()]
        + ["DQN.steps_per_epoch = 100", "DQN.prioritized = True", "DQN.exploration_steps = 150"]
    )
    runs = [
        learners.train(tmp_path / name, learner=DQN, n_epochs=n)
        for name, n in zip("abb", (4, 2, 4), strict=True)
    ]
    for row in runs[0] + runs[2]:
        del row["seconds"]
    assert runs[0] == runs[2]


def test_real_pong_frames_change_every_layer_of_a_convolutional_network():
    task = RLTask("PongNoFrameskip-v4", [], num_stacked_frames=4, max_steps=24, seed=0)
    agent = DQN(task, conv_layers=[(4, 8, 4), (4, 4, 2)], steps_per_epoch=24, **SMALL)
    before = agent.state.params
    assert agent.train_epoch(1)[0] == [0]
    assert before["convs"][0][0].shape == (8, 8, 4, 4)
    for name in ("convs", "mlp"):
        for (old, _), (new, _) in zip(before[name], agent.state.params[name], strict=True):
            assert np.isfinite(new).all()
            assert (old != new).any()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Pendulum-v1", {}, "Discrete"),
        ("CartPole-v1", {"conv_layers": [(8, 3, 1)]}, r"shape \(4,\) are not images"),
        ("CartPole-v1", {"conv_layers": [8, 3, 1]}, "channels, kernel size, stride"),
        ("CartPole-v1", {"n_step": 0}, "n_step=0"),
        ("CartPole-v1", {"beta": 2}, "beta=2"),
    ],
)
def test_what_it_cannot_do_is_refused_at_once(env, options, message):
    with pytest.raises(rltask.Error, match=message):
        DQN(RLTask(env, []), **options)
