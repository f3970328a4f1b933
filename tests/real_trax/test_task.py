"""rltask.compat beside Trax's own task."""

import inspect
import itertools

import gin
import gym
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rltask import compat
from tests.helpers import run_python
from tools.trax_setup import TraxTask, trax

theirs = trax.rl.task


class Walk:
    """Observes its step count, and is done after 7 steps."""

    action_space, observation_space = gym.spaces.Discrete(1), gym.spaces.Box(0, 7, (1,))

    def reset(self):
        self.t = 0
        return np.float32([0])

    def step(self, action):
        self.t += 1
        info = {"control_mask": self.t % 2, "discount_mask": int(self.t % 3 > 0)}
        return np.float32([self.t]), float(self.t), self.t == 7, info


def policy(trajectory):
    return 0, np.float32([len(trajectory)])


def assert_equal(ours, other):
    """Trax has a None for each step where we have one None."""
    for a, b in zip(ours, other, strict=True):
        if a is None:
            assert b is None or all(item is None for item in b)
        else:
            np.testing.assert_allclose(np.array(a, float), np.array(b, float), rtol=1e-6)


def test_the_signatures_are_traxs():
    pairs = [(compat.play, theirs.play)]
    for name in ("RLTask", "Trajectory"):
        for member, value in vars(getattr(theirs, name)).items():
            if member == "__init__" or not member.startswith("_"):
                ours = getattr(getattr(compat, name), member)
                pairs += [(ours, value)] if callable(value) else []
    assert len(pairs) == 17
    for functions in pairs:
        ours, other = (inspect.signature(f).parameters.values() for f in functions)
        assert [(p.name, p.default, p.kind) for p in ours] == [
            (p.name, p.default, p.kind) for p in other
        ]
    for name in ("TimeStepBatch", "EnvInfo"):
        ours, other = getattr(compat, name), getattr(theirs, name)
        assert (ours._fields, ours.__new__.__defaults__) == (
            other._fields,
            other.__new__.__defaults__,
        )


BUDGET = st.dictionaries(
    st.sampled_from(["n_trajectories", "n_interactions", "max_steps"]),
    st.integers(1, 9),
    min_size=2,
)


@settings(max_examples=40)
@given(st.integers(1, 9), st.none() | st.integers(1, 9), st.lists(BUDGET, min_size=1, max_size=3))
def test_both_collect_the_same_trajectories(max_steps, time_limit, budgets):
    options = {"max_steps": max_steps, "time_limit": time_limit, "n_replay_epochs": 9, "gamma": 0.5}
    tasks = [make(Walk(), 2, **options) for make in (compat.RLTask, TraxTask)]
    for epoch, budget in enumerate(budgets, 1):
        ours, other = (t.collect_trajectories(policy, epoch_id=epoch, **budget) for t in tasks)
        assert ours == pytest.approx(other)
    assert tasks[0].n_trajectories() == tasks[1].n_trajectories()
    for epoch, margin in itertools.product(range(len(budgets) + 1), (0, 2)):
        for pair in zip(*(task.trajectories[epoch] for task in tasks), strict=True):
            ours, other = (trajectory.to_np(margin) for trajectory in pair)
            assert_equal(ours._replace(dist_inputs=ours.dist_inputs if epoch else None), other)
    assert_equal(*(task.play(policy, only_eval=True).to_np() for task in tasks))


@pytest.mark.parametrize(("length", "least"), [(None, None), (3, None), (9, 2), (3, 5), (4, 4)])
def test_both_pad_to_the_same_widths(length, least):
    np.random.seed(0)  # noqa: NPY002
    played = [theirs.play(Walk(), policy, max_steps=n) for n in (1, 2, 5)]
    for trajectory in played:
        trajectory.calculate_returns(0.5)
    widths = []
    for make in (compat.RLTask, TraxTask):
        stream = make(Walk(), played, max_steps=3).trajectory_batch_stream(
            2, None, length, least, 1
        )
        widths.append({next(stream).done.shape for _ in range(300)})
    assert widths[0] == widths[1]


def test_a_binding_that_spells_out_traxs_module_reaches_compat():
    gin.parse_config(["trax.rl.task.RLTask.gamma = 0.5", "RLTask.max_steps = 2"])
    task = compat.RLTask(Walk())
    assert (task.gamma, task.max_steps, compat.RLTask(Walk(), gamma=1).gamma) == (0.5, 2, 1)


def double(timestep):
    return timestep._replace(reward=2 * timestep.reward)


def test_what_trax_saves_after_sampling_with_jax_arrays_and_a_converter_loads(tmp_path):
    saving = TraxTask(Walk(), 1, max_steps=5, timestep_to_np=double)
    saving.collect_trajectories(lambda t: (jax.numpy.int32(0), jax.numpy.ones(2)), 2)
    next(saving.trajectory_batch_stream(8, epochs=[1]))
    saving.save_to_file(str(tmp_path / "trajectories.pkl"))
    loaded = compat.RLTask(Walk(), str(tmp_path))
    for ours, other in zip(loaded.trajectories[0][1:], saving.trajectories[1], strict=True):
        assert_equal(ours.to_np(), other.to_np())


@pytest.mark.parametrize(
    "imports",
    ["tools.trax_setup, rltask.compat", "rltask.compat, tools.trax_setup"],
)
def test_a_binding_reaches_our_tasks_whichever_is_imported_first(imports):
    code = f"""
import gin, {imports}
gin.parse_config("RLTask.gamma = 0.25\\nRLTask.env = 'CartPole-v0'\\nAWR.value_batch_size = 2")
print(rltask.RLTask().gamma, rltask.compat.RLTask().gamma)
"""
    assert run_python(code).split() == ["0.25", "0.25"]
