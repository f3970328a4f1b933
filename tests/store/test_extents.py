import contextlib
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rltask import ReplayStore
from rltask.kernel import fallback
from rltask.kernel.layout import LANE_ROWS
from rltask.store import Columns, Schema
from rltask.store.columns import blocks
from rltask.values import fields
from tests.helpers import assert_same, everything
from tests.kernel.test_native import corrupt, native
from tests.store.test_columns import allocated

SCHEMA = Schema({"observations": fields.plain(np.zeros(0, np.int64))})
ROWS = st.builds(lambda lane, row: lane * LANE_ROWS + row, st.integers(0, 2), st.integers(1, 90))
RANGES = st.lists(ROWS, max_size=10, unique=True).map(
    lambda rows: np.array(
        [
            (a, b if a // LANE_ROWS == b // LANE_ROWS else a)
            for a, b in zip(sorted(rows)[::2], sorted(rows)[1::2], strict=False)
        ],
        np.int64,
    ).reshape(-1, 2)
)


def rows_of(ranges):
    return [row for start, stop in ranges.tolist() for row in range(start, stop)]


def plain(result):
    return result and [None if array is None else array.tolist() for array in result]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.booleans(), RANGES), max_size=8), RANGES)
def test_rows_keep_their_values_through_any_growth_and_pruning(gather, changes, asked):
    columns, written = Columns(SCHEMA), set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "SMALLEST_BLOCK", 50)
        for grows, ranges in changes:
            if grows:
                columns = columns.reserving(ranges, 10)
                columns.places_of(ranges).write(0, np.array(rows_of(ranges), np.int64))
                written.update(rows_of(ranges))
            else:
                columns = columns.only(ranges)
                written.intersection_update(rows_of(ranges))
    rows = np.array(sorted(written), np.int64)
    assert columns.take(0, rows).tolist() == rows.tolist()
    found = columns.places_of(asked).whole(0).tolist()
    assert all(a == b or b not in written for a, b in zip(found, rows_of(asked), strict=True))
    held = columns.held_of(asked)
    assert [value for part in held.read(0) for value in part] == held.whole(0).tolist()


@settings(max_examples=50)
@given(st.lists(st.tuples(RANGES, RANGES, st.integers(1, 9), st.booleans()), max_size=4))
def test_reserve_and_keep_agree_with_their_fallbacks(changes):
    extents, n = np.zeros((0, 4), np.int64), 0
    for wanted, kept, usual, flag in changes:
        grown = native.reserve(*(arguments := (extents, wanted, n, usual, 20, 4, flag)))
        assert plain(grown) == plain(fallback.reserve(*arguments))
        extents, n = (grown[0], n + len(grown[1])) if grown else (extents, n)
        arguments = extents, kept, n, flag, usual > 4
        assert plain(native.keep(*arguments)) == plain(fallback.keep(*arguments))


@pytest.mark.parametrize("name", ["reserve", "keep", "transfer"])
@settings(max_examples=50)
@given(data=st.data())
def test_wild_extents_are_refused_or_stay_inside_their_arrays(name, data):
    extents, ranges = np.array([[1, 4, 0, 0], [7, 2, 1, 1]]), np.array([[2, 8], [9, 12]])
    arguments = {
        "reserve": [extents, ranges, 2, 2**20, 2**30, 2, True],
        "keep": [extents, ranges, 2, True, True],
        "transfer": [[np.zeros(4), np.zeros(3)], extents, np.zeros(6), True],
    }[name]
    with contextlib.suppress(ValueError, MemoryError):
        getattr(native, name)(*corrupt(data, arguments))


def play(store, n, times, is_active):
    """Observations spell out (environment, t)."""
    seen, writer = np.zeros((n, 30), np.float32), store.writer(n)
    seen[:, 0] = np.arange(n)
    writer.reset(seen)
    for t in range(times):
        seen[:, 1] += (mask := is_active(t))
        writer.step(np.zeros(n, np.int32), np.ones(n), seen, mask=mask)
        yield t


@pytest.mark.parametrize("pace", ["even", "drifting", "stopping"])
def test_memory_stays_near_the_data_however_the_lanes_advance(pace, tmp_path):
    n, generator = 256, np.random.default_rng(0)
    store, odds = ReplayStore(max_replay_steps=100 * n, seed=0), generator.random(n)
    is_active = {
        "even": lambda t: np.ones(n, bool),
        "drifting": lambda t: generator.random(n) < odds,
        "stopping": lambda t: np.arange(n) > t // 13,  # One lane in each block.
    }[pace]
    for t in play(store, n, 700, is_active):
        assert t < 300 or allocated(store) < 1.6 * store.nbytes
    store.save(tmp_path / "store.pkl")
    batch = next(store.transitions(2000))
    assert (batch.next_observations[:, :2] - batch.observations[:, :2] == [0, 1]).all()
    copies = [ReplayStore.load(tmp_path / "store.pkl", mmap=mmap) for mmap in (False, True)]
    for copy in [*copies, pickle.loads(pickle.dumps(store))]:
        assert_same(everything(copy).observations, everything(store).observations)


def test_lanes_that_keep_growing_lie_in_few_extents():
    store, n = ReplayStore(), 256
    for t in play(store, n, 1500, lambda t: np.ones(n, bool)):
        assert t < 300 or allocated(store) < 1.3 * store.nbytes
    assert len(store._core.storage.columns.extents) <= 16 * n


def test_lanes_that_drift_apart_still_fill_their_block():
    leftovers = np.arange(64) % 5
    firsts = np.arange(64) * LANE_ROWS + 1
    extents = np.stack([firsts, 40 + leftovers, 0 * firsts, np.arange(64) * 50], 1)
    ranges = np.stack([firsts + 40, firsts + 41], 1)
    _, [rows] = native.reserve(extents, ranges, 1, 41, 999, 400, True)
    assert 40 * 64 < rows <= 41 * 64


def test_one_busy_writer_among_thousands_of_lanes_takes_few_blocks():
    store, n = ReplayStore(), 4000
    many, one, seen = store.writer(n), store.writer(), np.zeros((n, 4), np.float32)
    many.reset(seen)
    many.step(np.zeros(n, np.int32), np.ones(n), seen)
    one.reset(seen[0])
    for _ in range(3000):
        one.step(0, 1.0, seen[0])
    assert len(store._core.storage.columns.blocks) < 12
