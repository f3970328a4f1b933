"""Data that disagrees with its space."""

import dm_env
import gymnasium
import numpy as np
import pytest
from dm_env import specs
from gymnasium.spaces import Box, Dict

import rltask
from rltask import ReplayStore, RLTask, Trajectory
from tests.helpers import assert_same, everything, write

ZEROS, PIXELS, SCALED = np.zeros(2), np.uint8([0, 200]), np.array([0, 200]) / 255


class Film(gymnasium.Env):
    """Shows some frames, of which the first is the reset's."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, *frames, space=None):
        self.frames, self.actions = frames, []
        self.observation_space = space or Box(0, 255, (2,), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.frames[0], {}

    def step(self, action):
        self.t += 1
        self.actions.append(action)
        return self.frames[self.t], 0, self.t == len(self.frames) - 1, False, {}


def collected(way, *frames, **options):
    """Returns the stored observations, and all that the policy saw."""
    n, seen = 2 if way == "steps" else 1, []
    task = RLTask(lambda: Film(*frames, **options), [], n_envs=n)
    for _ in range(2):
        if way == "steps":
            task.collect_steps(lambda o, _: (seen.append(o) or [0, 0], None), 2 * len(frames) - 2)
        else:
            task.collect_trajectories(lambda t: (seen.append(t.last_observation) or 0, None), 2)
    return task.store.trajectories()[-1].to_np().observations, seen


@pytest.fixture(params=["trajectories", "steps"])
def way(request):
    return request.param


@pytest.mark.parametrize("later", [PIXELS, [0, 200], np.float32(PIXELS)], ids=repr)
def test_observations_are_stored_and_shown_in_the_dtype_of_their_space(way, later):
    stored, seen = collected(way, ZEROS, later, later)
    assert {stored.dtype.name, *(each.dtype.name for each in seen)} == {"uint8"}
    assert stored.tolist() == [[0, 0], [0, 200], [0, 200]]


def test_so_is_each_part_of_a_nest(way):
    space = Dict(image=Box(0, 255, (2,), np.uint8), speed=Box(0, 1, ()))
    stored, _ = collected(
        way, {"image": ZEROS, "speed": 0}, {"image": PIXELS, "speed": 0.5}, space=space
    )
    assert (stored["image"].dtype, stored["speed"].dtype) == (np.uint8, np.float32)


def test_what_the_space_would_round_is_kept_and_pixels_stay_small(way):
    stored, _ = collected(way, ZEROS, SCALED, space=Box(0, 1, (2,)))
    assert stored.tolist() == [[0, 0], SCALED.tolist()]
    assert collected(way, PIXELS, ZEROS, space=Box(0, 255, (2,)))[0].dtype == np.uint8


def test_a_column_that_the_task_has_narrowed_widens_back(way):
    assert collected(way, ZEROS, ZEROS, SCALED)[0].tolist() == [[0, 0], [0, 0], SCALED.tolist()]


@pytest.mark.parametrize("frames", [(PIXELS, SCALED), (ZEROS, PIXELS, SCALED), (SCALED, PIXELS)])
def test_a_task_refuses_frames_on_two_scales(way, frames):
    with pytest.raises(rltask.Error, match="from 0 to 0.784314.*two scales"):
        collected(way, *frames)


def test_so_do_a_trajectory_and_a_store_which_stays_as_it_was(gather):
    store, pixels = ReplayStore(), Trajectory.from_arrays([PIXELS] * 2, [0], [0])
    writer = write(store, [PIXELS, ZEROS])
    scaled = Trajectory.from_arrays([SCALED] * 2, [0], [0])
    for give in (
        lambda: pixels.extend(0, None, 0, SCALED),
        lambda: writer.step(PIXELS, 0, SCALED),
        lambda: writer.step(PIXELS, 0, np.array([256, 0])),
        lambda: ReplayStore().add([pixels, scaled]),
        lambda: RLTask(Film(SCALED, SCALED), [pixels]).store.add(scaled),
    ):
        with pytest.raises(rltask.Error, match="observations is given both as uint8 arrays and"):
            give()
    assert (store.n_steps, everything(store).observations.dtype) == (1, np.uint8)


class Validating(dm_env.Environment):
    def __init__(self, spec, discount=0.0):
        self.spec, self.discount = spec, discount

    def reset(self):
        return dm_env.restart(np.float32(0))

    def step(self, action):
        for key, spec in self.spec.items():
            spec.validate(action[key])
        return dm_env.TimeStep(dm_env.StepType.LAST, 1.0, self.discount, np.float32(1))

    def observation_spec(self):
        return specs.Array((), np.float32)

    def action_spec(self):
        return self.spec


SPEC = {"pick": specs.DiscreteArray(3), "push": specs.BoundedArray((), np.float32, -1, 1)}


def test_dm_env_gets_actions_in_the_dtypes_of_its_specs():
    task = RLTask(Validating(SPEC))
    assert task.collect_trajectories(lambda _: ({"pick": 2, "push": 0.1}, None), 1) == 1
    assert task.collect_steps(lambda *_: ({"pick": [2], "push": [0.1]}, None), 1) == [1]


@pytest.mark.parametrize(
    ("discount", "terminated"),
    [({"a": 0.0}, True), ((0.0, [0, 0]), True), ({"a": 0.0, "b": 1.0}, False)],
)
def test_a_nested_last_discount_of_zero_terminates(discount, terminated):
    assert RLTask(Validating(SPEC, discount)).trajectories[0][0].terminated is terminated


def test_a_last_discount_that_is_no_number_is_refused():
    with pytest.raises(rltask.Error, match="discount is nan"):
        RLTask(Validating(SPEC, np.nan))


def test_integer_actions_reach_an_environment_in_its_dtype():
    env = Film(PIXELS, PIXELS)
    env.action_space = Box(0, 3, (1,), np.uint8)
    RLTask(env, []).collect_trajectories(lambda _: (np.int32([2]), None), 1)
    vector = RLTask(gymnasium.vector.SyncVectorEnv([lambda: env]), [])
    vector.collect_steps(lambda *_: (np.int32([[2]]), None), 1)
    assert [env.action_space.contains(action) for action in env.actions] == [True, True]


@pytest.mark.parametrize("name", ["terminated", "truncated"])
@pytest.mark.parametrize("flag", [np.nan, 0.5, np.inf])
def test_a_flag_that_is_neither_true_nor_false_is_refused(gather, name, flag):
    store = ReplayStore()
    writer, vector = write(store, [0, 1]), store.writer(1)
    vector.reset([0])
    for give in (
        lambda: Trajectory(0).extend(0, None, 0, 1, **{name: flag}),
        lambda: Trajectory.from_arrays([0, 1], [0], [0], **{name: flag}),
        lambda: writer.step(0, 0, 0, **{name: flag}),
        lambda: vector.step([0], [0], [0], **{name: np.array([flag])}),
        lambda: (ring := rltask.device.TrajectoryRing(1, 1)).insert(
            ring.init(0, 0),
            rltask.device.Rollout(*np.zeros((6, 1, 1), int))._replace(**{name: np.array([[flag]])}),
        ),
    ):
        with pytest.raises(rltask.Error, match=f"{name} is .* must be True or False"):
            give()
    assert store.n_steps == 1


def test_several_agents_are_told_that_each_needs_a_writer():
    from pettingzoo.test.example_envs import generated_agents_env_v0 as in_turn
    from pettingzoo.test.example_envs import generated_agents_parallel_v0 as at_once

    for make in (in_turn.env, at_once.parallel_env):
        with pytest.raises(rltask.Error, match="agents need a writer each"):
            RLTask(make, [])
    with pytest.raises(rltask.Error, match="agents need a writer each"):
        Trajectory(0).extend(0, None, {"red": 1, "blue": 0}, 1)


def test_pixels_after_floats_narrow_the_column_or_are_refused(gather, tmp_path):
    writer = write(store := ReplayStore(), [ZEROS, ZEROS])
    store.save(tmp_path / "s.pkl")
    writer.step(ZEROS, 0, PIXELS)
    store.save(tmp_path / "s.pkl")
    for each in (
        store,
        ReplayStore.load(tmp_path / "s.pkl"),
        ReplayStore.load(tmp_path / "s.pkl", mmap=True),
    ):
        assert_same(everything(each).next_observations, np.uint8([ZEROS, PIXELS]))
    scaled = Trajectory.from_arrays([SCALED] * 2, [0], [0])
    for give in (
        lambda: writer.step(ZEROS, 0, SCALED),
        lambda: write(ReplayStore(), [SCALED, SCALED, PIXELS]),
        lambda: Trajectory(SCALED).extend(0, None, 0, PIXELS),
        lambda: Trajectory.from_arrays([PIXELS, SCALED], [0], [0]),
        lambda: RLTask(Film(PIXELS, PIXELS), [scaled]).collect_trajectories(lambda _: (0, None), 1),
        lambda: rltask.datasets.from_d4rl(
            {"observations": [PIXELS], "next_observations": [SCALED]}
            | dict.fromkeys(["actions", "rewards", "terminals"], np.zeros(1))
        ),
    ):
        with pytest.raises(rltask.Error, match="two scales"):
            give()


def test_dm_env_gets_a_list_where_its_specs_are_one():
    env = Validating(list(SPEC.values()))
    env.step = lambda action: (
        env.__dict__.update(action=action) or dm_env.termination(0.0, np.float32(1))
    )
    RLTask(env)
    assert (type(env.action), [a.dtype.name for a in env.action]) == (list, ["int32", "float32"])
