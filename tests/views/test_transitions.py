"""n-step windows, on worked examples."""

import jax
import numpy as np
import pytest

import rltask
from rltask import ReplayStore, Stack, Trajectory
from rltask.samplers import Keys
from tests.helpers import distinct, everything, write

pytestmark = pytest.mark.usefixtures("gather")
ZEROS = Stack(3, fill="zeros", axis=-1)


def six_rows(ending="terminated"):
    """Row i has observation i + 1, reward 2 ** i and the extra 3 * i. The episodes have 4 and 2."""
    store = ReplayStore(gamma=0.5)
    for rows, final, flag in ((np.arange(4), 9, ending), (np.arange(4, 6), 7, "terminated")):
        arrays = ([*rows + 1, final], 10 + rows, 2**rows)
        store.add(Trajectory.from_arrays(*arrays, extras={"x": 3 * rows}, **{flag: 1}))
    return store


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_a_window_stops_at_the_end_of_its_episode(ending):
    batch = everything(six_rows(ending), n_step=2, stack=ZEROS, next_step=True)
    stacks = [[0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 0, 5], [0, 5, 6]]
    assert batch.observations.tolist() == stacks
    assert batch.rewards.tolist() == [2, 4, 8, 8, 32, 32]
    assert batch.steps.tolist() == [2, 2, 2, 1, 2, 1]
    assert batch.next_observations.tolist() == [*stacks[2:4], *[[3, 4, 9]] * 2, *[[5, 6, 7]] * 2]
    is_end = ending == "terminated"
    assert batch.terminated.tolist() == [False, False, is_end, is_end, True, True]
    assert batch.discounts.tolist() == [0.25, 0.25, *([0, 0] if is_end else [0.25, 0.5]), 0, 0]
    assert batch.next_mask.tolist() == [1, 1, 0, 0, 0, 0]
    assert batch.next_actions.tolist() == [12, 13, 0, 0, 0, 0]
    assert (batch.extras["x"][1], batch.next_extras["x"].tolist()) == (3, [6, 9, 0, 0, 0, 0])


def test_a_batch_has_fixed_dtypes_and_goes_into_jit_as_it_is():
    batch = next(six_rows().transitions(5))
    assert (batch.next_actions, batch.next_extras, batch.next_mask, batch.stacked_rewards) == (
        None,
    ) * 4
    names = ("rewards", "discounts", "mask", "weights", "steps", "terminated", "keys")
    assert [getattr(batch, n).dtype for n in names] == [*["float32"] * 4, "int32", "bool", "uint32"]
    assert jax.jit(lambda b: b.keys)(batch).tolist() == batch.keys.tolist()


def timeline(store, **options):
    """The recipe in the docs. Returns rewards and next observations as lists."""
    [s] = store.slices(6, 2, sampler=Keys(everything(store).keys), **options)
    steps, following = s.mask.sum(axis=1).astype(int), np.roll(s.observations, -1, axis=1)
    following[np.arange(len(steps)), steps - 1] = s.last_observations
    return [
        [row[:k].tolist() for row, k in zip(a, steps, strict=True)] for a in (s.rewards, following)
    ]


def test_the_timeline_of_a_window_is_the_slice_at_its_key():
    rewards, following = timeline(six_rows())
    assert rewards == [[1, 2], [2, 4], [4, 8], [8], [16, 32], [32]]
    assert following == [[2, 3], [3, 4], [4, 9], [9], [6, 7], [7]]
    assert timeline(six_rows(), stack=ZEROS)[1][0] == [[0, 1, 2], [1, 2, 3]]


def test_every_field_can_be_a_stack_and_the_sum_stays_apart():
    stack = Stack(3, "zeros", -1, ("observations", "actions", "rewards", "extras"))
    batch = everything(six_rows(), n_step=2, stack=stack)
    expected = [[0, 0, 1], [0, 1, 2], [1, 2, 4], [2, 4, 8], [0, 0, 16], [0, 16, 32]]
    assert batch.stacked_rewards.tolist() == expected
    assert batch.rewards.tolist() == [2, 4, 8, 8, 32, 32]
    assert (batch.actions[5].tolist(), batch.extras["x"][3].tolist()) == ([0, 14, 15], [3, 6, 9])
    assert batch.terminated.shape == batch.steps.shape == (6,)


