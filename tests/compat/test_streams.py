import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rltask
from rltask import compat
from tests.compat.helpers import episode, passing, plain
from tests.helpers import Counter, assert_same, each_gather, zero_policy

ORACLE = json.loads((Path(__file__).parents[1] / "data/slices_141.json").read_text())
EITHER_PATH = pytest.mark.parametrize("function", [None, passing])


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)  # noqa: NPY002


def task_of(initial, **options):
    return compat.RLTask(Counter(), initial, **{"n_replay_epochs": None} | options)


def rebuilt(given):
    made = compat.Trajectory(np.float32(given["observations"][0]))
    for t, action in enumerate(given["actions"]):
        made.extend(
            np.float32(given["observations"][t + 1]),
            action=action,
            reward=given["rewards"][t],
            done=given["dones"][t],
            dist_inputs=given["dist_inputs"] and np.float32(given["dist_inputs"][t]),
            env_info=compat.EnvInfo(given["control_mask"][t], given["discount_mask"][t]),
        )
    return made


@EITHER_PATH
@pytest.mark.parametrize("name", ORACLE["trajectories"])
def test_the_slices_are_those_that_trax_drew(gather, name, function):
    task = task_of([rebuilt(ORACLE["trajectories"][name])], gamma=ORACLE["gamma"])
    cases = [case for case in ORACLE["cases"] if case["trajectory"] == name]
    assert len(cases) == 15
    for case in cases:
        length, margin, left = case["max_slice_length"], case["margin"], list(case["slices"])
        stream = task.trajectory_slice_stream(None, length, False, margin, function)
        for count, drawn in enumerate(map(plain, itertools.islice(stream, 300))):
            assert drawn in case["slices"]
            left = [other for other in left if other != drawn]
            if not left and count > 2 * len(case["slices"]):
                break
        assert not left


def naive_rows(number, steps, done, length, margin):
    rows = [(100 * number + t, 1, done and t == steps - 1) for t in range(steps)]
    rows += [(0 if t else 100 * number + steps, 0, True) for t in range(margin)]
    size = min(length or len(rows), len(rows))
    return [rows[start : start + size] for start in range(len(rows) - size + 1)]


@given(
    st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=3),
    st.none() | st.integers(1, 7),
    st.none() | st.integers(1, 9),
    st.integers(0, 4),
    st.sampled_from([None, passing]),
)
def test_a_batch_is_the_naive_slices_padded_by_traxs_rule(shapes, length, least, margin, function):
    def draw(_):
        np.random.seed(0)  # noqa: NPY002
        task = task_of([episode(i + 1, *shape) for i, shape in enumerate(shapes)])
        return next(task.trajectory_batch_stream(5, None, length, least, margin, False, function))

    batch, in_numpy = each_gather(draw)
    assert_same(batch, in_numpy)
    slices = [
        s for i, shape in enumerate(shapes) for s in naive_rows(i + 1, *shape, length, margin)
    ]
    width, sizes = batch.mask.shape[1], []
    for row in zip(batch.observation, batch.mask, batch.done, strict=True):
        rows = list(zip(*row, strict=True))
        sizes.append(next(len(s) for s in slices if s + [(0, 0, 0)] * (width - len(s)) == rows))
    longest = max(*sizes, least or 1)
    assert width == (longest if longest == min(sizes) else 2 ** int(np.ceil(np.log2(longest))))


@EITHER_PATH
@pytest.mark.parametrize(("uniformly", "share"), [(False, 10 / 12), (True, 0.5)])
def test_slices_or_trajectories_are_equally_likely_over_all_epochs(function, uniformly, share):
    task = task_of({0: [episode(1, 1)], 1: [episode(2, 9)]})
    batch = next(task.trajectory_batch_stream(2000, None, 1, None, 1, uniformly, function))
    assert (batch.observation >= 200).mean() == pytest.approx(share, abs=0.04)


@EITHER_PATH
def test_an_agent_may_write_to_a_batch(function):
    task = task_of([episode(1, 2, env_info=compat.EnvInfo(0, 1))])
    stream = task.trajectory_batch_stream(2, trajectory_stream_preprocessing_fn=function)
    batch = next(stream)
    before, mask = plain(batch), batch.mask
    batch.return_[batch.done] = 7
    mask *= batch.env_info.control_mask
    assert (mask.any(), batch.env_info.discount_mask.all()) == (False, True)
    assert plain(next(stream)) == before


