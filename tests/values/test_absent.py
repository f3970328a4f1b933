"""Observations with a part that is None on some steps, as a recommender's are."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rltask
from rltask import ReplayStore, RLTask, Trajectory
from tests.helpers import assert_same, contents, everything


class Recommender(gymnasium.Env):
    """Shaped like RecSim: candidates' ids keep changing, and there is no response at first."""

    action_space = spaces.MultiDiscrete([2, 2])

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(None), {}

    def step(self, action):
        self.t += 1
        response = ({"click": 1, "watch_time": 2.5}, {"click": 0, "watch_time": 0.0})
        return self.observe(response), 1.0, self.t == 2, False, {"env": self}

    def observe(self, response):
        doc = {str(7 + self.t): np.array([1, 2]), str(10 + self.t): np.array([3, 4])}
        return {"user": np.float32([self.t]), "doc": doc, "response": response}


def encoded(is_declared=True):
    one = spaces.Dict(click=spaces.Discrete(2), watch_time=spaces.Box(0, 9, ()))
    space = spaces.Dict(response=spaces.Tuple([one, one])) if is_declared else None
    return gymnasium.wrappers.TransformObservation(
        Recommender(), lambda o: o | {"doc": np.stack(list(o["doc"].values()))}, space
    )


@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize("by_steps", [True, False])
@pytest.mark.parametrize("frames", [1, 2])
def test_a_recommender_round_trips(gather, tmp_path, is_declared, by_steps, frames):
    task, seen = RLTask(encoded(is_declared), [], num_stacked_frames=frames), []
    if by_steps:
        task.collect_steps(lambda o, _: seen.append(o) or ([[0, 1]], None), 4)
    else:
        task.collect_trajectories(lambda t: seen.append(t.last_observation) or ([0, 1], None), 2)
    if is_declared:
        assert [o["response_present"].flat[-1] for o in seen] == [False, True] * 2
    task.save_to_file(tmp_path / "task.pkl")
    loaded = ReplayStore.load(tmp_path / "task.pkl")
    assert_same(contents(loaded), contents(task.store))
    batch = everything(loaded, stack=rltask.Stack(1, fields=()))
    now, then = batch.observations, batch.next_observations
    assert now["doc"][0].tolist() == [[1, 2], [3, 4]]
    assert (now["response_present"].tolist(), then["response_present"].all()) == (
        [0, 1, 0, 1],
        True,
    )
    assert_same(now["response"][0]["click"], np.array([0, 1, 0, 1]))
    assert now["response"][0]["watch_time"].tolist() == [0, 2.5, 0, 2.5]
    assert [part["click"][0] for part in then["response"]] == [1, 0]


def test_ids_that_change_are_no_field_names():
    with pytest.raises(rltask.Error, match="same structure"):
        RLTask(Recommender())


@pytest.mark.parametrize("order", [(None, 5), (5, None)])
def test_a_part_that_first_appears_or_goes_missing_later_keeps_saved_steps_right(tmp_path, order):
    store = ReplayStore()
    for part in order:
        trajectory = Trajectory({"a": part, "z": 1})
        trajectory.extend(0, None, 0, {"a": part, "z": 2})
        store.add(trajectory)
        store.save(tmp_path / "s.pkl")
    present = np.array([part is not None for part in order])
    expected = {"a": 5 * present, "a_present": present, "z": np.array([1, 1])}
    assert_same(everything(ReplayStore.load(tmp_path / "s.pkl")).observations, expected)


def test_a_key_that_the_flag_needs_is_refused():
    with pytest.raises(rltask.Error, match="needs 'a_present' for a flag"):
        Trajectory({"a": None, "a_present": 7}).extend(0, None, 0, {"a": 0, "a_present": 8})
