"""Rollouts, `reset_observation` and `mask`. The state machines have them too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rltask
from rltask import ReplayStore
from rltask.samplers import Passes
from tests.helpers import assert_same, each_gather


def played(seed, times, n_envs, resets, masks):
    """Returns a rollout whose values count up, with text and a nest."""
    rng, lead = np.random.default_rng(seed), (times, n_envs or 1)
    numbers = np.arange(1, np.prod(lead) + 1).reshape(lead)
    mask = rng.random(lead) < (0.8 if masks else 1)
    terminated, truncated = (rng.random(lead) < 0.15 * bool(resets or n_envs) for _ in range(2))
    is_step, is_open = np.ones(lead, bool), np.ones(lead[1], bool)
    for t in range(times if not resets else 0):
        is_step[t] = is_open
        is_open = np.where(mask[t], ~(is_open & (terminated | truncated)[t]), is_open)
    values = {
        "action": numbers.astype(str),
        "reward": numbers * is_step / 2,
        "new_observation": {"x": np.stack([numbers] * 3, -1), "y": -numbers},
        "terminated": terminated & is_step,
        "truncated": truncated & is_step,
        "extras": {"z": numbers % 7},
        "discount": numbers % 2 / 2,
        "reset_observation": {"x": np.stack([-numbers] * 3, -1), "y": numbers} if resets else None,
        "mask": mask if masks else None,
    }
    return values if n_envs else jax.tree_util.tree_map(lambda leaf: leaf[:, 0], values)


def in_order(store):
    if not store.n_steps:
        return None
    return next(store.slices(store.n_steps, 2, sampler=Passes(shuffle=False)))


LAYOUTS = {
    "by time": lambda leaf: leaf,
    "by environment": lambda leaf: leaf.swapaxes(0, 1).copy().swapaxes(0, 1),
    "backwards, with gaps": lambda leaf: leaf[::-1].repeat(2, 1)[::-1, ::2],
    "by column": np.asfortranarray,
}


@settings(max_examples=60)
@given(
    st.tuples(st.integers(0, 99), st.sampled_from([1, 2, 9]), st.sampled_from([None, 1, 3, 40])),
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from([None, 200]),
    st.sampled_from(list(LAYOUTS)),
)
def test_a_rollout_equals_so_many_steps(sizes, options, cap, layout):
    values, (_, times, n_envs) = played(*sizes, *options), sizes
    values = jax.tree_util.tree_map(LAYOUTS[layout], values) if n_envs else values
    lead = (n_envs,) if n_envs else ()

    def run(is_rollout):
        writer = (store := ReplayStore(gamma=0.5, max_replay_steps=cap)).writer(n_envs)
        writer.reset({"x": np.zeros((*lead, 3), int), "y": np.zeros(lead, int)})
        if is_rollout:
            writer.rollout(**values)
        for t in range(0 if is_rollout else times):
            writer.step(**jax.tree_util.tree_map(lambda leaf, t=t: leaf[t], values))
        return in_order(store), [(t.episode_id, t.first_step) for t in store.trajectories()]

    stepped = run(False)
    for rolled in each_gather(lambda _: run(True)):
        assert_same(rolled, stepped)


def test_a_value_that_is_broadcast_over_time_or_environments_is_read_where_it_lies(gather):
    writer = (store := ReplayStore()).writer(2)
    by_time, by_env = np.broadcast_arrays(np.arange(3)[:, None], np.array([10, 20]))
    writer.reset(by_env[0])
    for _ in range(2):  # The first makes the columns.
        writer.rollout(by_time, np.zeros((3, 2)), by_env)
    batch = next(store.transitions(12, sampler=Passes(shuffle=False)))
    assert batch.actions.tolist() == [0, 0, 1, 1, 2, 2] * 2
    assert batch.next_observations.tolist() == [10, 20] * 6


def test_all_that_a_scan_gave_goes_in_and_episodes_go_on_in_the_next():
    def step(t, _):
        is_over = t + 1 == jnp.array([2, 3])
        return jnp.where(is_over, 0, t + 1), (t, jnp.ones(2), t + 1, is_over, 0 * t)

    writer, t = (store := ReplayStore()).writer(2), jnp.zeros(2, int)
    writer.reset(t)
    for _ in range(3):
        t, (actions, rewards, after, is_over, first) = jax.lax.scan(step, t, length=2)
        writer.rollout(actions, rewards, after, truncated=is_over, reset_observation=first)
    found = [(t.to_np().actions.tolist(), t.truncated) for t in store.trajectories()]
    assert sorted(found) == [([0, 1], True)] * 3 + [([0, 1, 2], True)] * 2


def begun(n_envs=2):
    writer, zeros = (store := ReplayStore()).writer(n_envs), np.zeros(n_envs or (), np.float32)
    writer.reset(zeros)
    writer.step(zeros, zeros, zeros)
    return store, writer


ZEROS = np.zeros((3, 2), np.float32)
LAST = np.arange(6).reshape(3, 2) == 5


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (
            {"reward": np.where(LAST, np.nan, 0)},
            "Environment 1, at time 2 of the rollout, is given",
        ),
        ({"reward": ZEROS + 3e38}, "beyond float32"),
        ({"reward": ZEROS + 1, "terminated": LAST[::-1]}, "at time 1 .* pass reset_observation"),
        ({"reward": ZEROS.T}, r"\(2, 3\), but a rollout's is \(T, 2\): time first"),
        ({"action": ZEROS[:2]}, r"actions has shape \(2, 2\), but it needs first axes of \(3, 2\)"),
        ({"truncated": True}, r"truncated is True, but it must have shape \(3, 2\)"),
        ({"mask": [True, False]}, r"mask is .* shape \(3, 2\)"),
        ({"reset_observation": ZEROS[0]}, r"reset_observation has shape \(2,\)"),
        ({"reset_observation": np.zeros((3, 2, 4)), "terminated": LAST}, "shape"),
        ({"discount": ZEROS + 2}, "from -1 to 1"),
    ],
)
def test_a_rollout_that_is_refused_adds_nothing(given, words):
    def run(_):
        store, writer = begun()
        before, sound = (
            in_order(store),
            {"action": ZEROS, "reward": ZEROS, "new_observation": ZEROS},
        )
        with pytest.raises(rltask.Error, match=words):
            writer.rollout(**sound | given, epoch=1)
        assert_same(in_order(store), before)
        writer.rollout(**sound)
        assert (store.epochs, store.n_steps, len(store.trajectories())) == ([0], 8, 2)

    each_gather(run)


def test_what_is_not_read_is_neither_refused_nor_widens_a_column():
    def run(_):
        store, writer = begun()
        junk = np.array([1, 0.1])
        options = {"terminated": junk, "discount": [1, np.nan], "mask": [True, False]}
        writer.step(junk, [1, np.inf], junk, **options, reset_observation=junk + 1)
        writer.step([3, 4], [0, 0], [5, 6], reset_observation=[0.1, 0.1])
        writer.rollout(ZEROS[:0], ZEROS[:0], ZEROS[:0])
        batch = next(store.transitions(5, sampler=Passes(shuffle=False)))
        assert batch.observations.dtype == batch.actions.dtype == np.float32
        assert batch.observations.tolist() == [0, 0, 0, 2, 0]
        assert batch.next_observations.tolist() == [0, 0, 1, 5, 6]

    each_gather(run)


def test_one_environments_rollout_needs_reset_observation_to_go_past_an_end():
    store, writer = begun(None)
    ones, ends = np.ones(3), np.array([False, True, False])
    with pytest.raises(rltask.Error, match=r"at time 2 .* no open episode"):
        writer.rollout(ones, ones, ones, terminated=ends)
    writer.rollout(ones, ones, ones, terminated=ends, reset_observation=7 * ones)
    writer.step(1, 1, 1, truncated=True, reset_observation=8)
    writer.step(1, 1, 1)
    assert [t.to_np().observations[0] for t in store.trajectories()] == [0, 7, 8]


def test_the_log_forgets_steps_that_left_from_behind_an_older_epoch():
    store, writer = begun(64)
    values = np.zeros((8, 64), np.float32)
    for epoch in range(1, 99):
        writer.rollout(values + epoch, values, values, epoch=epoch)
        if epoch > 1:
            store.remove_epoch(epoch - 1)
    assert len(store._core.storage.insertions.notes) < 40 * values.size
    batch = next(store.transitions(store.n_steps, sampler=Passes(shuffle=False)))
    assert batch.actions.tolist() == [0] * 64 + [98] * values.size


def test_many_writers_of_one_environment_each_share_their_blocks():
    store = ReplayStore()
    writers = [store.writer() for _ in range(500)]
    for t in range(3):
        for i, writer in enumerate(writers):
            writer.reset(i) if not t else writer.step(i, 0, i)
    assert len(store._core.storage.columns.blocks) < 80
    assert [t.to_np().actions.tolist() for t in store.trajectories()] == [
        [i, i] for i in range(500)
    ]
