"""`read`, `fields` and batch shapes. tests/test_replay_model.py holds `read` to the list model."""

import collections

import jax
import numpy as np
import pytest

import rltask
from rltask import Ragged, ReplayStore, Trajectory
from rltask.samplers import Keys, Passes, Prioritized, Uniform, Weighted
from tests.helpers import assert_same, episode, everything

Pair = collections.namedtuple("Pair", ["a", "b"])


def rich():
    store, t = ReplayStore(seed=0), np.arange(7)
    seen = {
        "walker/joints": t,
        "say": list("abcdefg"),
        "ids": [Ragged(t[:n]) for n in t],
        "pair": Pair(t, -t),
    }
    store.add(Trajectory.from_arrays(seen, t[:-1], t[:-1], extras={"rnn": t[:-1], "x": t[:-1]}))
    store.annotate(everything(store, fields=[]).keys, label=t[:-1])
    return store


def test_a_window_is_read_at_each_key(gather):
    store = ReplayStore()
    store.add([episode(1, 3, terminated=True), episode(2, 1)])
    keys = everything(store).keys
    read = store.read(keys[[0, 2], None], [-1, 0, 1, 2])
    assert read.observations.tolist() == [[0, 100, 101, 102], [101, 102, 103, 0]]
    assert read.actions.tolist() == [[0, 100, 101, 102], [101, 102, 0, 0]]
    assert read.steps_left.tolist() == [[0, 3, 2, 1], [2, 1, 0, 0]]
    assert_same(read.keys[1], np.uint32([keys[1], keys[2], [0, 0], [0, 0]]))
    edged = store.read(keys[[0, 2], None], [-1, 0, 1, 2], fill="edge")
    assert edged.observations.tolist() == [[100, 100, 101, 102], [101, 102, 103, 103]]
    assert edged.actions.tolist() == [[100, 100, 101, 102], [101, 102, 102, 102]]
    assert_same((edged.mask, edged.present), (read.mask, read.present))


def test_a_position_whose_frames_have_left_is_outside(gather):
    store = ReplayStore(max_replay_steps=3, stack=2)
    store.add(episode(1, 4))
    key = everything(store, stack=1).keys[0]
    assert store.read(key, range(4)).observations.tolist() == [
        [0, 0],
        [101, 102],
        [102, 103],
        [103, 104],
    ]
    assert store.read(key, fill="edge").observations.tolist() == [101, 102]


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (1, 2)])
def test_any_shape_may_be_read_also_from_an_empty_store(gather, shape):
    keys = np.zeros((*shape, 2), np.uint32)
    read = rich().read(keys, 2**62, ragged_size=6, stack=2)
    assert (read.mask.shape, read.observations["ids"].mask.shape) == (shape, (*shape, 2, 6))
    assert (ReplayStore().read(keys).observations, read.present.any()) == (None, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offsets": [0, 1]}, r"keys\[..., None, :\]"),
        ({"offsets": 0.5}, "must be integers"),
        ({"fill": "first"}, "zeros"),
        ({"fields": ["weights"]}, "has no 'weights'"),
    ],
)
def test_a_bad_read_is_refused(options, message):
    with pytest.raises(rltask.Error, match=message):
        rich().read(np.zeros((3, 2), np.uint32), **options)


SAMPLERS = [Uniform(), Prioritized(), Passes(), Weighted(lambda items: items.steps), "keys"]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
@pytest.mark.parametrize("view", ["slices", "transitions"])
@pytest.mark.parametrize(
    "stack", [None, rltask.Stack(2, axis=-1, fields=("observations", "extras"))]
)
def test_fields_and_a_shape_give_part_of_the_same_batch(gather, view, sampler, stack):
    store, options = rich(), {"seed": 0, "stack": stack, "ragged_size": 6}
    keys = everything(store, fields=[]).keys
    store.update_priorities(keys, np.arange(1, 7))
    options |= {"sampler": Keys(keys) if sampler == "keys" else sampler}
    options |= {"length": 2} if view == "slices" else {}
    paths = [
        "observations/walker/joints",
        "observations/pair/b",
        "observations/ids",
        "extras/rnn",
        "extras/label",
        "step_numbers",
    ]
    whole = next(getattr(store, view)(6, **options))
    part = next(getattr(store, view)((2, 3), fields=paths, **options))
    seen = {key: whole.observations[key] for key in ("walker/joints", "ids")}
    kept = {name: getattr(whole, name) for name in ("mask", "keys", "weights", "step_numbers")}
    kept["observations"] = seen | {"pair": Pair(None, whole.observations["pair"].b)}
    kept["extras"] = {key: whole.extras[key] for key in ("rnn", "label")}
    expected = type(whole)(**dict.fromkeys(whole._fields) | kept)
    assert_same(part, jax.tree_util.tree_map(lambda x: x.reshape(2, 3, *x.shape[1:]), expected))


def test_what_is_not_asked_for_costs_nothing():
    store = ReplayStore()
    store.add(Trajectory.from_arrays({"pixels": np.zeros((2, 10**5)), "x": [0, 1]}, [0], [0]))
    batch = next(store.transitions(4, fields=["next_observations/x"]))
    assert (batch.next_observations["x"].tolist(), batch.mask.base.nbytes < 1000) == ([1] * 4, True)
    assert store.read(batch.keys, fields=["observations/x"]).observations["x"].base.nbytes < 1000


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("actions", "list of paths"),
        (["action"], "Did you mean 'actions'"),
        (["next_actions"], "has no 'next_actions'"),
        (["observations/a/c"], "has no 'observations/a/c'. Did you mean"),
        (["observations/a/b"], "fits 2 parts"),
        (["rewards/0"], "has no 'rewards/0'"),
    ],
)
def test_a_path_that_fits_no_part_or_two_is_refused(fields, message):
    store = ReplayStore()
    store.add(Trajectory.from_arrays({"a": {"b": [0, 1]}, "a/b": [2, 3]}, [0], [0]))
    with pytest.raises(rltask.Error, match=message):
        store.transitions(1, fields=fields)
