"""`collect_steps`, and the extras that either way of collecting records."""

import cloudpickle
import gin
import numpy as np
import pytest

import rltask
from rltask import RLTask
from tests.helpers import Counter, assert_same, contents, everything, task_of, zero_policy


def ones(observations, context):
    return np.ones(1, int), None


def lengths(task):
    return [(len(t) - 1, t.truncated) for t in task.store.trajectories()]


def test_episodes_go_on_across_calls_and_epochs_and_returns_are_of_whole_ones():
    task = task_of([])
    assert [task.collect_steps(ones, 2, epoch) for epoch in (1, 1, 2)] == [[], [3], [3]]
    assert [task.n_interactions([epoch]) for epoch in (1, 2)] == [4, 2]
    assert (task.n_interactions(), task.n_trajectories()) == (6, 2)
    assert everything(task.store).next_observations.ravel().tolist() == [1, 2, 3] * 2


def test_a_recurrent_policy_gets_its_context_and_its_state_is_stored():
    task, seen = task_of([]), []

    def policy(observations, context):
        seen.append([member.item() for member in context])
        return [1], observations, {"state": observations + 10}

    task.collect_steps(policy, 4)
    assert seen == [[True, 0, 0], [False, 1, 1], [False, 1, 1], [True, 0, 0]]
    batch = everything(task.store)
    assert_same(
        (batch.dist_inputs, batch.extras), (batch.observations, {"state": batch.observations + 10})
    )


def fail_in_policy(task):
    with pytest.raises(ZeroDivisionError):
        task.collect_steps(lambda *_: 1 / 0, 1)


@pytest.mark.parametrize(
    "interruption",
    [
        lambda task: task.play(zero_policy),
        lambda task: task.collect_trajectories(zero_policy, 1, 2) and task.remove_epoch(2),
        fail_in_policy,
    ],
)
def test_whatever_else_uses_the_environment_truncates_the_open_episode(interruption):
    task = task_of([])
    task.collect_steps(ones, 2)
    interruption(task)
    task.collect_steps(ones, 3)
    assert lengths(task) == [(2, True), (3, False)]


@pytest.mark.parametrize("by_pickle", [False, True])
def test_an_episode_saved_half_way_is_never_joined_to_the_next(tmp_path, by_pickle):
    saved, loaded = (RLTask(Counter(99), [], max_steps=7) for _ in range(2))
    saved.collect_steps(ones, 3)
    saved.save_to_file(tmp_path / "task.pkl")
    loaded.collect_steps(ones, 1)
    loaded.init_from_file(tmp_path / "task.pkl")
    loaded = cloudpickle.loads(cloudpickle.dumps(saved)) if by_pickle else loaded
    loaded.collect_steps(ones, 7)
    assert lengths(loaded) == [(3, True), (7, True)]


def test_a_task_saved_between_episodes_goes_on_as_an_unbroken_one(tmp_path):
    tasks = [RLTask("CartPole-v1", max_steps=7, max_replay_steps=10, seed=seed) for seed in (0, 1)]
    tasks[0].collect_steps(ones, 14)
    tasks[0].save_to_file(tmp_path / "task.pkl")
    tasks[1].init_from_file(tmp_path / "task.pkl")
    for _ in range(5):
        for task in tasks:
            task.collect_steps(ones, 3)
        assert_same(*((next(t.store.transitions(8, n_step=2)), contents(t.store)) for t in tasks))


@pytest.mark.parametrize(("options", "epochs"), [({}, [1, 2, 3]), ({"n_replay_epochs": 1}, [3])])
def test_a_step_cap_turns_pruning_by_epoch_off_unless_it_is_asked_for(options, epochs):
    gin.bind_parameter("RLTask.max_replay_steps", 5)
    task = RLTask(Counter(), **options)
    for epoch in (1, 2, 3):
        task.collect_steps(ones, 2, epoch)
    assert task.store.epochs == epochs


def test_an_action_without_its_first_axis_is_refused():
    with pytest.raises(rltask.Error, match=r"actions has shape \(\).*first axis"):
        task_of([]).collect_steps(lambda *_: (0, None), 1)


class Informative(Counter):
    def step(self, action):
        *outcome, _ = super().step(action)
        infos = [{"x": 1.0, "y": 0}, {"x": 2.0, "episode": {"r": 2.0}}]
        return *outcome, infos[int(self.state[0]) - 1]


@pytest.mark.parametrize("by_steps", [False, True])
def test_only_the_named_info_is_recorded_and_a_missing_one_is_reported(by_steps):
    def collect(keys):
        task = RLTask(Informative(2), [], info_keys=keys)
        if by_steps:
            task.collect_steps(lambda *_: ([0], None, {"own": [5]}), 2)
        else:
            task.collect_trajectories(lambda _: (0, None, {"own": 5}), 1)
        return task.trajectories[1][0].extras

    assert_same(collect(["x"]), {"x": np.array([1.0, 2.0]), "own": np.array([5, 5])})
    with pytest.raises(rltask.Error, match="At step 1 .* info has no 'y'"):
        collect(["x", "y"])
    with pytest.raises(rltask.Error, match="info_keys='x'"):
        collect("x")


def test_evaluating_in_the_middle_of_an_episode_changes_nothing_that_is_collected():
    tasks = [RLTask("CartPole-v1", [], seed=0) for _ in range(2)]
    for task in tasks:
        for _ in range(9):
            task.collect_steps(lambda *_, task=task: ([task.action_space.sample()], None), 5)
            if task is tasks[0]:
                task.play(zero_policy)
    assert_same(*(contents(task.store) for task in tasks))
