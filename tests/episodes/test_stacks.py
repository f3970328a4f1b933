import gymnasium
import numpy as np
import pytest

import rltask
from rltask import ReplayStore, RLTask, Stack, Trajectory
from rltask.samplers import Passes
from tests.helpers import Counter, assert_same, distinct, everything, write

pytestmark = pytest.mark.usefixtures("gather")


def test_the_first_frame_repeats_until_others_push_it_out():
    store = ReplayStore(stack=3)
    write(store, [5, 6], writer=write(store, [1, 2, 3, 4, 0]))
    assert everything(store).observations.tolist() == [
        [1, 1, 1],
        [1, 1, 2],
        [1, 2, 3],
        [2, 3, 4],
        [5, 5, 5],
    ]
    assert everything(store, stack=Stack(1, fields=())).observations.tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("fill", "before"), [("zeros", 0), ("first", 7)])
def test_no_frame_comes_from_the_episode_before(fill, before):
    store = ReplayStore()
    write(store, [7, 8], "terminated", writer=write(store, [1, 2, 3], "terminated"))
    batch = everything(store, stack=Stack(4, fill))
    assert batch.observations[-1].tolist() == [before] * 3 + [7]
    assert batch.next_observations[-1].tolist() == [before] * 2 + [7, 8]


@pytest.mark.parametrize(
    ("stack", "expected"),
    [
        (Stack(3, "zeros", -1), [[0, 1, 3], [0, 2, 4]]),
        (Stack(3, "first", -1), [[1, 1, 3], [2, 2, 4]]),
        (Stack(3), [[1, 2], [1, 2], [3, 4]]),
    ],
)
def test_each_leaf_has_its_own_stack_on_either_axis(stack, expected):
    frames, store = np.array([[1, 2], [3, 4]]), ReplayStore()
    store.add(Trajectory.from_arrays({"a": frames, "b": -frames}, [0], [0]))
    assert_same(
        everything(store, stack=stack).next_observations,
        {"a": np.array([expected]), "b": -np.array([expected])},
    )


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8", "c16"])
@pytest.mark.parametrize("k", [1, 3, 4])
def test_the_last_axis_is_the_first_moved(dtype, k):
    store = ReplayStore()
    store.add(
        Trajectory.from_arrays(np.arange(1, 241).astype(dtype).reshape(6, 8, 5), [0] * 5, [0] * 5)
    )
    first, last = (next(store.slices(2, 6, stack=Stack(k, "zeros", axis))) for axis in (0, -1))
    assert first.observations.shape == (2, 6, k, 8, 5)
    assert_same(last.observations, np.moveaxis(first.observations, 2, -1))


def test_a_cut_changes_no_stack_and_the_stores_own_outlives_the_epoch_before(tmp_path):
    store = ReplayStore(stack=3, n_replay_epochs=1)
    writers = [write(store, range(start, start + 6), epoch=0) for start in (0, 10)]
    store.save(tmp_path / "s.pkl")
    for t in (5, 6):
        for start, writer in zip((0, 10), writers, strict=True):
            writer.step(0, 0, start + t + 1, epoch=1)
    store.save(tmp_path / "s.pkl")
    for each in (store, ReplayStore.load(tmp_path / "s.pkl")):
        assert each.epochs == [1]
        assert everything(each).observations.tolist() == [
            [3, 4, 5],
            [13, 14, 15],
            [4, 5, 6],
            [14, 15, 16],
        ]
        assert everything(each, stack=4).observations.tolist() == [[3, 4, 5, 6], [13, 14, 15, 16]]
        with pytest.raises(rltask.NotEnoughData, match="the 4 frames before it"):
            next(each.transitions(1, stack=5))


def test_a_slice_that_is_added_is_not_taken_for_the_start_of_an_episode():
    store = ReplayStore(stack=2)
    store.add(Trajectory.from_arrays(range(6), range(5), range(5))[2:])
    assert everything(store).observations.tolist() == [[2, 3], [3, 4]]


@pytest.mark.parametrize("by_steps", [False, True])
def test_the_policy_sees_the_stacks_that_the_learner_gets_and_frames_are_stored_once(by_steps):
    task, seen = RLTask("CartPole-v1", [], num_stacked_frames=3, max_steps=6, seed=0), []
    if by_steps:
        task.collect_steps(lambda stacks, _: seen.append(stacks[0]) or ([0], None), 12)
    else:
        task.collect_trajectories(lambda t: seen.append(t.last_observation) or (0, None), 2)
    assert task.observation_space.shape == seen[0].shape == (4, 3)
    assert_same(everything(task.store).observations, np.array(seen))
    assert distinct(
        next(task.trajectory_batch_stream(200, max_slice_length=1)).observations[:, 0]
    ) == distinct(seen)
    stream = task.trajectory_stream(max_slice_length=2)
    assert distinct(
        np.concatenate([next(stream).to_np().observations for _ in range(99)])
    ) == distinct(seen)
    assert task.store.nbytes == 14 * (16 + 8 + 4 + 4)


def test_slices_of_a_played_trajectory_and_a_converter_see_stacks_too():
    def convert(step):
        return step.observation.sum(), step.action, None, step.reward, step.discounted_return

    task = RLTask(Counter(4), [], num_stacked_frames=3, timestep_to_np=convert)
    played = task.play(lambda t: (0, None))
    assert played[2:][1:].to_np().observations.tolist() == [[[1, 2, 3]], [[2, 3, 4]]]
    assert played[1:][0].observation.tolist() == [[0, 0, 1]]
    task.store.add(played)
    batch = next(task.trajectory_batch_stream(1, include_final_state=True))
    assert batch.observations.tolist() == [[0, 1, 3, 6, 9]]


@pytest.mark.parametrize("name", ["FrozenLake-v1", "Blackjack-v1", "MountainCar-v0"])
def test_a_stack_lies_in_the_tasks_observation_space(name):
    task = RLTask(gymnasium.make(name), [], num_stacked_frames=2, max_steps=2)
    assert task.play(lambda _: (0, None)).last_observation in task.observation_space


def test_ten_thousand_atari_steps_take_71_megabytes():
    store = ReplayStore(stack=4, max_replay_steps=10_000)
    episode = Trajectory.from_arrays(np.ones((101, 84, 84), np.uint8), [0] * 100, [0] * 100)
    for _ in range(130):
        store.add(episode)
    assert store.nbytes == 10_100 * (84 * 84 + 16)
    batch = next(store.transitions(2, sampler=Passes()))
    assert batch.observations.shape == batch.next_observations.shape == (2, 4, 84, 84)


@pytest.mark.parametrize(
    "options",
    [{"k": 0}, {"fill": "zero"}, {"axis": 1}, {"fields": "actions"}, {"fields": ["action"]}],
    ids=str,
)
def test_a_bad_stack_is_named(options):
    with pytest.raises(rltask.Error, match=f"{next(iter(options))}="):
        Stack(**{"k": 2} | options)


def test_a_trajectory_after_a_cut_takes_its_earlier_frames_to_another_store(tmp_path):
    stack = Stack(3, fields=("observations", "actions"))
    first, second = ReplayStore(stack=stack), ReplayStore(stack=stack)
    writer = write(first, [0])
    for t in range(6):
        writer.step(t, t, t + 1, epoch=t // 2)
    second.add(first.trajectories())
    second.save(tmp_path / "s.pkl")
    for store in (second, ReplayStore.load(tmp_path / "s.pkl")):
        assert_same(*(everything(each)._replace(keys=None) for each in (store, first)))
