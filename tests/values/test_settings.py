import inspect

import gin
import numpy as np
import pytest

import rltask
from rltask import ReplayStore, RLTask, compat, learners
from tests.helpers import Counter, episode, task_of, zero_policy

MAKERS = {
    "store": ReplayStore,
    "task": lambda: RLTask(Counter),
    "compat": lambda: compat.RLTask(Counter),
    "learner": lambda: learners.DQN(RLTask(Counter)),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_each_setting_can_be_read_and_assigning_to_it_works_or_raises(kind):
    made = MAKERS[kind]()
    for name in inspect.signature(type(made)).parameters.keys() - {"timestep_to_np"}:
        before = getattr(made, name)
        if name == "n_replay_epochs":
            made.n_replay_epochs = 5
            assert getattr(made, "store", made).n_replay_epochs == 5
            continue
        with pytest.raises(AttributeError, match=f"Make a new .* with {name}=7"):
            setattr(made, name, 7)
        assert getattr(made, name) == before


def test_settings_read_as_they_were_given_or_loaded(tmp_path):
    given = {"gamma": 0.5, "num_stacked_frames": 2, "max_replay_steps": 9, "info_keys": ()}
    task = RLTask(Counter, **given)
    assert {name: getattr(task, name) for name in given} == given
    task.save_to_file(tmp_path / "task.pkl")
    store = ReplayStore.load(tmp_path / "task.pkl")
    assert (store.gamma, store.stack.k, store.max_replay_steps) == (0.5, 2, 9)
    gin.parse_config("DQN.n_step = 7")
    assert learners.DQN(task).n_step == 7


def test_an_assigned_limit_on_epochs_applies():
    task = RLTask(Counter)
    task.n_replay_epochs = 2
    for epoch in (1, 2, 3):
        task.collect_trajectories(zero_policy, 1, epoch)
    assert task.store.epochs == [2, 3]


@pytest.mark.parametrize("two", [2.0, np.float32(2), np.array(2.0)], ids=repr)
def test_any_whole_number_serves_as_a_count(two):
    task = RLTask(Counter, two, max_steps=two, n_envs=two, max_replay_steps=1e6, seed=two)
    task.collect_steps(lambda *_: ([0, 0], None), two * 2, two)
    batch = next(task.store.slices(two, two, epochs=[two], stack=two))
    assert (batch.observations.shape, task.max_replay_steps) == ((2, 2, 2, 1), 10**6)
    assert next(task.store.transitions(two, n_step=two)).mask.shape == (2,)


def test_a_count_in_gin_may_be_written_with_an_exponent():
    gin.parse_config("RLTask.max_replay_steps = 1e6")
    assert repr(RLTask(Counter).max_replay_steps) == "1000000"


@pytest.mark.parametrize("bad", [2.5, np.inf, np.nan, True, "2"])
def test_anything_else_does_not(bad):
    with pytest.raises(rltask.Error, match="must be an integer"):
        ReplayStore(max_replay_steps=bad)


def test_a_choice_of_no_epochs_has_nothing_but_in_traxs_streams():
    task = task_of([episode(1, 2)])
    for stream in (task.store.transitions(1, epochs=[]), task.store.slices(1, 1, epochs=[])):
        with pytest.raises(rltask.NotEnoughData, match="chooses no epoch"):
            next(stream)
    assert (len(task.store.trajectories([])), task.n_interactions([]), task.n_trajectories([])) == (
        0,
        0,
        0,
    )
    assert next(task.trajectory_batch_stream(1, epochs=[])).actions.tolist() == [[100, 101]]
    assert len(next(task.trajectory_stream([]))) == 2


def test_an_epoch_that_the_limit_has_passed_is_refused_before_anything_is_played():
    task, old = RLTask(env := Counter(), []), compat.RLTask(env, 0)
    for each in (task, old):
        each.collect_trajectories(zero_policy, 1, epoch_id=10)
    played, writer = len(env.actions), task.store.writer()
    writer.reset(np.zeros(1))
    for write in (
        lambda: task.collect_trajectories(zero_policy, 1, 1),
        lambda: task.collect_steps(lambda *_: ([0], None), 1, 9),
        lambda: old.collect_trajectories(zero_policy, 1),
        lambda: task.store.add(task.trajectories[10], 1),
        lambda: task.trajectories.update({1: []}),
        lambda: writer.step(0, 0, np.ones(1), epoch=1),
    ):
        with pytest.raises(rltask.Error, match="epoch 10 is held.*Go on from epoch 11"):
            write()
    assert (len(env.actions), task.store.epochs, task.store.n_steps) == (played, [10], 3)


def test_a_stream_and_a_writer_cannot_change_either():
    store = ReplayStore()
    for made, name in ((store.transitions(3), "batch_size"), (store.writer(), "n_envs")):
        with pytest.raises(AttributeError, match=f"with {name}=5"):
            setattr(made, name, 5)


def test_a_folder_that_holds_no_save_is_pointed_to_the_data_sets(tmp_path):
    with pytest.raises(rltask.Error, match="from_minari"):
        RLTask(Counter, tmp_path)
