"""The classes in which steps come and go."""

import dataclasses
import pickle
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
import pytest

import rltask
from rltask import ReplayStore, Trajectory, learners
from rltask.device import prefetch
from tests.helpers import Counter, everything


class Pair(NamedTuple):
    x: Any
    y: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Plain:
    x: Any
    y: Any

    def __post_init__(self):
        assert np.ndim(self.x) == 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    x: Any
    y: Any
    unit: str = dataclasses.field(default="m", metadata={"static": True})


def written(store, cls):
    writer = store.writer()
    writer.reset(cls(0, {"z": 0.5}))
    for t in (1, 2):
        writer.step(0, 0, cls(t, {"z": t + 0.5}))
    return store


@pytest.mark.parametrize("cls", [Plain, Registered])
def test_a_dataclass_comes_back_in_its_class(cls):
    store = written(ReplayStore(), cls)
    for each in (store, pickle.loads(pickle.dumps(store))):
        [batch] = prefetch(each.transitions(2, sampler=rltask.samplers.Passes(shuffle=False)))
        seen = batch.next_observations
        assert (type(seen), seen.x.tolist(), seen.y["z"].tolist()) == (cls, [1, 2], [1.5, 2.5])
        assert isinstance(seen.x, jax.Array)
        assert each.trajectories()[0].last_observation == cls(2, {"z": 2.5})


def test_a_static_field_is_kept_and_may_not_change():
    t = Trajectory(Registered(0, 0, "km"))
    t.extend(0, None, 0, Registered(1, 1, "km"))
    assert jax.jit(lambda o: o.x * len(o.unit))(t.to_np().observations).tolist() == [0, 2]
    with pytest.raises(rltask.Error, match="unit='m'.*unit='km'"):
        t.extend(0, None, 0, Registered(2, 2))


@pytest.mark.parametrize("how", ["writer", "add"])
@pytest.mark.parametrize("cls", [Pair, Plain, Registered])
def test_a_loaded_store_takes_up_the_real_class(cls, how, tmp_path):
    (first := written(ReplayStore(), cls)).save(tmp_path / "s.pkl")
    store = ReplayStore.load(tmp_path / "s.pkl")
    assert everything(store).observations.x.tolist() == [0, 1]
    stream, loaded = store.transitions(1), store.trajectories()[0]
    store.add(loaded)
    assert type(next(stream).observations) is not cls
    written(store, cls) if how == "writer" else store.add(first.trajectories()[0])
    store.add(loaded)
    assert type(next(stream).observations) is cls
    store.save(tmp_path / "s.pkl")
    assert ReplayStore.load(tmp_path / "s.pkl").n_steps == 8


def test_a_learner_takes_dataclasses():
    env = gymnasium.wrappers.TransformObservation(Counter(), lambda o: Plain(o[0], o.copy()), None)
    agent = learners.AWR(rltask.RLTask(env), steps_per_epoch=3, updates_per_epoch=1, slice_length=3)
    assert agent.train_epoch(1)[0] == [3]


@pytest.mark.parametrize(
    ("first", "second"),
    [((1, 2), (1, 2, 3)), ((1,), ()), ({"a": ()} | {"b": 0}, {"a": (1,), "b": 0})],
)
def test_tuples_whose_length_varies_are_pointed_to_ragged(first, second):
    with pytest.raises(rltask.Error, match="rltask.Ragged"):
        Trajectory(first).extend(0, None, 0, second)
