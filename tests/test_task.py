import copy
import json
from pathlib import Path

import cloudpickle
import gin
import numpy as np
import pytest

import rltask
from rltask import RLTask, Trajectory
from tests.helpers import (
    Counter,
    assert_same,
    contents,
    episode,
    numbers,
    run_python,
    task_of,
    zero_policy,
)

TRAX = json.loads((Path(__file__).parent / "data/slices_2020.json").read_text())


def trax_trajectory(name):
    given = TRAX["trajectories"][name]
    observations = np.float32(given["observations"])
    trajectory = Trajectory(observations[0])
    for t, action in enumerate(given["actions"]):
        dist_inputs = given["dist_inputs"] and np.float32(given["dist_inputs"][t])
        trajectory.extend(action, dist_inputs, given["rewards"][t], observations[t + 1])
    return trajectory


def as_set(slices):
    return {json.dumps(fields, sort_keys=True) for fields in slices}


@pytest.mark.parametrize("name", TRAX["trajectories"])
def test_slices_equal_those_of_the_real_trax(gather, name):
    task = task_of([trax_trajectory(name)], gamma=TRAX["gamma"])
    cases = [case for case in TRAX["cases"] if case["trajectory"] == name]
    assert len(cases) == 10
    for case in cases:
        options = {key: case[key] for key in ("max_slice_length", "include_final_state")}
        stream = task.trajectory_stream(**options)
        drawn = [next(stream).to_np()._asdict() for _ in range(12 * len(case["slices"]))]
        listed = [{k: None if v is None else v.tolist() for k, v in s.items()} for s in drawn]
        assert as_set(listed) == as_set(case["slices"])

        # A batch has one width, so its final state has zeros where Trax's has no row.
        batch, rows = next(task.trajectory_batch_stream(200, **options))._asdict(), []
        for i, steps in enumerate(batch["mask"].sum(axis=1).astype(int)):
            rest = {k: v[i] for k, v in batch.items() if v is not None and k != "observations"}
            assert not any(v[steps:].any() for v in rest.values())
            row = dict.fromkeys(batch) | {k: v[:steps].tolist() or None for k, v in rest.items()}
            rows.append(row | {"observations": batch["observations"][i].tolist()})
        assert as_set(rows) == as_set(case["slices"])


def test_collecting_epoch_e_keeps_the_ids_above_e_minus_n():
    task = RLTask(Counter(), n_replay_epochs=2)
    held = []
    for epoch in (1, 2, 2, 5, 4):
        task.collect_trajectories(zero_policy, 1, epoch)
        held.append(list(task.trajectories))
    assert held == [[0, 1], [1, 2], [1, 2], [5], [4, 5]]


def test_a_new_limit_and_initial_epochs_wait_for_the_next_write():
    task = task_of({e: [episode(e, 1)] for e in (2, 0, 1)}, n_replay_epochs=1)
    task.set_n_replay_epochs(2)
    assert task.store.epochs == [0, 1, 2]
    task.store.add(episode(3, 1))
    assert numbers(task.store.trajectories()) == [1, 2, 3]


def test_counters_count_all_collected_steps_or_those_that_epochs_hold():
    task = RLTask(Counter(3), 5)
    assert (task.n_trajectories(), task.n_interactions(), task.n_interactions([0])) == (0, 0, 15)
    task.collect_trajectories(zero_policy, 2, 1)
    task.collect_trajectories(zero_policy, 1, 2)
    assert (task.n_trajectories(), task.n_interactions()) == (3, 9)
    assert (task.n_trajectories([-1]), task.n_interactions([2]), task.n_interactions([1])) == (
        1,
        3,
        0,
    )


@pytest.mark.parametrize(
    ("initial", "held"), [(0, {0: 1}), (3, {0: 3}), ([], {}), ({4: []}, {4: 0})]
)
def test_initial_trajectories_fill_epoch_zero(initial, held):
    assert {e: len(ts) for e, ts in task_of(initial).trajectories.items()} == held


def test_hand_built_trajectories_get_returns_only_if_they_have_none():
    own = episode(1, 2)
    own.calculate_returns(1)
    task = task_of([episode(0, 2), own], gamma=0.5)
    assert [t[0].discounted_return for t in task.trajectories[0]] == [1.5, 2]


def test_evaluation_leaves_collection_as_it_would_have_been():
    def collected(evaluate):
        task = RLTask("CartPole-v1", seed=3, gamma=0.5)

        def policy(trajectory):
            return task.action_space.sample(), None

        if evaluate:
            played = task.play(policy, max_steps=2)
            assert (played.truncated, played[0].discounted_return) == (True, 1.5)
        task.collect_trajectories(policy, 3)
        return contents(task.store), task.n_interactions()

    assert_same(collected(True), collected(False))


def test_close_closes_both_environments():
    made = []
    task = RLTask(lambda: made.append(Counter()) or made[-1])
    task.play(zero_policy)
    task.close()
    assert [env.closed for env in made] == [True, True]


def test_without_a_seed_numpys_global_one_decides():
    def batch(seed):
        np.random.seed(seed)  # noqa: NPY002
        return next(RLTask("CartPole-v1", 3).trajectory_batch_stream(4, max_slice_length=2))

    assert_same(batch(1), batch(1))
    assert (batch(1).observations != batch(2).observations).any()


def doubling(step):
    return step.observation * 2, step.action, step.dist_inputs, step.reward, step.discounted_return


