"""A mix has the rows that its streams would have given."""

import collections
import dataclasses
import itertools

import jax
import numpy as np
import pytest

import rltask
from rltask import Ragged, ReplayStore, Trajectory, mix
from rltask.errors import InvalidArgument, InvalidData
from rltask.samplers import Keys, Passes, Prioritized, Weighted
from tests.helpers import assert_same, episode, everything


def numbered(number, steps=6, **options):
    (store := ReplayStore(seed=number)).add(episode(number, steps, **options))
    return store


def holding(observation, **options):
    (store := ReplayStore(seed=0)).add(trajectory := Trajectory(observation), 0)
    trajectory.extend(0, None, 0.0, observation, **options)
    store.add(trajectory)
    return store


@pytest.mark.usefixtures("gather")
@pytest.mark.parametrize("outer", [(), (3,)])
@pytest.mark.parametrize(("view", "more"), [("transitions", ()), ("slices", [4]), ("packed", [9])])
def test_each_streams_rows_come_in_order_and_any_even_split_keeps_the_quota(view, more, outer):
    def streams():
        stores = [numbered(i, extras={"x": np.ones((6, 40)) * i}) for i in range(3)]
        pairs = zip(stores, (8, 4, 12), strict=True)
        return [getattr(store, view)((*outer, n), *more) for store, n in pairs]

    mixed, alone = mix(streams()), streams()
    for batch in [next(mixed) for _ in range(4)]:  # None has been written over by a later one.
        assert type(batch) is type(next(streams()[0]))
        for i, stream in enumerate(alone):
            rows = jax.tree.map(lambda x, i=i: x[mixed.sources == i], batch)
            flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(outer) + 1 :]), next(stream))
            assert_same(rows, flat)
        assert not any(leaf.ctypes.data % 64 for leaf in jax.tree.leaves(batch))
    assert {tuple(np.bincount(part)) for part in mixed.sources.reshape(-1, 6)} == {(2, 1, 3)}
    assert repr(mixed).count("Stream of") == 3


@pytest.mark.usefixtures("gather")
def test_what_a_stream_lacks_is_zeros_but_its_steps_have_a_discount_of_1():
    rich = {"a": 3, "word": "hi", "ids": Ragged([4, 5], [1, 2]), "pair": (6, {"deep": 7})}
    stores = holding(0), holding(0, extras=rich, discount=0.5), holding(0, extras={"b": 2, "a": 1})
    batch = next(mix([store.slices(1, 2, ragged_size=None) for store in stores]))
    extras = batch.extras
    assert (extras["a"][:, 0].tolist(), extras["b"][:, 0].tolist()) == ([0, 3, 1], [0, 0, 2])
    assert extras["word"].tolist() == [["", ""], ["hi", ""], ["", ""]]
    assert extras["pair"][1]["deep"][:, 0].tolist() == [0, 7, 0]
    assert [x.tolist() for x in extras["ids"]] == [[[0, 0], [0, 2], [2, 2]], [4, 5], [1, 2]]
    assert batch.has_extras[:, 0].tolist() == [False, True, True]
    assert batch.step_discounts.tolist() == [[1, 0], [0.5, 0], [1, 0]]
    assert batch.dist_inputs is None


@pytest.mark.parametrize("lacking", [{"x": 2}, {"x": 2, "camera": None}])
def test_a_part_of_the_observations_may_be_lacking_if_a_flag_says_so(lacking):
    stores = holding({"x": 1, "camera": [5, 6], "camera_present": True}), holding(lacking)
    seen = next(mix([store.transitions(1) for store in stores])).observations
    assert (seen["x"].tolist(), seen["camera"].tolist()) == ([1, 2], [[5, 6], [0, 0]])
    assert seen["camera_present"].tolist() == [True, False]


def test_lists_are_interleaved_in_both_forms():
    stores = holding(Ragged([1, 2])), holding(Ragged([3]))
    flat, padded = (
        next(mix([store.transitions((2, 2), ragged_size=size) for store in stores])).observations
        for size in (None, 2)
    )
    assert flat.values.tolist() == [1, 2, 3] * 4
    assert flat.offsets.tolist() == [[0, 2, 3, 5], [6, 8, 9, 11]]
    assert padded.values.tolist() == [[[1, 2], [3, 0]] * 2] * 2


@dataclasses.dataclass
class Point:
    x: float


@pytest.mark.parametrize("make", [Point, collections.namedtuple("Point", "x")])
def test_a_loaded_store_takes_the_class_of_a_live_one(make, tmp_path):
    holding(make(1.0)).save(tmp_path / "old.pkl")
    stores = ReplayStore.load(tmp_path / "old.pkl"), holding(make(2.0))
    seen = next(mix([store.transitions(1) for store in stores])).observations
    assert (type(seen), seen.x.tolist()) == (make, [1, 2])


@pytest.mark.usefixtures("gather")
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ((np.float32(0.5), 0.1), "float64"),
        ((np.int8(-1), np.uint8(255)), "int16"),
        ((3, np.float32(0.5)), "float64"),
        ((jax.numpy.bfloat16(2.0**100), np.float16(1 + 2**-10)), "float32"),
    ],
)
def test_dtypes_widen_and_lose_nothing(values, dtype):
    batch = next(mix([holding(value).transitions(1) for value in values]))
    assert_same(batch.observations, np.array([*map(float, values)], dtype))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (
            {"x": [1, 2]},
            {"x": [1, 2, 3]},
            r"observations/x is .* shape \[2\] in one.*\[3\]",
        ),
        ({"x": 1, "goal": 2}, {"x": 1, "gaol": 2}, "Only some streams have observations/gaol"),
        ({"x": 1, "goal": 2}, {"x": 1}, "Only some streams have observations/goal"),
        ({"x": 1, "goal": 2}, {"x": 1, "goal": None}, "Only some streams have observations/goal"),
        ({"x": 1, "x_present": True}, {"x": 1}, "Only some streams have observations/x_present"),
        ({"x": 1}, 1, "a dict in one stream, and numbers"),
        ((1, 2), (1, 2, 3), "a nest of"),
        ("a", 1, "str of shape"),
        (Ragged([1]), Ragged([1], [1]), "no scores"),
        (2**60 + 1, 0.5, "no dtype keeps"),
        (np.uint8([255]), [0.5], "another scale"),
    ],
)
def test_values_that_do_not_join_are_named(first, second, message):
    with pytest.raises(InvalidData, match=message):
        next(mix([holding(first).transitions(1), holding(second).transitions(1)]))


