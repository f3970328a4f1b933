"""A pickle holds versioned plain data, and names only public things."""

import collections
import copy
import gc
import gzip
import importlib
import io
import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import rltask
from rltask import compat
from tests.helpers import Counter
from tests.release import record

PUBLIC = ["rltask", "rltask.task", "rltask.samplers", "rltask.compat"]
SAMPLE = Path(__file__).parent / "data" / "objects_5.pkl.gz"
Pair = collections.namedtuple("Pair", "left right")


def names_in(data):
    named = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    Listing(io.BytesIO(data)).load()
    return {pair for pair in named if pair[0].startswith("rltask")}


def assert_names_only_public_things(value):
    for module, name in names_in(pickle.dumps(value)):
        assert module in PUBLIC
        assert name in importlib.import_module(module).__all__


def test_a_pickle_names_only_public_things_and_opens_whole():
    for value in record.objects().values():
        assert_names_only_public_things(value)
        assert repr(record.facts(pickle.loads(pickle.dumps(value)))) == repr(record.facts(value))


def test_the_sample_of_this_version_opens_whole():
    objects, expected = pickle.loads(gzip.decompress(SAMPLE.read_bytes()))
    assert repr(record.facts(objects)) == repr(expected)


def test_a_loaded_stores_namedtuples_pickle_without_their_class(tmp_path):
    store = rltask.ReplayStore()
    store.add(rltask.Trajectory.from_arrays(Pair(np.arange(3), np.ones(3)), [0, 1], [1, 1]))
    store.save(tmp_path / "store.pkl")
    loaded = rltask.ReplayStore.load(tmp_path / "store.pkl")
    assert_names_only_public_things([loaded, batch := next(loaded.slices(1, 2))])
    assert pickle.loads(pickle.dumps(batch)).observations.left.tolist() == [[0, 1]]


def test_a_writer_and_its_store_stay_together():
    store = rltask.ReplayStore()
    assert_names_only_public_things(pair := (store.writer(), store))
    writer, store = pickle.loads(pickle.dumps(pair))
    writer.reset(0)
    writer.step(0, 1.0, 1)
    assert store.n_steps == 1


class Named(rltask.RLTask):
    pass


@pytest.mark.parametrize("cls", [Named, compat.RLTask])
def test_a_task_keeps_its_class_and_the_users_attributes(cls):
    task = cls(Counter(3), 2)
    task.note = {"of": task}
    again = pickle.loads(pickle.dumps(task))
    assert (type(again), again.note["of"], again.store.n_steps) == (cls, again, 6)


def test_a_shallow_copy_is_the_same_store():
    store = rltask.ReplayStore()
    copy.copy(store).add(rltask.Trajectory.from_arrays([0, 1], [0], [1]))
    assert store.n_steps == 1


def test_a_later_version_is_refused():
    blank, state = rltask.Ragged([]), rltask.Ragged([1]).__getstate__()
    with pytest.raises(rltask.Error, match="version 6. Upgrade rltask"):
        blank.__setstate__(state | {"rltask_version": 6})


def test_stored_trajectories_pickle_as_a_list_and_a_stream_says_that_it_does_not():
    store = rltask.RLTask(Counter(3), 2).store
    next(stream := store.transitions(1))
    assert [len(t) for t in pickle.loads(pickle.dumps(store.trajectories()[1:]))] == [4]
    with pytest.raises(rltask.Error, match="Make a new one from the store"):
        copy.deepcopy(stream)


@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_task_with_environments_in_other_processes_refuses_a_copy_and_goes_on():
    task = rltask.RLTask(gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="async"), [])
    with pytest.raises(rltask.Error, match="save_to_file"):
        copy.deepcopy(task)
    gc.collect()
    task.collect_steps(lambda *_: (np.zeros(2, int), None), 4)
    task.close()
    assert task.store.n_steps == 4
