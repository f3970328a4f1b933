"""Which steps have dist_inputs and extras."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from rltask import ReplayStore, RLTask, Stack, Trajectory
from rltask.samplers import Passes
from tests.helpers import Counter, everything

RELEASE = Path(__file__).parents[1] / "data/release_0.1.0"


def test_the_random_first_episode_is_marked(gather):
    task = RLTask(Counter(2), n_replay_epochs=None)
    assert everything(task.store).has_dist_inputs is None
    task.collect_trajectories(lambda _: (0, 0.0, {"log_prob": 0.0}), 1)
    batch = everything(task.store, next_step=True)
    assert batch.has_dist_inputs.tolist() == batch.has_extras.tolist() == [False, False, True, True]
    assert batch.next_has_extras.tolist() == [False, False, True, False]
    [slices] = task.store.slices(2, 3, sampler=Passes(shuffle=False))
    assert slices.has_extras.tolist() == [[False] * 3, [True, True, False]]


@pytest.mark.parametrize("n_envs", [None, 1])
def test_each_step_has_its_own_marks_which_go_wherever_it_goes(gather, n_envs, tmp_path):
    store, given = ReplayStore(), [None, 0.0, 0.0, None, None, 0.0]
    writer, row = store.writer(n_envs), np.atleast_1d if n_envs else np.float64
    writer.reset(row(0.0))
    for value in given:
        more = {"extras": {"x": row(0.0)}} if value is None else {"dist_inputs": row(value)}
        writer.step(row(0.0), row(0.0), row(0.0), **more)
        store.save(tmp_path / "s.pkl")
    (other := ReplayStore()).add(pickle.loads(pickle.dumps(store.trajectories()[0])))
    for each in (store, other, ReplayStore.load(tmp_path / "s.pkl")):
        batch = everything(each)
        assert batch.has_extras.tolist() == [value is None for value in given]
        assert (batch.has_dist_inputs != batch.has_extras).all()


def test_a_mark_is_stacked_with_its_field():
    t = Trajectory(0)
    for extras in (None, {"x": 0}):
        t.extend(0, None, 0, 0, extras=extras)
    (store := ReplayStore()).add(t)
    marks = everything(store, stack=Stack(2, fields=("extras",))).has_extras
    assert marks.tolist() == [[False, False], [False, True]]


@pytest.mark.parametrize("mmap", [False, True])
def test_a_save_of_the_release_tells_by_trajectory_also_once_it_is_saved_over(mmap, tmp_path):
    path = shutil.copytree(RELEASE / "trained/AWR", tmp_path / "run") / "task.pkl"
    for _ in range(2):
        batch = everything(store := ReplayStore.load(path, mmap=mmap))
        assert batch.has_dist_inputs.tolist() == batch.dist_inputs.any(axis=1).tolist()
        assert batch.has_dist_inputs.any()
        store.save(path)


def test_the_steps_of_a_pickle_of_the_release_count_as_having_extras():
    store = pickle.loads((RELEASE / "pickles/store.pkl").read_bytes())
    assert everything(store).has_extras.all()
    assert everything(ReplayStore.load(RELEASE / "saves/store.pkl")).has_extras.all()