@EITHER_PATH
def test_a_stream_shows_an_example_until_something_is_collected(function):
    task = compat.RLTask(Counter(), 0, n_replay_epochs=2)
    stream = task.trajectory_batch_stream(2, [-1, -2, -3], None, None, 0, False, function)
    assert (next(stream).observation.shape, dict(task.trajectories)) == ((2, 3, 1), {})
    for epoch, action in ((1, 5), (1, 6), (3, 7)):
        task.collect_trajectories(lambda _, action=action: (action, [0.5]), 1, epoch_id=epoch)
        drawn = {next(stream).action[0, 0] for _ in range(30)}
        assert drawn == ({5, 6} if action == 6 else {action})
    assert list(task.trajectories) == [3]


def test_a_function_may_keep_change_and_invent_trajectories():
    def function(trajectories):
        kept = next(t for t in trajectories if t.timesteps[0].return_ > 2)
        while True:
            yield kept.suffix(2)
            yield episode(9, 1, dist_inputs=[0.5])

    task = task_of([episode(1, 1), episode(2, 3)])
    stream = task.trajectory_batch_stream(2, margin=1, trajectory_stream_preprocessing_fn=function)
    next(stream)
    del task.trajectories[0]
    batch = next(stream)
    assert batch.observation.tolist() == [[202, 203], [900, 901]]
    assert batch.dist_inputs.tolist() == [[[0], [0]], [[0.5], [0]]]


def reshaped(step):
    observation = np.array([step.observation, -step.observation])
    return step._replace(observation=observation, reward=3, done=step.action == 100, mask=0.5)


@EITHER_PATH
def test_timestep_to_np_converts_every_field_and_the_last_observation(function):
    task = task_of([episode(1, 2)], gamma=1)
    stream = task.trajectory_slice_stream(margin=2, trajectory_stream_preprocessing_fn=function)
    task.timestep_to_np = reshaped
    drawn = next(stream)
    assert drawn.observation.tolist() == [[100, -100], [101, -101], [102, -102], [0, 0]]
    assert (drawn.reward.tolist(), drawn.return_.tolist()) == ([3, 3, 0, 0], [2, 1, 0, 0])
    assert (drawn.done.tolist(), drawn.mask.tolist()) == ([1, 0, 1, 1], [0.5, 0.5, 0, 0])
    assert plain(task.trajectories[0][0].to_np(2, task.timestep_to_np)) == plain(drawn)
    task.timestep_to_np = None
    assert next(stream).observation.tolist() == [100, 101, 102, 0]


@EITHER_PATH
def test_stacks_go_on_over_a_cut_and_a_margin_is_blank(function):
    task = compat.RLTask(Counter(9), 0, max_steps=2, time_limit=9, num_stacked_frames=3)
    seen = []
    for epoch in (1, 2):
        task.collect_trajectories(
            lambda t: seen.append(t.suffix(1)) or (0, None), 1, epoch_id=epoch
        )
    assert seen[2].to_np().observation.tolist() == [[[0, 1, 2]]]
    batch = next(task.trajectory_batch_stream(99, None, 1, None, 2, False, function))
    stacks = np.unique(batch.observation[:, 0, 0], axis=0).tolist()
    assert stacks == [[0, 0, 0], [0, 1, 2], [1, 2, 3], [2, 3, 4]]
    assert task.observation_space.shape == (1, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"margin": -1}, "margin=-1"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"epochs": 3}, "epochs=3"),
        ({"trajectory_stream_preprocessing_fn": 3}, "must be a function"),
        ({"trajectory_stream_preprocessing_fn": lambda _: None}, "Use yield"),
    ],
)
def test_a_bad_argument_is_refused_when_the_stream_is_made(options, message):
    with pytest.raises(rltask.Error, match=message):
        task_of(1).trajectory_batch_stream(**{"batch_size": 1} | options)


@EITHER_PATH
@pytest.mark.parametrize("options", [{"margin": 2**31 - 1}, {"min_slice_length": 2**40}])
def test_a_batch_that_cannot_fit_is_refused(function, options):
    with pytest.raises(MemoryError, match="GiB"):
        next(
            task_of(1).trajectory_batch_stream(
                99, trajectory_stream_preprocessing_fn=function, **options
            )
        )


def test_a_missing_epoch_is_neither_wrapped_around_nor_created():
    task = task_of({5: [episode(1, 1)]})
    stream = task.trajectory_slice_stream([7])
    with pytest.raises(rltask.NotEnoughData, match=r"holds epochs \[5\]"):
        next(stream)
    assert list(task.trajectories) == [5]
    task.collect_trajectories(lambda t: zero_policy(t), 0, epoch_id=7)
    task.trajectories[7] = [episode(2, 1)]
    assert next(stream).action.tolist() == [200]
