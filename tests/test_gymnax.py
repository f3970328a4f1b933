"""The gymnax examples. gymnax pins an older Gymnasium, so `make test-gymnax` has its own venv."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import rltask

pytestmark = pytest.mark.gymnax
EXAMPLES = Path(__file__).parents[1] / "examples"


def assert_true_endings(store, time_limit):
    """Each of the 16 environments' last episodes is truncated early, where the run stopped."""
    lengths = [len(t) - 1 for t in store.trajectories() if t.truncated]
    assert max(lengths) == time_limit
    assert sum(length < time_limit for length in lengths) <= 16
    for trajectory in store.trajectories():
        x, speed, angle, _ = (seen := trajectory.to_np().observations).T
        assert trajectory.terminated == (abs(x[-1]) > 2.4 or abs(angle[-1]) > 0.20943952)
        assert (trajectory.first_step, abs(seen[0]).max() <= 0.05) == (0, True)
        np.testing.assert_allclose(np.diff(x), 0.02 * speed[:-1], atol=1e-6)  # No reset within.


def test_the_example_learns_inside_jit_and_saves_true_final_observations(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "replay.pkl")])
    runpy.run_path(str(EXAMPLES / "gymnax_dqn.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 400
    store = rltask.ReplayStore.load(tmp_path / "replay.pkl")
    assert store.n_steps == 320_000
    assert_true_endings(store, 500)


def test_the_example_with_a_host_store_learns_and_takes_no_time_limit_for_an_end():
    train = runpy.run_path(str(EXAMPLES / "gymnax_host_replay.py"))["train"]
    settings = train.__globals__
    settings.update(ROUNDS=60, env_params=settings["env_params"].replace(max_steps_in_episode=60))
    store, mean_return = train(seed=0)
    assert (store.n_steps, mean_return > 50) == (60 * 32 * 16, True)  # Random play scores 22.
    assert_true_endings(store, 60)


def test_an_environments_state_which_is_a_flax_struct_is_stored_in_its_class():
    import gymnax
    import jax

    env, params = gymnax.make("CartPole-v1")
    state, store = env.reset(jax.random.PRNGKey(0), params)[1], rltask.ReplayStore()
    writer = store.writer()
    writer.reset(state)
    writer.step(0, 1, state.replace(time=1))
    seen = next(store.transitions(2)).next_observations
    assert type(seen) is type(state)
    assert jax.jit(lambda batch: batch.time)(seen).tolist() == [1, 1]