def test_a_failed_draw_leaves_the_generator_as_it_was_to_the_bit():
    store = numbered(0)
    next(store.transitions(1, sampler=Weighted(lambda items: items.steps)))  # Uses half a number.
    before = (stream := store.transitions(3)).get_state()
    with pytest.raises(rltask.NotEnoughData):
        next(mix([stream, ReplayStore().transitions(1)]))
    assert stream.get_state() == before


def test_a_failed_draw_leaves_every_stream_as_it_was():
    def streams(late):
        store = numbered(1)
        keys = Keys(everything(store).keys)
        inner = mix([store.transitions(2), store.transitions(4, sampler=Passes(2))])
        return [inner, store.transitions(1, sampler=keys), late.transitions(3)]

    mixed, unbroken = mix(streams(late := ReplayStore(seed=2))), mix(streams(numbered(2)))
    with pytest.raises(rltask.NotEnoughData):
        next(mixed)
    late.add(episode(2, 6))
    assert_same(ours := list(mixed), list(unbroken))
    assert len(ours) == 4  # The passes end first.


@pytest.mark.parametrize("outer", [(), (2,)])
def test_priorities_go_to_their_own_stores_all_or_none(outer):
    stores = numbered(0, 2), numbered(1, 2)  # They have the same keys.
    sampler = Prioritized(alpha=1, beta=1)
    mixed = mix([store.transitions((*outer, 20), sampler=sampler) for store in stores])
    batch = next(mixed)
    priorities = np.float32([1, 4, 2, 1])[batch.actions % 100 + 2 * mixed.sources]
    mixed.update_priorities(jax.numpy.asarray(batch.keys), priorities)
    with pytest.raises(InvalidArgument, match="None was changed"):
        mixed.update_priorities(batch.keys, 1.0 - 2 * mixed.sources)
    with pytest.raises(InvalidArgument, match="whole batch"):
        mixed.update_priorities(batch.keys[..., :20, :], 1)
    batch = next(mixed)
    weights = dict(zip(batch.actions.flat, batch.weights.flat, strict=True))
    assert weights == {0: 1, 1: 0.25, 100: 0.5, 101: 1}


def test_prefetch_gives_the_batches_of_a_mix_with_hindsight():
    def mixed():
        seen = {"achieved_goal": np.arange(7, dtype="f4"), "desired_goal": np.zeros(7, "f4")}
        (store := ReplayStore(seed=0)).add(Trajectory.from_arrays(seen, np.int32([0] * 6), [0] * 6))
        goals = rltask.Hindsight(lambda achieved, desired, _: achieved == desired)
        return mix([store.transitions(4, goals=goals), store.transitions(2)])

    with rltask.device.prefetch(mixed()) as ahead:
        assert_same(*([*itertools.islice(each, 3)] for each in (ahead, mixed())))


def test_streams_that_do_not_join_are_refused_at_once():
    rows = (store := numbered(0)).transitions(2)
    for streams, message in [
        (rows, "a list of streams"),
        ([], "a list of streams"),
        ([rows, iter([])], r"streams\[1\].*must be a store's transitions"),
        ([rows, rows], "each may come once"),
        ([rows, store.slices(2, 1)], "view='SliceBatch'"),
        ([store.slices(2, 1), store.slices(2, 1, burn_in=1)], "width=2"),
        ([rows, store.transitions((2, 2))], r"batch_size=\[2, 2\]"),
        ([store.transitions(())], "a last axis"),
        ([rows, ReplayStore(gamma=0.25).transitions(2)], r"gamma=0.25.*relabel\(store"),
        ([store.queue(1, 1, max_steps=9)], "a queue"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            mix(streams)


@pytest.mark.parametrize(
    ("view", "more", "asked", "made_up"),
    [
        ("transitions", (), ["observations", "actions"], "discounts.*rewards"),
        ("slices", [2], ["rewards"], "returns.*terminated"),
        ("packed", [9], [], "rewards.*truncated"),
    ],
)
def test_fields_that_would_make_up_rewards_or_endings_are_refused(view, more, asked, made_up):
    def stream(fields):
        return getattr(numbered(0), view)(2, *more, fields=fields)

    for pair in ([stream(None), stream(asked)], [mix([stream(asked)]), stream(None)]):
        with pytest.raises(InvalidArgument, match=made_up):
            mix(pair)
    assert next(mix([stream(asked), stream([*asked, "actions"])])).terminated is None


@pytest.mark.parametrize(
    ("options", "made_up"),
    [
        ({"next_step": True}, "next_mask"),
        ({"stack": rltask.Stack(2, fields=["rewards"])}, "stacked"),
    ],
)
def test_options_that_would_make_up_rewards_or_endings_are_refused(options, made_up):
    with pytest.raises(InvalidArgument, match=made_up):
        mix([numbered(0).transitions(2, **options), numbered(1).transitions(2)])
