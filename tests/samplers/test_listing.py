import sys

import numpy as np
import pytest

import rltask
from rltask import ReplayStore
from rltask.samplers import Keys, Passes
from tests.helpers import everything, write

pytestmark = pytest.mark.usefixtures("gather")


def test_each_pass_has_every_step_once_in_a_new_order_and_pads_its_last_batch():
    store = ReplayStore(seed=0)
    write(store, range(1, 12))
    batches = list(store.transitions(4, n_step=3, sampler=Passes(2)))
    assert [batch.mask.sum() for batch in batches] == [4, 4, 2] * 2
    first, second = (
        np.concatenate([batch.observations for batch in batches]).reshape(2, 12).tolist()
    )
    assert sorted(first) == sorted(second) == [0, 0, *range(1, 11)]
    assert first != second
    assert batches[2].weights.tolist() == [1, 1, 0, 0]


def test_slices_tile_each_trajectory_and_an_open_one_to_its_last_step():
    store = ReplayStore()
    write(store, range(1, 7), "terminated")
    write(store, range(11, 15))
    [batch] = store.slices(5, 2, sampler=Passes(shuffle=False))
    assert batch.observations.tolist() == [[1, 2], [3, 4], [5, 0], [11, 12], [13, 0]]
    [batch] = store.slices(3, 2, min_length=2, sampler=Passes(shuffle=False))
    assert batch.observations.tolist() == [[1, 2], [3, 4], [11, 12]]


def test_a_pass_skips_what_leaves_and_the_next_has_what_came():
    store = ReplayStore(max_replay_steps=5)
    stream = store.transitions(2, sampler=Passes(2, shuffle=False))
    with pytest.raises(rltask.NotEnoughData):
        next(stream)
    write(store, range(1, 7))
    assert next(stream).observations.tolist() == [1, 2]
    write(store, range(11, 15))
    assert [batch.observations.tolist() for batch in stream] == [[4, 5], [4, 5], [11, 12], [13, 0]]
    assert next(stream, None) is None


def test_keys_come_in_their_order_and_one_that_has_left_is_padding():
    store = ReplayStore(max_replay_steps=3)
    writer = write(store, range(1, 5))
    keys = everything(store).keys[[2, 0, 1, 2, 1]]
    sampler = Keys(keys)
    keys[:] = 0
    writer.step(4, 0, 5)
    batches = list(store.transitions(3, sampler=sampler))
    assert [b.observations.tolist() for b in batches] == [[3, 0, 2], [3, 2, 0]]
    assert [b.mask.tolist() for b in batches] == [[1, 0, 1], [1, 1, 0]]
    assert next(store.slices(3, 2, sampler=sampler)).observations.tolist() == [
        [3, 4],
        [0, 0],
        [2, 3],
    ]
    assert list(store.transitions(3, sampler=Keys([]))) == []


@pytest.mark.parametrize("sampler", [Passes(2), rltask.samplers.Uniform()], ids=repr)
def test_a_failed_draw_changes_nothing(sampler, monkeypatch):
    def batches(is_failing):
        store = rltask.ReplayStore(seed=0)
        store.add(rltask.Trajectory.from_arrays([rltask.Ragged([2**40])] * 6, range(5), [0] * 5))
        stream = store.transitions(2, sampler=sampler, ragged_size=1)
        for _ in range(6):
            if is_failing:
                with pytest.raises(rltask.Error, match="ragged_size"):
                    next(stream)
            with monkeypatch.context() as patch:
                patch.delitem(sys.modules, "jax")  # Which is all that refuses so large an id.
                yield next(stream).actions.tolist()

    assert list(batches(True)) == list(batches(False))