def test_a_step_is_drawn_once_its_window_is_written_and_until_its_frames_leave():
    store = ReplayStore(
        max_replay_steps=6, stack=Stack(2, "zeros", fields=("observations", "actions"))
    )
    stream, writer = store.transitions(500, n_step=2, next_step=True), store.writer()
    valid = {2: [0], 3: [0, 1, 2, 3], 4: [0, 1, 2, 3], 5: [0, 1, 2, 3], 6: [2, 3, 4, 5, 6]}
    actions = [[0, 0], [0, 2], [2, 4], [4, 6], [0, 8], [8, 10], [10, 12]]
    for t in range(7):
        if t in (0, 4):
            writer.reset(t)
        writer.step(2 * t, 0, t + 1, terminated=t in (3, 6))
        if t not in valid:
            with pytest.raises(rltask.NotEnoughData, match="3 steps to be written"):
                next(stream)
            continue
        batch = next(stream)
        assert distinct(batch.observations[:, 1]) == valid[t]
        assert distinct(batch.actions) == sorted(actions[step] for step in valid[t])
        if t == 2:
            assert next(store.slices(1, 3)).actions[0, 1:].tolist() == [[0, 2], [2, 4]]
    assert everything(store, n_step=2).observations[:, 1].tolist() == valid[6]


def test_a_time_limit_bootstraps_from_the_true_final_observation():
    store = ReplayStore(gamma=0.5)
    write(store, [10, 11], "terminated", writer=write(store, [0, 1, 2], "truncated"))
    batch = everything(store)
    assert batch.next_observations.tolist() == [1, 2, 11]
    assert (batch.rewards + batch.discounts * batch.next_observations).tolist() == [1.5, 2, 1]


def test_one_terminal_step_is_one_terminal_transition():
    store = ReplayStore()
    write(store, range(9), "terminated")
    batch = everything(store, stack=4)
    assert (len(batch.mask), batch.observations[batch.terminated].tolist()) == (8, [[4, 5, 6, 7]])


def test_a_window_and_the_returns_stop_at_a_cut_and_bootstrap_there():
    store = ReplayStore(gamma=0.5)
    writer = write(store, [0, 1, 2], epoch=0)
    writer.step(2, 1, 3, terminated=True, epoch=1)
    batch = everything(store, n_step=3, next_step=True)
    assert (batch.steps.tolist(), batch.discounts.tolist()) == ([2, 1, 1], [0.25, 0.5, 0])
    assert (batch.next_observations.tolist(), batch.next_mask.tolist()) == ([2, 2, 3], [0, 0, 0])
    first, second = store.trajectories()
    assert (first.to_np().returns.tolist(), first.terminated, first.truncated) == (
        [1.5, 1],
        False,
        False,
    )
    assert (second.episode_id, second.first_step) == (first.episode_id, 2)


def test_a_subsample_of_a_batch_keeps_rows_together_and_checks_their_number():
    def subsample(batch, key, m):
        """The recipe in the docs."""
        rows = jax.vmap(lambda row: row)(batch)
        return jax.tree_util.tree_map(lambda x: jax.random.choice(key, x, (m,)), rows)

    key, x = jax.random.PRNGKey(0), np.array([10, 20, 30])
    drawn = subsample({"x": x, "y": x // 10}, key, 40)
    assert (distinct(drawn["x"]), drawn["x"].tolist()) == ([10, 20, 30], (10 * drawn["y"]).tolist())
    for bad in ({"x": x, "y": x[:2]}, {"x": x[:0]}):
        with pytest.raises(ValueError, match="inconsistent sizes|greater than 0"):
            subsample(bad, key, 4)
    store = six_rows()
    [again] = store.transitions(4, sampler=Keys(everything(store).keys[[2, 0, 2, 1]]))
    assert (again.observations.tolist(), again.actions.tolist()) == ([3, 1, 3, 2], [12, 10, 12, 11])


@pytest.mark.parametrize(
    "options",
    [
        {"n_step": 0},
        {"next_step": "yes"},
        {"stack": 0},
        {"stack": "4"},
        {"stack": 257},
        {"sampler": "uniform"},
        {"ragged_size": 0},
    ],
    ids=str,
)
def test_a_bad_argument_is_named_when_the_stream_is_made(options):
    [(name, value)] = options.items()
    with pytest.raises(rltask.Error, match=f"{name}={value!r}"):
        ReplayStore().transitions(1, **options)


def test_the_last_step_before_a_cut_has_no_next_action_though_its_row_holds_one():
    writer = (store := ReplayStore(seed=0)).writer()
    writer.reset(0)
    for t in range(1, 9):
        writer.step(t, 0.0, t, epoch=t // 3, terminated=t == 8)
    batch = next(store.transitions(200, next_step=True))
    expected = np.where(np.isin(batch.actions, [2, 5, 8]), 0, batch.actions + 1)
    assert batch.next_actions.tolist() == expected.tolist()
    assert batch.next_mask.tolist() == (expected > 0).tolist()
