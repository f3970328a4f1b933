"""The kernels' readers of values, against NumPy and against the path that grows a schema."""

import dataclasses
import enum
import gc
import itertools
import pickle
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from rltask import Ragged, ReplayStore, Trajectory
from rltask.kernel.fallback import values
from rltask.store.columns.columns import Columns
from rltask.values import dtypes, fields, joining
from tests.helpers import assert_same, contents, each_gather, everything
from tests.kernel.test_writing import outcome_of

DTYPES = [np.dtype(d) for d in [*"?bBhHiIqQefd", jnp.bfloat16]]


def samples(dtype):
    """Returns random bits, every float16, and numbers at and beside the ties and the limits."""
    bits = np.random.default_rng(0).integers(256, size=800 * dtype.itemsize, dtype=np.uint8)
    halves = np.arange(0, 2**16, 31, np.uint16).view(np.float16).astype(float)
    near = [halves * (1 + step) for step in (0, 2.0**-8, 2.0**-11, 2.0**-11 + 2.0**-40)]
    limits = [2.0**k * sign + by for k in range(66) for sign in (1, -1) for by in (-1, 0, 1)]
    numbers = np.concatenate([*near, halves + 2.0**-25, limits]).astype(dtype)
    return numbers if dtype.kind == "b" else np.concatenate([numbers, bits.view(dtype)])


@pytest.mark.parametrize("is_fixed", [False, True])
@np.errstate(all="ignore")
def test_the_c_casts_many_numbers_as_numpy_does_and_asks_only_about_the_rest(monkeypatch, is_fixed):
    pytest.importorskip("rltask.kernel._native")
    takes, asked = dtypes.takes if is_fixed else joining.holds, []
    monkeypatch.setattr(values, "cast", lambda *given: asked.append(given))
    for (given, numbers), held in itertools.product([(d, samples(d)) for d in DTYPES], DTYPES):
        cast, wide = numbers.astype(held), numbers.astype(float)
        is_kept = (cast.astype(float) == wide) & ((abs(wide) < 2**51) | (held.kind in "fV"))
        if given.kind not in "fV":
            is_kept &= abs(wide) < 2**51
        elif held.kind in "fV":
            is_kept |= np.isnan(wide) | (is_fixed & np.isfinite(cast))
        row, store = numbers[is_kept], ReplayStore(dtypes={"actions": held} if is_fixed else None)
        (writer := store.writer()).reset(0)
        for action in (np.zeros(len(row), held), row):
            writer.step(action, 0, 0)
        stored = store.trajectories()[0].to_np().actions[1]
        assert (stored.dtype, asked) == (held, [])
        np.testing.assert_array_equal(stored.astype(float), cast[is_kept].astype(float))
        for bad in numbers[~is_kept][:: len(numbers) // 5]:
            if not takes(held, np.array([bad])):
                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr(Columns, "admitting", None)
                    with pytest.raises(TypeError):
                        writer.step(np.append(row[1:], bad), 0, 0)
        asked.clear()


class Tensor:
    """Has no buffer, as PyTorch's has not."""

    def __array__(self, dtype=None, copy=None):
        return np.float32([1, 2])


Static = dataclasses.make_dataclass(
    "Static", ["x", ("level", int, dataclasses.field(metadata={"static": True}))]
)
Move = enum.IntEnum("Move", "LEFT")
ROW, PIXELS, IDS = np.float32([1, 2]), np.uint8([1, 2]), Ragged([1])
PART = {"a": (ROW, "x"), "z": 1}
# The value that makes the columns, those that then fit them, and those that may not.
CASES = [
    (
        ROW,
        [[1, 2], [1, 2.5], [True, np.float16(2)], list(ROW), Tensor(), [np.array(1), np.array(2)]],
        [[1, 0.1], [2**53 + 1, 1.0], [1], [], [1, [2]], [1, "a"], [1, None], list(PIXELS), (1, 2)],
    ),
    (
        np.stack([ROW, ROW]),
        [[[1, 2], [3, 4]], [ROW, ROW], [ROW, ROW[::-1]], [ROW, [1, 2]], [PIXELS, ROW]],
        [[PIXELS, PIXELS], [PIXELS, ROW / 3], [ROW, ROW[:1]], [[1, 2], [3]], [ROW, np.ma.masked]],
    ),
    (np.uint64(1), [2**64 - 1, 2.0**63, np.int8(1), Move.LEFT], [-1, 2**64, np.timedelta64(1)]),
    ("a", ["b", np.str_("c"), np.array("d")], [1, b"e", IDS, ["f"]]),
    (["a", "b"], [["c", ""], np.array(["d", "e"]), np.array(["f", "g"], object)], [["a", 1], "a"]),
    ([IDS, IDS], [[Ragged([]), IDS]], [[IDS, Ragged([1], [1])], [IDS, "a"], [[1], [1]]]),
    (Static(1, 999), [Static(2, 999), Static(2, int("999"))], [Static(2, 1), Static("a", 999)]),
    (
        PART | {"a_present": True},
        [PART, PART | {"a": None}, PART | {"a": None, "a_present": False}],
        [{"z": 1}, {"z": 1, "a_present": True}, PART | {"z": None}, PART | {"b": 1}],
    ),
]


@pytest.mark.parametrize(("first", "fitting", "others"), CASES)
def test_a_writer_stores_what_a_trajectory_does_and_takes_what_fits_at_once(first, fitting, others):
    def run(_, value, fits):
        (writer := (store := ReplayStore()).writer()).reset(first)
        writer.step(0, 0, first)
        with pytest.MonkeyPatch.context() as patch:
            if fits:
                patch.setattr(Columns, "admitting", None)
            return outcome_of(lambda: writer.step(0, 0, value)), last_of(store.trajectories()[0])

    def last_of(trajectory):
        return repr(fields.required("", trajectory.last_observation).columns)

    for at, value in enumerate(fitting + others):
        (model := Trajectory(first)).extend(0, None, 0, first)
        refusal = outcome_of(lambda model=model, value=value: model.extend(0, None, 0, value))
        for outcome in each_gather(lambda n, v=value, at=at: run(n, v, at < len(fitting))):
            assert outcome == (refusal, last_of(model))


def test_a_vector_step_reads_lists_text_and_absent_parts_and_keeps_no_reference():
    text = "".join(["a", "b"])

    def run(_):
        (writer := (store := ReplayStore()).writer(2)).reset({"a": None, "say": [text, "c"]})
        for part in ([ROW, ROW], None, [[3, 4], [5, 6]]):
            writer.step([0, 1.5], [1, np.float32(2)], {"a": part, "say": ["c", text]})
        seen = store.trajectories()[1].to_np().observations
        assert seen["a"].tolist() == [[0, 0], [1, 2], [0, 0], [5, 6]]
        assert (seen["a_present"].tolist(), *seen["say"]) == ([0, 1, 0, 1], "c", *[text] * 3)
        assert everything(store).rewards.sum() == 9
        return repr(contents(store))

    before = sys.getrefcount(text)
    assert_same(*each_gather(run))
    gc.collect()
    assert sys.getrefcount(text) == before


def test_a_list_that_fits_is_added_as_it_is_and_one_that_is_refused_leaves_nothing(gather):
    (grown := Trajectory(ROW)).extend(1, None, 2, ROW)  # Its columns have spare rows.
    long = Trajectory.from_arrays(np.ones((5001, 2), int), [1] * 5000, [0] * 5000)
    overflowing = Trajectory.from_arrays([ROW] * 3, [1, 1], [3e38, 3e38])
    (store := ReplayStore()).add(grown)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Columns, "admitting", None)
        store.add([grown, long, store.trajectories()[0]])
    before = store._core.storage.columns
    assert "returns[0]" in outcome_of(lambda: store.add([long] * 9 + [overflowing]))
    assert store._core.storage.columns is before
    assert [t.to_np().returns[0] for t in store.trajectories()] == [2, 2, 0, 2]
    assert len({t.episode_id for t in store.trajectories()}) == 4


