"""The gymnax example. gymnax pins an older Gymnasium, so `make test-gymnax` has its own venv."""

import runpy
import sys
from pathlib import Path

import pytest

import rltask

pytestmark = pytest.mark.gymnax


def test_the_example_learns_inside_jit_and_saves_true_final_observations(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "replay.pkl")])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/gymnax_dqn.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 400
    store = rltask.ReplayStore.load(tmp_path / "replay.pkl")
    assert store.n_steps == 320_000
    assert {len(t) - 1 for t in store.trajectories() if t.truncated} == {500}
    for trajectory in store.trajectories():
        x, _, angle, _ = abs(trajectory.last_observation)
        assert trajectory.terminated == (x > 2.4 or angle > 0.20943952)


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
