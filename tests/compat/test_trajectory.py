import copy
import pickle

import numpy as np
import pytest

import rltask
from rltask import compat
from tests.compat.helpers import episode, plain
from tests.helpers import Counter, zero_policy

STEP = {"action": 0, "reward": 1, "done": False, "dist_inputs": None}


def test_a_trajectory_without_steps_has_only_its_observation():
    empty = compat.Trajectory(5)
    assert (len(empty), empty.done, empty.total_return, list(empty.timesteps)) == (1, False, 0, [])
    assert empty.to_np(margin=3) == ([5], *[None] * 7)
    with pytest.raises(ValueError, match="no step"):
        empty.done = True


@pytest.mark.parametrize(
    ("length", "expected"), [(1, [103]), (2, [102, 103]), (9, range(100, 104))]
)
def test_a_suffix_has_the_last_observations(length, expected):
    suffix = episode(1, 3).suffix(length)
    assert (len(suffix), suffix.to_np().observation.tolist()) == (len(expected), list(expected))


def test_a_suffix_and_its_parent_change_apart():
    parent = episode(1, 2, done=False)
    suffix = parent.suffix(2)
    suffix.extend(7, **STEP)
    parent.extend(8, **STEP | {"done": True})
    assert (suffix.to_np().observation.tolist(), suffix.done) == ([101, 102, 7], False)
    assert (parent.to_np().observation.tolist(), parent.done) == ([100, 101, 102, 8], True)


def test_returns_are_not_integers_and_skip_the_discount_where_the_mask_says():
    made = episode(1, 2, done=False)
    made.extend(0, env_info=compat.EnvInfo(discount_mask=False), **STEP)
    made.extend(0, **STEP)
    assert made.to_np().return_ is None
    made.calculate_returns(0.5)
    assert [step.return_ for step in made.timesteps] == [2, 2, 2, 1]
    assert made.timesteps[-2].env_info == (1, 0)


def test_returns_that_were_given_are_stored_and_others_follow_the_tasks_gamma():
    spared = episode(2, 2, env_info=compat.EnvInfo(1, 0))
    first = compat.RLTask(Counter(), [episode(1, 2, return_=7), spared, episode(3, 2)], gamma=0.5)
    second = compat.RLTask(Counter(), first.trajectories[0][1:], gamma=0.25)
    returns = [
        t.to_np(0).return_.tolist() for task in (first, second) for t in task.trajectories[0]
    ]
    assert returns == [[7, 7], [2, 1], [1.5, 1], [2, 1], [1.25, 1]]


def test_done_can_be_set_and_nothing_follows_it():
    made = episode(1, 2, done=False)
    made.done = True
    assert [step.done for step in made.timesteps] == [False, True]
    with pytest.raises(rltask.Error, match="has ended"):
        made.extend(0, **STEP)
    made.done = False
    made.extend(0, **STEP)
    assert plain(pickle.loads(pickle.dumps(made)).to_np()) == plain(made.to_np())


def test_a_stored_trajectory_refuses_a_change_that_would_be_lost():
    task = compat.RLTask(Counter(), [episode(1, 2)])
    stored = task.trajectories[0][0]
    with pytest.raises(rltask.Error, match="read-only"):
        stored.done = False
    [own] = copy.deepcopy(task.trajectories)[0]
    own.calculate_returns(0)
    assert (own.timesteps[0].return_, stored.timesteps[0].return_) == (1, np.float32(1.99))


def test_play_cuts_at_max_steps_and_goes_on_from_an_observation():
    env = Counter(5)
    first = compat.play(env, zero_policy, max_steps=2)
    second = compat.play(env, lambda _: [1, None], last_observation=first.last_observation)
    assert (first.done, first.to_np().observation.ravel().tolist()) == (False, [0, 1, 2])
    assert (second.done, second.to_np().observation.ravel().tolist()) == (True, [2, 3, 4, 5])
