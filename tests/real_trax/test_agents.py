"""Trax's own agents on rltask.compat. `make test-trax` runs these."""

import gin
import jax
import numpy as np
import pytest

from rltask import ReplayStore, compat
from tools.trax_setup import agent, own_task, trax

LONG = pytest.mark.long
AGENTS = ["PolicyGradient", "ExpertIteration", "DQN", "A2C", "PPO", "AWR", "SamplingAWR"]
AGENTS += ["LoopAWR", "A2CJoint", "PPOJoint", "AWRJoint"]


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)  # noqa: NPY002


def our_task(**options):
    return compat.RLTask("CartPole-v0", **options)


def dist_inputs_on_start(trained):
    start = compat.Trajectory(np.full(4, 0.03, np.float32))
    return np.asarray(trained.policy(start, temperature=0.0)[1])


@pytest.mark.parametrize("name", AGENTS)
def test_each_agent_trains(name):
    task = our_task(initial_trajectories=0, max_steps=8)
    trained = agent(name, task, **{} if "Joint" in name else {"n_eval_episodes": 1})
    trained.run(1)
    before = dist_inputs_on_start(trained)
    trained.run(1)
    after = dist_inputs_on_start(trained)
    assert (trained.current_epoch, task.n_trajectories(), max(task.trajectories)) == (2, 4, 2)
    assert task.n_interactions() == 2 * sum(trained.avg_returns)
    assert np.isfinite(after).all()
    assert (after != before).any()


@pytest.mark.parametrize(
    ("name", "first_task"),
    [
        ("PolicyGradient", our_task),
        ("AWR", own_task),
        pytest.param("PolicyGradient", own_task, marks=LONG),
        pytest.param("AWR", our_task, marks=LONG),
        pytest.param("PPO", our_task, marks=LONG),
        pytest.param("PPO", own_task, marks=LONG),
    ],
)
def test_an_agent_resumes_whichever_task_saved(name, first_task, tmp_path):
    options = {"output_dir": str(tmp_path)} | ({"n_replay_epochs": 5} if name == "AWR" else {})
    first = agent(name, first_task(initial_trajectories=1, max_steps=8), **options)
    first.run(2)
    first.close()
    task = our_task(initial_trajectories=0, max_steps=50)
    second = agent(name, task, **options)
    assert (second.current_epoch, task.n_trajectories(), task.max_steps) == (2, 4, 8)
    for ours, saved in zip(task.trajectories[2], first.task.trajectories[2], strict=True):
        jax.tree_util.tree_map(np.testing.assert_array_equal, ours.to_np()[:5], saved.to_np()[:5])
    second.run(1)
    second.close()
    assert (second.current_epoch, task.n_trajectories()) == (3, 6)
    saved = ReplayStore.load(tmp_path / "trajectories.pkl")
    assert saved.epochs == ([0, 1, 2, 3] if name == "AWR" else [3])


@LONG
def test_policy_gradient_reaches_200_on_cartpole():
    options = {"width": 64, "batch": 128, "lr_schedule": lambda: trax.lr.constant(0.01)}
    trained = agent("PolicyGradient", our_task(max_steps=200), **options)
    while trained.current_epoch < 400 and 200 not in trained.avg_returns:
        trained.run(1)
    print(f"The last of {trained.current_epoch} epochs had a return of {trained.avg_returns[-1]}.")
    assert trained.avg_returns[0] < 100
    assert trained.avg_returns[-1] == 200


CONFIG = """
import trax.models
import trax.rl
import trax.rl_trainer
RLTask.env = @trax.rl.envs.SequenceDataEnv()
RLTask.initial_trajectories = 0
RLTask.gamma = 0.5
RLTask.max_steps = 20
SequenceDataEnv.vocab_size = 8
SequenceDataEnv.max_length = 2
SequenceDataEnv.data_stream = @trax.rl.envs.copy_stream()
copy_stream.length = 2
copy_stream.high = 8
Policy.body = @trax.models.TransformerDecoder
TransformerDecoder.vocab_size = 8
TransformerDecoder.d_model = 4
TransformerDecoder.d_ff = 4
TransformerDecoder.n_heads = 1
TransformerDecoder.n_layers = 1
PolicyGradient.model_fn = @trax.models.Policy
PolicyGradient.batch_size = 2
PolicyGradient.max_slice_length = 4
PolicyGradient.n_trajectories_per_epoch = None
PolicyGradient.n_interactions_per_epoch = 9
train_rl.light_rl_trainer = @trax.rl.PolicyGradient
train_rl.n_epochs = 2
"""


@pytest.mark.parametrize(
    "parse", [compat.parse_config_file, pytest.param(gin.parse_config_file, marks=LONG)]
)
def test_traxs_own_trainer_runs_its_config_on_our_task(parse, tmp_path, monkeypatch):
    from absl import flags
    from trax import rl_trainer

    flags.FLAGS.mark_as_parsed()
    monkeypatch.setattr(trax.rl.task, "RLTask", compat.RLTask)
    (tmp_path / "copy.gin").write_text(CONFIG)
    parse(str(tmp_path / "copy.gin"))
    rl_trainer.train_rl(str(tmp_path / "run"))
    saved = compat.RLTask()
    saved.init_from_file(tmp_path / "run/trajectories.pkl")
    assert (saved.gamma, saved.n_interactions(), saved.n_interactions([2])) == (0.5, 18, 9)
    assert {s.env_info.control_mask for t in saved.trajectories[2] for s in t.timesteps} == {0, 1}
    assert "RLTask.gamma = 0.5" in gin.operative_config_str()