@pytest.mark.parametrize("shape", [(), (2,), (2, 3)])
def test_a_discount_of_any_kind_is_kept_as_its_float32(gather, shape):
    kernel = ReplayStore()._core.kernel
    for number in (0.1, -1, True, np.uint8(1), np.float32(0.1), jnp.bfloat16(0.5)):
        expected = np.full(shape, 1 - float(np.float32(number)))
        for given in (array := np.full(shape, number), array.tolist(), array[()]):
            assert_same(
                [kernel.gaps(given, shape), fields.as_gaps("", given, shape)], [expected] * 2
            )
    for bad in (*(np.full(shape, x) for x in (1 + 1e-9, np.nan, np.int8(-128), 1j)), np.ones(5)):
        assert kernel.gaps(bad, shape) is None
        assert "from -1 to 1" in outcome_of(lambda bad=bad: fields.as_gaps("", bad, shape))


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLqQefd", ">i4"])
def test_a_buffer_is_read_as_the_array_that_lent_it(dtype):
    for size, stride in [(3, 1), (3, 2), (20_000, 1)]:
        rows = np.arange(-2, size * stride - 2).astype(dtype)[::stride]
        store = ReplayStore()
        with store.writer() as writer:
            writer.reset(np.zeros(size, rows.dtype.newbyteorder("=")))
            writer.step(0, 0.0, np.zeros(size, rows.dtype.newbyteorder("=")))
            writer.step(0, 0.0, pickle.PickleBuffer(rows))
        stored = store.trajectories()[0].last_observation
        assert (stored.dtype, stored.tolist()) == (rows.dtype.newbyteorder("="), rows.tolist())
