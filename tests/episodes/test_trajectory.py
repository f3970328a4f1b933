import collections
import tracemalloc

import numpy as np
import pytest

import rltask
from rltask import TimeStep, Trajectory
from tests.helpers import assert_same, episode

Pose = collections.namedtuple("Pose", "x y")


def test_a_whole_trajectory_has_one_more_observation_than_steps():
    trajectory = Trajectory(np.float32(10))
    trajectory.extend(5, np.float32([0.5]), 1, np.float32(11))
    trajectory.extend(6, np.float32([1.5]), 2, np.float32(12), terminated=True)
    trajectory.calculate_returns(0.5)
    f = np.float32
    expected = f([10, 11, 12]), np.array([5, 6]), f([[0.5], [1.5]]), f([1, 2]), f([2, 2]), f([1, 1])
    assert_same(trajectory.to_np(), rltask.TrajectoryNp(*expected))
    assert (len(trajectory), trajectory.total_return, trajectory.last_observation) == (3, 3, 12)
    assert trajectory[1] == TimeStep(11, 6, 2, 1.5, 2)
    assert trajectory[-1] == trajectory.timesteps[2] == TimeStep(12, None, None, None, 0)
    assert [step.action for step in trajectory.timesteps[:2]] == [5, 6]


def test_a_trajectory_of_no_steps_has_only_an_observation():
    assert_same(tuple(Trajectory(7).to_np()), (np.array([7]), None, None, None, None, None))


def test_a_slice_keeps_its_actions_and_its_parents_returns():
    whole = episode(0, 4, terminated=True)
    whole.calculate_returns(1)
    middle, end = whole[1:3], whole[-2:]
    assert (len(middle), middle.last_observation, middle.terminated) == (2, 2, False)
    assert middle.to_np().actions.tolist() == [1, 2]
    assert middle.to_np().returns.tolist() == [3, 2]
    assert middle[-1:].to_np().actions.tolist() == [2]
    assert end.terminated
    assert (end.to_np().observations.tolist(), end.to_np().actions.tolist()) == ([3, 4], [3])
    assert len(whole[3:1]) == len(whole[9:]) == 0


def test_a_slice_is_unchanged_when_its_parent_grows():
    whole = episode(0, 2)
    tail = whole[-1:]
    whole.extend(0.5, None, 1, np.float32(3))
    assert tail.timesteps[:] == [TimeStep(2)]


def test_a_suffix_allocates_only_its_own_rows():
    whole = episode(0, 200_000)
    tracemalloc.start()
    suffix = whole[-2:].to_np()
    last = whole.timesteps[-1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert suffix.observations[-1] == last.observation == 200_000
    assert peak < 20_000


def test_values_are_copied_in_and_out():
    buffer = np.zeros(1)
    trajectory = Trajectory(buffer)
    for _ in range(3):
        buffer += 1
        trajectory.extend(buffer, None, 0, buffer)
    trajectory.last_observation[:] = trajectory.to_np().observations[:] = -1
    assert trajectory.to_np().observations.ravel().tolist() == [0, 1, 2, 3]
    assert trajectory.to_np().actions.ravel().tolist() == [1, 2, 3]


def test_nests_keep_their_types_whatever_the_order_of_keys():
    trajectory = Trajectory(collections.OrderedDict(b=Pose(1, True), a=(np.uint8(2), None)))
    trajectory.extend({"go": 1}, None, 0, {"a": (np.uint8(3), None), "b": Pose(4, False)})
    pose = Pose(np.array([1, 4]), np.array([True, False]))
    expected = collections.OrderedDict(b=pose, a=(np.uint8([2, 3]), None))
    assert_same(trajectory.to_np().observations, expected)


def test_steps_without_dist_inputs_read_as_zeros_beside_those_with():
    trajectory = Trajectory(0)
    for dist_inputs in (None, [1.0, 2.0], None):
        trajectory.extend(0, dist_inputs, 0, 0)
    assert trajectory.to_np().dist_inputs.tolist() == [[0, 0], [1, 2], [0, 0]]


def test_extending_drops_returns_that_would_be_stale():
    trajectory = episode(0, 1)
    trajectory.calculate_returns(1)
    trajectory.extend(1, None, 1, 2)
    assert trajectory.to_np().returns is None


def test_a_terminal_step_at_the_time_limit_is_terminal():
    trajectory = episode(0, 1, terminated=True, truncated=True)
    assert (trajectory.terminated, trajectory.truncated) == (True, False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": float("nan")}, "reward is NaN"),
        ({"reward": 1e39}, "finite in float32"),
        ({"reward": [1, 2]}, "one real number"),
        ({"reward": None}, "reward is None"),
        ({"new_observation": np.zeros(2)}, r"observations has shape \(2,\).*shape \(\)"),
        ({"new_observation": {"a": 0}}, "same structure"),
        ({"action": None}, "actions is None"),
        ({"extras": [1]}, "must be a dict"),
        ({"terminated": np.ones(2)}, "one True or False"),
        ({"terminated": [False, False]}, "one True or False"),
        ({"truncated": "False"}, "truncated is 'False'"),
    ],
)
def test_a_refused_step_changes_nothing(change, message):
    trajectory = episode(0, 2)
    good = {"action": 0.5, "dist_inputs": 1.0, "reward": 1, "new_observation": 3}
    with pytest.raises(ValueError, match=message):
        trajectory.extend(**good | change)
    assert_same(trajectory.to_np(), episode(0, 2).to_np())


def test_from_arrays_names_the_field_whose_length_is_wrong():
    with pytest.raises(rltask.Error, match=r"observations/x has shape \(2,\).*3 rows"):
        Trajectory.from_arrays({"x": [0, 1]}, [0, 0], [1, 1])


def test_slices_and_ended_trajectories_take_no_more_steps():
    for trajectory in (episode(0, 2)[:2], episode(0, 2, truncated=True)):
        with pytest.raises(rltask.Error, match="read-only|has ended"):
            trajectory.extend(0, None, 0, 0)


def test_bad_positions_are_refused():
    with pytest.raises(IndexError):
        episode(0, 2)[3]
    with pytest.raises(rltask.Error, match="consecutive"):
        episode(0, 2)[::2]


def test_a_converter_may_box_none_or_compute_with_the_final_reward():
    def boxing(step):
        order = step.observation, step.action, step.dist_inputs, step.reward, step.discounted_return
        return tuple(map(np.array, order))

    def computing(step):
        return step.observation * 2, step.action + 1, None, step.reward / 2, None

    assert_same(episode(0, 2).to_np(boxing), episode(0, 2).to_np())
    arrays = episode(0, 2).to_np(computing)
    assert [arrays[i].tolist() for i in (0, 1, 3)] == [[0, 2, 4], [1, 2], [0.5, 0.5]]


def test_a_converter_that_returns_a_timestep_is_read_by_name():
    trajectory = episode(0, 2, dist_inputs=[7, 8])
    assert_same(trajectory.to_np(lambda step: step), trajectory.to_np())


def test_done_is_traxs_name_for_terminated_unless_a_limit_is_named_too():
    t, limited = rltask.Trajectory(0), rltask.Trajectory(0)
    t.extend(action=0, dist_inputs=0, reward=0, done=False, new_observation=1)
    t.extend(action=0, dist_inputs=0, reward=0, done=True, new_observation=2)
    limited.extend(0, None, 0, 1, done=True, truncated=True)
    assert (t.terminated, limited.terminated, limited.truncated) == (True, False, True)
