import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import rltask
from rltask.values import joining

DTYPES = st.sampled_from(["?", "u1", "i1", "i4", "u8", "i8", "f2", "f4", "f8", "c8"]).map(np.dtype)


def actions_of(trajectory):
    return trajectory.to_np().actions


def by_extending(first, second):
    trajectory = rltask.Trajectory(0)
    trajectory.extend(first, None, 0, 0)
    trajectory.extend(second, None, 0, 0)
    return actions_of(trajectory)


def by_adding(first, second):
    store = rltask.ReplayStore()
    for action in (first, second):
        store.add(rltask.Trajectory.from_arrays([0, 0], np.asarray(action)[None], [0]))
    return np.concatenate([actions_of(t) for t in store.trajectories()])


both_ways = pytest.mark.parametrize("join", [by_extending, by_adding])


@both_ways
@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (1, np.int32(2), "int64"),
        (np.int32(1), 2, "int32"),
        (np.int32(1), 2**40 + 5, "int64"),
        (0, 0.5, "float64"),
        (0, 3.0, "int64"),
        (np.float32(1), 0.5, "float32"),
        (np.float32(1), 0.1, "float64"),
        (np.uint8(255), -1, "int64"),
        (True, 2, "int64"),
        (jnp.bfloat16(1), np.float32(0.1), "float32"),
        (np.array(7, ">i4"), 1, "int32"),
    ],
)
def test_a_column_widens_only_when_it_must(join, first, second, dtype):
    column = join(first, second)
    assert column.dtype == dtype
    assert column.tolist() == [np.asarray(first).item(), np.asarray(second).item()]


@both_ways
@pytest.mark.parametrize(
    ("first", "second"), [(2**60 + 1, 0.5), (0.5, 2**60 + 1), (np.uint64(2**64 - 1), -1)]
)
def test_a_join_that_would_lose_a_value_is_refused(join, first, second):
    with pytest.raises(rltask.Error, match=r"actions holds .* no dtype keeps"):
        join(first, second)


@both_ways
@given(data=st.data())
def test_any_two_values_come_back_exactly_or_are_refused(join, data):
    given = [data.draw(arrays.from_dtype(data.draw(DTYPES), allow_nan=False)) for _ in range(2)]
    try:
        column = join(*given)
    except rltask.Error:
        assert any(value.dtype.kind in "iu" and abs(int(value)) > 2**53 for value in given)
    else:
        assert column.tolist() == [value.item() for value in given]


def test_nan_fits_a_narrower_float_but_no_integer():
    assert joining.holds(np.dtype("f4"), np.array([np.nan, np.inf]))
    assert not joining.holds(np.dtype("i8"), np.array([np.nan]))


@pytest.mark.parametrize(
    "leaf", [[b"a", 1], ["a", 1], object(), [[1], [1, 2]], [2**60 + 1, 0.5], 2**70]
)
def test_a_leaf_that_no_array_holds_is_refused_by_its_path(leaf):
    with pytest.raises(rltask.Error, match="observations/a/1"):
        rltask.Trajectory({"a": (0, leaf)})


def test_masked_entries_are_refused_and_an_array_with_none_is_stored(gather):
    writer = (store := rltask.ReplayStore()).writer()
    writer.reset(0)
    for _ in range(2):  # The first step makes the schema, and the second meets the kernel.
        with pytest.raises(rltask.Error, match="actions has masked entries"):
            writer.step(np.ma.array([1, 2], mask=[0, 1]), 0, 0)
        writer.step(np.ma.array([1, 2]), 0, 0, discount=[0.5])
    with pytest.raises(rltask.Error, match="reward has masked entries"):
        writer.step([1, 2], np.ma.masked, 0)
    with pytest.raises(rltask.Error, match="A tuple is a nest"):
        writer.step((1, 2), 0, 0)
    batch = next(store.slices(np.array([1, 1]), 2))
    assert batch.actions.tolist() == [[[[1, 2], [1, 2]]]]
    assert batch.step_discounts.tolist() == [[[0.5, 0.5]]]


@pytest.mark.parametrize("no", [False, np.False_, 0])
def test_one_false_flag_serves_for_all_environments(no):
    writer = (store := rltask.ReplayStore()).writer(2)
    writer.reset([0, 0])
    for _ in range(2):
        writer.step([0, 0], [1, 1], [1, 1], terminated=no)
    assert [t.terminated for t in store.trajectories()] == [False, False]
