import operator

import pytest

import rltask
from tests.helpers import episode, numbers, task_of


@pytest.fixture
def task():
    return task_of({0: [episode(0, 2)], 1: [episode(1, 2)]})


def held(task):
    return {epoch: numbers(task.store.trajectories([epoch])) for epoch in task.store.epochs}


def test_appending_in_any_way_reaches_the_store(task):
    view = task.trajectories[0]
    view.append(episode(2, 1))
    task.trajectories[0].extend([episode(3, 1)])
    task.trajectories[0] += [episode(4, 1)]
    task.trajectories.setdefault(5, []).append(episode(5, 1))
    assert held(task) == {0: [0, 2, 3, 4], 1: [1], 5: [5]}
    assert (len(view), numbers([view[-1], *view[1:3]])) == (4, [4, 2, 3])


def test_assigning_and_deleting_reach_the_store(task):
    task.trajectories[1] = task.trajectories[0] + task.trajectories[1]
    task.trajectories[2] = task.trajectories[1][1:]
    del task.trajectories[0]
    assert held(task) == {1: [0, 1], 2: [1]}
    task.trajectories = {7: task.trajectories[2]}
    assert held(task) == {7: [1]}
    task.trajectories.clear()
    assert task.trajectories == {}


def test_assigning_prunes_as_collecting_does(task):
    task.set_n_replay_epochs(2)
    task.trajectories[2] = [episode(2, 1)]
    assert list(held(task)) == [1, 2]


def test_a_list_taken_out_keeps_its_trajectories_and_refuses_more(task):
    taken = task.trajectories.pop(0)
    task.trajectories[3] = taken
    assert held(task) == {1: [1], 3: [0]}
    with pytest.raises(rltask.Error, match="no longer epoch 0"):
        taken.append(episode(9, 1))


def test_asking_for_a_missing_epoch_does_not_create_it(task):
    with pytest.raises(KeyError, match="Epoch 4 is not held"):
        task.trajectories[4]
    assert 4 not in task.trajectories


@pytest.mark.parametrize(
    "change",
    [
        lambda view: view.pop(),
        lambda view: view.clear(),
        lambda view: view.insert(0, episode(2, 1)),
        lambda view: operator.setitem(view, 0, episode(2, 1)),
        lambda view: operator.delitem(view, 0),
        lambda view: view[0].extend(0, None, 0, 0),
        lambda view: view[0].calculate_returns(0.5),
        lambda view: view.append("not a trajectory"),
    ],
)
def test_a_change_that_cannot_be_honoured_raises(task, change):
    with pytest.raises(rltask.Error):
        change(task.trajectories[0])
    assert held(task) == {0: [0], 1: [1]}


def test_a_refused_assignment_keeps_the_old_epoch(task):
    with pytest.raises(rltask.Error, match="shape"):
        task.trajectories[0] = [episode(2, 1), rltask.Trajectory([0, 0])]
    assert held(task) == {0: [0], 1: [1]}
