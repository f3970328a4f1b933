"""`time_limit`, under which `max_steps` only cuts."""

import numpy as np
import pytest

import rltask
from rltask import ReplayStore, RLTask
from tests.helpers import Counter, distinct, everything, zero_policy


def outline(trajectories):
    return [(t.first_step, int(t[0].observation[0]), len(t) - 1, t.truncated) for t in trajectories]


def by_trajectories(task, steps, epoch):
    task.collect_trajectories(zero_policy, -(-steps // 2), epoch)


def by_steps(task, steps, epoch):
    task.collect_steps(lambda *_: ([0], None), steps, epoch)


EITHER_WAY = pytest.mark.parametrize("collect", [by_trajectories, by_steps])


@EITHER_WAY
def test_an_episode_goes_on_after_a_cut_until_its_time_limit(gather, collect, tmp_path):
    task = RLTask(Counter(99), [], max_steps=2, time_limit=5, n_replay_epochs=None)
    collect(task, 4, 1)
    collect(task, 3, 2)
    task.save_to_file(tmp_path / "task.pkl")
    for store in (task.store, ReplayStore.load(tmp_path / "task.pkl")):
        held = store.trajectories()
        assert outline(held[:3]) == [(0, 0, 2, False), (2, 2, 2, False), (4, 4, 1, True)]
        assert [t.episode_id == held[0].episode_id for t in held] == [True, True, True, False]
        assert everything(store, n_step=9).steps.tolist() == [2, 1, 2, 1, 1, 2, 1]
        assert not any(t.terminated for t in held)


@EITHER_WAY
@pytest.mark.parametrize("limit", [{"n_replay_epochs": 1}, {"max_replay_steps": 6}])
def test_a_cut_never_changes_a_stack(gather, collect, limit, tmp_path):
    task = RLTask(Counter(99), [], max_steps=2, time_limit=99, num_stacked_frames=4, **limit)
    for epoch in (1, 2, 3):
        collect(task, 4, epoch)
    task.save_to_file(tmp_path / "task.pkl")
    for store in (task.store, ReplayStore.load(tmp_path / "task.pkl")):
        stacks = distinct(next(store.transitions(200)).observations[:, 0])
        assert stacks[-3:] == [[t - 3, t - 2, t - 1, t] for t in (9, 10, 11)]
        assert (np.diff(stacks) == 1).all()


def test_the_policy_goes_on_from_the_random_start_and_sees_its_frames():
    task, seen = RLTask(Counter(99), 2, max_steps=1, time_limit=9, num_stacked_frames=4), []
    task.collect_trajectories(
        lambda t: seen.append(t.last_observation[0].tolist()) or (0, [1.0]), 3
    )
    assert seen == [[0, 0, 1, 2], [0, 1, 2, 3], [1, 2, 3, 4]]
    assert task._initial_trajectories == 2


@pytest.mark.parametrize(("env", "start"), [(lambda: Counter(99), 2), (Counter(99), 0)])
def test_an_evaluation_plays_a_whole_episode_and_never_joins_two(env, start):
    task = RLTask(env, 1, max_steps=2, time_limit=5)
    played = [task.play(zero_policy, limit) for limit in (None, 3, 9)]
    assert outline(played) == [(0, 0, 5, True), (0, 0, 3, True), (0, 0, 5, True)]
    task.collect_trajectories(zero_policy, 1)
    assert outline(task.trajectories[1]) == [(start, start, 2, False)]


def test_an_error_a_load_or_stepping_begins_a_new_episode(tmp_path):
    task = RLTask(Counter(99), 1, max_steps=2, time_limit=9)
    task.save_to_file(tmp_path / "task.pkl")

    def fail():
        with pytest.raises(ZeroDivisionError):
            task.collect_trajectories(lambda t: (1 // (2 - len(t)), None), 1)

    for disturb in (fail, lambda: task.init_from_file(tmp_path / "task.pkl")):
        disturb()
        task.collect_trajectories(zero_policy, 1)
        assert outline(task.trajectories[1])[-1] == (0, 0, 2, False)
    by_steps(task, 1, 2)
    by_trajectories(task, 1, 2)
    assert outline(task.trajectories[2]) == [(0, 0, 1, True), (0, 0, 2, False)]


def test_a_load_brings_the_time_limit_with_max_steps(tmp_path):
    RLTask(Counter(99), [], max_steps=2, time_limit=5).save_to_file(tmp_path / "task.pkl")
    task = RLTask(Counter(99), [])
    task.init_from_file(tmp_path / "task.pkl")
    task.collect_trajectories(zero_policy, 2)
    assert (task.time_limit, outline(task.trajectories[1])[1]) == (5, (2, 2, 2, False))


@pytest.mark.parametrize(("given", "kept"), [(0, 0), (3, 3), ([], 0)])
def test_the_agents_of_2020_can_read_the_initial_count(given, kept):
    assert RLTask(Counter(), given)._initial_trajectories == kept


def pieces_of_one_episode(first):
    store = rltask.ReplayStore()
    (writer := store.writer()).reset(first)
    for t in range(4):
        writer.step(0, 1, first + t + 1, epoch=t, terminated=t == 3)
    return list(store.trajectories())


def test_the_pieces_that_come_in_one_call_stay_one_episode():
    ours, theirs = pieces_of_one_episode(0), pieces_of_one_episode(10)
    assert ours[0].episode_id == theirs[0].episode_id
    store = rltask.ReplayStore(stack=3)
    store.add([*ours[::-1], *theirs, *theirs])
    store.add(ours[1])
    ids = [t.episode_id for t in store.trajectories()]
    assert [ids.index(own) for own in ids] == [0] * 4 + [4] * 4 + [8] * 4 + [12]
    assert everything(store).observations[:4].tolist() == [
        [1, 2, 3],
        [0, 1, 2],
        [0, 0, 1],
        [0, 0, 0],
    ]
    task = rltask.RLTask("CartPole-v1", dict(enumerate([piece] for piece in ours)))
    assert len({t.episode_id for t in task.store.trajectories()}) == 1