def test_timestep_to_np_runs_once_per_position_and_only_for_batches(gather):
    calls = []
    task = task_of([episode(1, 3)], timestep_to_np=lambda s: calls.append(s) or doubling(s))
    stream = task.trajectory_batch_stream(1, epochs=[-1])
    task.store.add(episode(2, 2, dist_inputs=[1.0, 2.0]), 1)
    for _ in range(3):
        assert next(stream).observations.tolist() == [[400, 402]]
    assert len(calls) == 4 + 3
    assert next(task.store.slices(1, 2, epochs=[1])).observations.tolist() == [[200, 201]]
    assert next(task.trajectory_stream([1]))[0].observation == 200
    task.timestep_to_np = None
    assert next(stream).observations.tolist() == [[200, 201]]
    task.timestep_to_np = lambda s: ({"x": s.observation}, *doubling(s)[1:])
    assert next(stream).observations["x"].tolist() == [[200, 201]]


def test_a_failing_converter_changes_nothing():
    def picky(step):
        return doubling(step) if step.observation < 200 else "no"

    task = task_of([episode(1, 2)], timestep_to_np=picky, n_replay_epochs=None)
    stream = task.trajectory_batch_stream(1)
    with pytest.raises(ZeroDivisionError):
        task.timestep_to_np = lambda step: 1 / 0
    task.store.add(episode(2, 2), 1)
    for _ in range(2):
        with pytest.raises(rltask.Error, match="timestep_to_np returned 'no'"):
            next(stream)
    assert (task.timestep_to_np, task.store.epochs) == (picky, [0, 1])
    task.remove_epoch(1)
    assert next(stream).observations.tolist() == [[200, 202]]


def test_converted_steps_follow_writers_eviction_and_loads(tmp_path):
    task = RLTask(
        lambda: Counter(7), [], timestep_to_np=doubling, max_replay_steps=20, n_envs=2, seed=0
    )
    converted = task.trajectory_batch_stream(64, max_slice_length=1)
    for turn in range(30):
        task.collect_steps(lambda *_: (np.zeros(2, int), None), 6)
        if turn == 10:
            task.save_to_file(tmp_path / "task.pkl")
        if turn == 20:
            task.init_from_file(tmp_path / "task.pkl")
        held = {2 * x for t in task.store.trajectories() for x in t.to_np().observations[:-1].flat}
        assert set(next(converted).observations.ravel().tolist()) <= held


@pytest.mark.parametrize(
    "bad",
    [
        {"gamma": 1.01},
        {"gamma": -0.1},
        {"gamma": float("nan")},
        {"gamma": "0.9"},
        {"max_steps": 0},
        {"max_steps": 2.5},
        {"n_replay_epochs": 0},
        {"initial_trajectories": -1},
        {"initial_trajectories": "run/task.pkl"},
        {"num_stacked_frames": 0},
        {"timestep_to_np": 3},
        {"dm_suite": "yes"},
        {"seed": -1},
    ],
    ids=str,
)
def test_a_bad_argument_is_named_with_its_value(bad):
    [(name, value)] = bad.items()
    with pytest.raises(ValueError, match=f"{name}={value!r}") as raised:
        RLTask(Counter(), **bad)
    assert isinstance(raised.value, rltask.Error)


@pytest.mark.parametrize(("n", "epoch", "message"), [(0, 1, "n=0"), (1, -1, "epoch_id=-1")])
def test_a_bad_collection_is_refused_before_it_plays(n, epoch, message):
    task = task_of([])
    with pytest.raises(rltask.Error, match=message):
        task.collect_trajectories(zero_policy, n, epoch)
    assert task.env.actions == []


def test_gin_binds_the_bare_name_even_beside_another_rltask():
    code = """
import gin, rltask
@gin.configurable(module="trax.rl.task")
def RLTask(gamma=None): pass
gin.parse_config("RLTask.env = 'CartPole-v1'\\nRLTask.gamma = 0.5")
print(rltask.RLTask().gamma, rltask.RLTask.__module__)
"""
    assert run_python(code).split() == ["0.5", "rltask.task"]


def test_a_configured_task_can_be_sent_to_another_process(tmp_path):
    gin.parse_config(["RLTask.env = 'CartPole-v1'", "RLTask.gamma = 0.9"])
    task = RLTask()
    next(task.trajectory_batch_stream(1))
    (tmp_path / "sent").write_bytes(cloudpickle.dumps(task))
    code = """
import pickle, sys
task = pickle.load(open(sys.argv[1], "rb"))
print(task.gamma, task.collect_trajectories(lambda _: (0, None), 2))
print(next(task.trajectory_batch_stream(4)).observations.sum())
"""
    expected = [0.9, task.collect_trajectories(zero_policy, 2)]
    expected.append(next(task.trajectory_batch_stream(4)).observations.sum())
    assert run_python(code, tmp_path / "sent").split() == [str(value) for value in expected]


def test_a_deep_copy_goes_its_own_way():
    task = task_of([episode(1, 2)])
    other = copy.deepcopy(task)
    other.store.add(episode(2, 2))
    task.store.add(episode(3, 2))
    assert (numbers(other.trajectories[0]), numbers(task.trajectories[0])) == ([1, 2], [1, 3])


def test_importing_rltask_loads_no_heavy_package():
    loaded = run_python("import rltask, sys; print(*sys.modules)").split()
    assert "gin" in loaded
    assert not {"jax", "gymnasium", "gym", "dm_env", "optax", "matplotlib"} & set(loaded)
