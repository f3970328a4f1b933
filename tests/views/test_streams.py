import numpy as np
import pytest

import rltask
from rltask.system import memory
from tests.helpers import assert_same, episode, task_of

pytestmark = pytest.mark.usefixtures("gather")


def drawn_episodes(stream):
    return set((next(stream).observations[:, 0] // 100).tolist())


@pytest.mark.parametrize(
    ("lengths", "options", "widths"),
    [
        ((5,), {}, {5}),
        ((3, 5), {}, {3, 5, 8}),
        ((2, 5), {"max_slice_length": 3}, {2, 3, 4}),
        ((5,), {"include_final_state": True}, {6}),
        ((2, 3, 5), {"pad_to": "power_of_two"}, {2, 4, 8}),
        ((2, 3, 5), {"pad_to": 6}, {6}),
    ],
)
def test_every_field_has_the_width_that_the_rule_gives(lengths, options, widths):
    stream = task_of([episode(0, n) for n in lengths]).trajectory_batch_stream(2, **options)
    shapes = [{f.shape for f in next(stream) if f is not None} for _ in range(200)]
    assert {shape for [shape] in shapes} == {(2, width) for width in widths}


def test_the_final_state_has_an_observation_and_zeros_elsewhere():
    task = task_of([episode(1, 2, dist_inputs=np.float32([7, 8]))], gamma=1)
    batch = next(task.trajectory_batch_stream(1, include_final_state=True, pad_to=4))
    assert [field[0].tolist() for field in batch] == [
        [100, 101, 102, 0],
        [100, 101, 0, 0],
        [7, 8, 0, 0],
        [1, 1, 0, 0],
        [2, 1, 0, 0],
        [1, 1, 0, 0],
    ]
    assert {batch.rewards.dtype, batch.returns.dtype, batch.mask.dtype} == {np.dtype("float32")}


def test_a_trajectory_of_no_steps_is_drawn_only_for_its_final_state():
    task = task_of([episode(1, 0), episode(2, 1)])
    assert drawn_episodes(task.trajectory_batch_stream(50)) == {2}
    assert drawn_episodes(task.trajectory_batch_stream(50, include_final_state=True)) == {1, 2}


def test_negative_epochs_follow_the_newest_and_missing_ones_are_skipped():
    task = task_of({1: [episode(1, 2)]})
    stream = task.trajectory_batch_stream(50, epochs=[-1, -2])
    seen = []
    for epoch in (2, 3, 5, 4):
        task.store.add(episode(epoch, 2), epoch)
        seen.append(drawn_episodes(stream))
    assert seen == [{1, 2}, {2, 3}, {5}, {4, 5}]
    assert drawn_episodes(task.trajectory_batch_stream(99, epochs=[])) == {1, 2, 3, 4, 5}


@pytest.mark.parametrize(
    ("initial", "options", "message"),
    [
        ([], {}, "store is empty"),
        ({3: []}, {}, r"no step in epochs \[3\]"),
        ({3: [episode(3, 2)]}, {"epochs": [7]}, r"epochs=\[7\], but the store holds epochs \[3\]"),
        ({3: [episode(3, 2)]}, {"min_slice_length": 4}, r"min_slice_length=4.* has 2 steps"),
    ],
)
def test_a_stream_with_nothing_to_draw_says_why_and_then_recovers(initial, options, message):
    task = task_of(initial)
    stream = task.trajectory_batch_stream(9, **options)
    with pytest.raises(rltask.NotEnoughData, match=message):
        next(stream)
    task.store.add(episode(7, 4), 7)
    assert drawn_episodes(stream) == {7}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size=0"),
        ({"batch_size": 2.5}, "batch_size=2.5"),
        ({"batch_size": 10**13}, "memory"),
        ({"pad_to": 10**13}, "memory"),
        ({"max_slice_length": 0}, "max_slice_length=0"),
        ({"max_slice_length": 1, "min_slice_length": 2}, "min_slice_length=2"),
        ({"max_slice_length": 4, "pad_to": 3}, "pad_to=3"),
        ({"pad_to": "power_of_2"}, "Did you mean 'power_of_two'"),
        ({"epochs": 1}, r"such as \[-1\]"),
        ({"epochs": [0.5]}, "epochs=0.5"),
    ],
)
def test_a_bad_argument_raises_when_the_stream_is_made(options, message):
    with pytest.raises(rltask.Error, match=message):
        task_of([]).trajectory_batch_stream(**{"batch_size": 1} | options)


def test_a_trajectory_longer_than_pad_to_is_refused_even_if_seldom_drawn():
    stream = task_of([episode(0, 2)] * 99 + [episode(1, 5)]).trajectory_batch_stream(1, pad_to=4)
    with pytest.raises(rltask.Error, match="pad_to=4"):
        next(stream)


def test_a_batch_too_large_for_memory_leaves_the_next_draw_unchanged(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 1 << 30)
    refused, untouched = (task_of([episode(0, 100_000)]) for _ in range(2))
    with pytest.raises(MemoryError, match=r"batch_size=1000 .* 2.2 GiB"):
        next(refused.trajectory_batch_stream(1000))
    assert_same(*(next(task.store.slices(8, 2)) for task in (refused, untouched)))


def test_a_batch_is_aligned_and_belongs_to_its_caller():
    task = task_of([episode(1, 3)], n_replay_epochs=1)
    stream = task.trajectory_batch_stream(3)
    kept, scribbled = next(stream), next(stream)
    for field in scribbled:
        if field is not None:
            assert (field.ctypes.data % 64, field.flags.c_contiguous) == (0, True)
            field[:] = -1
    assert_same(next(stream), kept)
    task.store.add(episode(2, 3), 1)
    assert drawn_episodes(stream) == {2}
    assert kept.observations.tolist() == [[100, 101, 102]] * 3


@pytest.mark.parametrize(("final", "last"), [(False, 102), (True, 103)])
def test_only_a_slice_that_ends_a_terminated_episode_is_reported_terminated(final, last):
    task = task_of([episode(1, 3, terminated=True), episode(2, 3, truncated=True)])
    stream = task.trajectory_batch_stream(99, max_slice_length=2, include_final_state=final)
    batch, terminated = stream.next_with_terminated()
    assert terminated.any()
    assert terminated.tolist() == (batch.observations[:, 1] == last).tolist()
