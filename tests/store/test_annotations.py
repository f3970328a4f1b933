import pickle

import numpy as np
import pytest

import rltask
from rltask import ReplayStore, Stack
from tests.helpers import assert_same, everything, names_in, write

pytestmark = pytest.mark.usefixtures("gather")


def lists(extras):
    return {name: np.asarray(value).tolist() for name, value in extras.items()}


def test_annotations_come_back_in_extras_and_other_steps_read_zero():
    store = ReplayStore()
    writer = write(store, [1, 2, 3])
    [batch] = store.slices(2, 3, sampler=rltask.samplers.Passes())
    before = batch.extras
    store.annotate(batch.keys, advantage=batch.observations + 0.5)
    store.annotate(batch.keys[0, [1, 1]], state={"h": [[1, 2], [3, 4]]})
    writer.step(3, 1, 4)
    after = everything(store, next_step=True)
    assert (before, after.extras["advantage"].tolist()) == (None, [1.5, 2.5, 0])
    assert after.next_extras["state"]["h"].tolist() == [[3, 4], [0, 0], [0, 0]]
    assert_same(store.trajectories()[0].extras, after.extras)
    stacks = everything(store, stack=Stack(2, "zeros", fields=("extras",))).extras
    assert stacks["advantage"].tolist() == [[0, 1.5], [1.5, 2.5], [2.5, 0]]


def test_a_name_of_the_extras_is_overwritten_and_saved_without_writing_steps_again(tmp_path):
    store, path = ReplayStore(max_replay_steps=3), tmp_path / "s.pkl"
    write(store, [1, 2, 3, 4], "terminated", extras={"h": 7, "other": 8})
    keys = everything(store).keys
    store.save(path)
    store.annotate(keys[1:], h=[1, 2], new=np.int8([3, 4]))
    store.save(path)
    assert names_in(tmp_path) == {"s.pkl", "s_epoch0.pkl", "s_annotations.pkl"}
    write(store, [5, 6], extras={"h": 7, "other": 8})
    store.annotate(keys, new=[99, 0.5, 4])  # The first has left, and the column widens.
    store.save(path)
    for each in (store, ReplayStore.load(path), pickle.loads(pickle.dumps(store))):
        each.save(tmp_path / "again.pkl")
        extras = everything(ReplayStore.load(tmp_path / "again.pkl")).extras
        assert lists(extras) == {"h": [1, 2, 7], "other": [8, 8, 8], "new": [0.5, 4, 0]}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([1, 2, 3], r"begins with \(2,\)"),
        ([[1], [2]], "same shape"),
        (["a", "b"], "numbers"),
        (None, "is None"),
    ],
)
def test_a_bad_annotation_changes_none(bad, message):
    store = ReplayStore()
    write(store, [1, 2, 3])
    keys = everything(store).keys
    store.annotate(keys, a=[1, 2])
    with pytest.raises(rltask.Error, match=message):
        store.annotate(keys, b=[5, 5], a=bad)
    assert lists(everything(store).extras) == {"a": [1, 2]}


def test_extras_may_first_come_after_annotations_but_not_under_the_same_name():
    store = ReplayStore()
    writer = write(store, [1, 2])
    store.annotate(everything(store).keys, a=[1])
    with pytest.raises(rltask.Error, match=r"extras has \['a'\]"):
        writer.step(2, 0, 3, extras={"a": 2})
    writer.step(2, 0, 3, extras={"b": 2})
    store.add(store.trajectories()[0])
    assert lists(everything(store).extras) == {"a": [1, 0, 1, 0], "b": [0, 2, 0, 2]}


def labelled(**labels):
    store = ReplayStore()
    store.add(rltask.Trajectory.from_arrays([0, 1, 2], [0, 0], [0, 0], extras={"own": [1, 2]}))
    store.annotate(everything(store).keys, **labels)
    return store


def test_annotations_go_wherever_their_trajectory_goes(gather, tmp_path):
    store = labelled(z=[7, 8])
    store.add(labelled(a=[0.5, 1.5]).trajectories()[0])
    store.add([store.trajectories()[0][1:], labelled().trajectories()[0]])
    store.save(tmp_path / "s.pkl")
    (other := ReplayStore()).add(store.trajectories())
    for each in (store, other, ReplayStore.load(tmp_path / "s.pkl")):
        extras = {name: own.tolist() for name, own in everything(each).extras.items()}
        assert extras == {
            "own": [1, 2, 1, 2, 2, 1, 2],
            "z": [7, 8, 0, 0, 8, 0, 0],
            "a": [0, 0, 0.5, 1.5, 0, 0, 0],
        }


@pytest.mark.parametrize("name", ["label", "own"])
def test_what_has_been_read_stays_as_it_was(name):
    store = labelled(**{name: [7, 8]})
    readers = [
        lambda: store.trajectories(),
        lambda: store.trajectories()[:1],
        lambda: [*store.trajectories()],
    ]
    for value, read in enumerate(readers):
        before = everything(store).extras[name].tolist()
        held = read()
        store.annotate(everything(store).keys, **{name: [value] * 2})
        assert held[0].extras[name].tolist() == before
        assert store.trajectories()[0].extras[name].tolist() == [value] * 2


@pytest.mark.parametrize("name", ["rewards", "dist_inputs", "returns", "action", "terminated"])
def test_the_names_of_a_steps_own_fields_are_refused(name):
    with pytest.raises(rltask.Error, match=f"'{name}' names a step's own field"):
        labelled(**{name: [0, 0]})
