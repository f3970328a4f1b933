import collections
import os
import pickle
import shutil
from pathlib import Path

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest

import rltask
from rltask import ReplayStore, RLTask, Trajectory
from rltask.checkpoint.format import manifest
from rltask.system import memory
from tests.helpers import (
    Counter,
    assert_same,
    contents,
    episode,
    flipping_each_byte,
    numbers,
    task_of,
)

Pose = collections.namedtuple("Pose", "x y")


@pytest.fixture
def path(tmp_path):
    task = task_of({3: [episode(3, 2)]})
    task.store.metadata["note"] = "hello"
    task.save_to_file(tmp_path / "task.pkl")
    return tmp_path / "task.pkl"


def test_a_loaded_task_draws_and_plays_what_the_saved_one_would_have(gather, path):
    def go_on(task, stream):
        def policy(trajectory):
            return task.action_space.sample(), None

        drawn = next(stream), task.play(policy).to_np()
        task.collect_trajectories(policy, 2, 3)
        counts = task.n_trajectories(), task.n_interactions(), task.gamma, task.max_steps
        return drawn, counts, contents(task.store), next(stream)

    saved = RLTask("CartPole-v1", 3, gamma=0.9, max_steps=12, n_replay_epochs=4, seed=1)
    loaded = RLTask("CartPole-v1", n_replay_epochs=4, seed=2)
    store = loaded.store
    streams = [task.trajectory_batch_stream(8, max_slice_length=3) for task in (saved, loaded)]
    go_on(saved, streams[0])
    saved.save_to_file(path)
    loaded.init_from_file(path)
    assert loaded.store is store
    assert_same(go_on(loaded, streams[1]), go_on(saved, streams[0]))


def test_what_is_loaded_replaces_all_and_is_not_pruned_until_the_next_write(path):
    task_of({e: [episode(e, 1)] for e in (4, 5, 6)}).save_to_file(path)
    task = task_of([episode(0, 1)], n_replay_epochs=1)
    task.init_from_file(path)
    assert task.store.epochs == [4, 5, 6]
    task.store.add(episode(7, 1))
    assert task.store.epochs == [6]


def test_a_store_comes_back_with_its_settings_and_opens_as_a_task(path):
    store = ReplayStore(gamma=0.5, n_replay_epochs=1)
    store.add(episode(1, 2))
    store.save(path)
    loaded, task = ReplayStore.load(path), task_of([])
    task.init_from_file(path)
    loaded.add(episode(2, 2), 1)
    assert (loaded.epochs, loaded.trajectories()[0][0].discounted_return) == ([1], 1.5)
    assert (task.gamma, numbers(task.trajectories[0])) == (0.5, [1])


def test_a_converter_sees_the_same_steps_after_a_load(path):
    def convert(step):
        return step.observation, step.action, int(step.dist_inputs is None), step.reward, None

    saved, loaded = (task_of([episode(1, 2)], timestep_to_np=convert) for _ in range(2))
    saved.store.add(episode(2, 2, dist_inputs=[1, 1]))
    saved.save_to_file(path)
    loaded.init_from_file(path)
    assert_same(*(next(task.trajectory_batch_stream(9)) for task in (saved, loaded)))


def rich_trajectory():
    observations = collections.OrderedDict(
        image=np.arange(12, dtype=np.uint8).reshape(3, 2, 2),
        id=np.full(3, 2**40 + 5),
        pose=Pose(np.array([True, False, True]), (np.float16([1, 2, 3]), None)),
    )
    return Trajectory.from_arrays(
        observations,
        {7: np.int32([1, 2])},
        [0, 0.5],
        dist_inputs=jnp.array([0.5, 1.5], jnp.bfloat16),
        extras={"state": np.ones((2, 3), np.complex64)},
        truncated=True,
    )


def assert_is_rich(store):
    ours, expected = store.trajectories()[0].to_np(), rich_trajectory().to_np()
    pose = ours.observations["pose"]
    assert (type(pose).__name__, pose._fields) == ("Pose", ("x", "y"))
    ours.observations["pose"] = Pose(*pose)
    assert_same(ours._replace(returns=None), expected)
    assert_same(next(store.slices(1, 2)).extras, {"state": np.ones((1, 2, 3), np.complex64)})
    assert store.trajectories()[0].truncated


def test_nests_and_dtypes_survive_and_match_the_originals_in_later_adds(gather, path):
    task_of([rich_trajectory()]).save_to_file(path)
    store = ReplayStore.load(path)
    store.add(rich_trajectory())
    assert store.n_steps == 4
    assert_is_rich(pickle.loads(pickle.dumps(store)))


def test_a_task_saved_in_format_1_still_opens():
    task = task_of([], seed=1)  # The save's is 0.
    task.init_from_file(Path(__file__).parents[1] / "data/format_1/task.pkl")
    assert task.store._core.generator.bit_generator.random_raw() == 11749869230777074271
    assert_is_rich(task.store)
    assert {epoch: len(held) for epoch, held in task.trajectories.items()} == {0: 2, 2: 1, 3: 0}
    assert (task.gamma, task.max_steps) == (0.5, 9)
    assert task.trajectories[2][0].to_np().returns.tolist() == [0.25, 0.5]
    assert_same(task.store.metadata, {"weights": [np.float32([1, 2])], "step": 3})


def test_a_store_saved_in_format_2_still_opens():
    store = ReplayStore.load(Path(__file__).parents[1] / "data/format_2/task.pkl")
    assert store._core.generator.bit_generator.random_raw() == 11749869230777074271
    batch = next(store.transitions(99, sampler=rltask.samplers.Prioritized(1, 1)))
    weights = dict(zip(batch.observations["n"][:, 1].tolist(), batch.weights, strict=True))
    assert weights == pytest.approx({12: 0.4, 13: 0.4, 20: 1.0, 21: 0.5, 23: 0.4})
    held = store.trajectories()
    seen = [t.to_np().observations for t in held]
    assert [o["n"].tolist() for o in seen] == [[11, 12], [20, 21, 22], [12, 13, 14], [22, 23, 24]]
    assert [(t.first_step, t.terminated, t.truncated) for t in held] == [
        (1, False, False),
        (0, False, False),
        (2, True, False),
        (2, False, True),
    ]
    assert (seen[1]["say"][0], seen[1]["ids"][0]) == ("é20", rltask.Ragged([0, 1], [0.5, 0.5]))
    assert (seen[1]["reply"].tolist(), seen[1]["reply_present"].tolist()) == (
        [0, 21, 22],
        [0, 1, 1],
    )
    assert (store.epochs, held[3].to_np().returns.tolist()) == ([0, 1], [1.5, 1])


@pytest.mark.parametrize("name", ["plain", "zstd"])
def test_a_store_saved_in_format_4_still_opens(name):
    store = ReplayStore.load(Path(__file__).parents[1] / f"data/format_4/{name}.pkl")
    seen = [t.to_np().observations for t in store.trajectories()]
    assert [o["n"].tolist() for o in seen] == [[10, 11, 12], [12, 13], [20, 21]]
    assert (seen[1]["say"].tolist(), store.epochs) == (["é12", "é13"], [0, 1])
    batch = next(store.transitions(4, sampler=rltask.samplers.Passes(shuffle=False)))
    assert (batch.extras["note"].tolist(), store.metadata) == ([0, 7, 0, 0], {"step": 3})


def test_a_store_saved_in_shards_in_format_4_still_opens():
    store = ReplayStore.load(Path(__file__).parents[1] / "data/format_4/shards.pkl")
    assert [numbers(store.trajectories([epoch])) for epoch in store.epochs] == [[1, 2], [3, 4]]
    batch = next(store.transitions(99, sampler=rltask.samplers.Prioritized(1, 1)))
    assert batch.weights.tolist() == np.where(batch.actions == 200, 0.25, 1).tolist()
    assert (store.metadata, store.trajectories()[0][0].discounted_return) == ({"step": 3}, 1.5)


def test_a_store_too_large_for_the_memory_is_refused_before_it_is_read(path, monkeypatch):
    monkeypatch.setattr(memory, "SURELY_FITS", 0)
    monkeypatch.setattr(memory, "_read_number", lambda *_: 1)
    assert_refused(path, "task.pkl", "does not fit in memory.*mmap=True")


def test_a_save_over_format_1_replaces_all_its_files(tmp_path):
    path = shutil.copytree(Path(__file__).parents[1] / "data/format_1", tmp_path / "a") / "task.pkl"
    store = ReplayStore.load(path)
    store.save(path)
    assert {pickle.loads(file.read_bytes())["version"] for file in path.parent.glob("*.pkl")} == {5}
    assert_same(*(next(each.slices(9, 2)) for each in (store, ReplayStore.load(path))))


def another_task():
    return task_of([episode(9, 1)], gamma=0.25)


def assert_refused(path, name, message="", task=None):
    task = task or another_task()
    with pytest.raises(rltask.Error, match=f"{name}.*{message}") as raised:
        task.init_from_file(path)
    assert isinstance(raised.value, OSError)
    assert isinstance(raised.value, FileNotFoundError) == (not path.exists())
    assert (numbers(task.store.trajectories()), task.gamma, task.store.metadata) == ([9], 0.25, {})


@pytest.mark.parametrize("name", ["task.pkl", "task_epoch3.pkl", "task_metadata.pkl"])
def test_any_damage_is_reported_by_name_and_changes_nothing(path, name):
    file, task = path.with_name(name), another_task()
    for _ in flipping_each_byte(file):
        assert_refused(path, name, task=task)
    data = file.read_bytes()
    for damaged in [data[:-1], data[:40], b"", data + b"."]:
        file.write_bytes(damaged)
        assert_refused(path, name)
    file.unlink()
    assert_refused(path, name, "missing")


def rewrite(path, change):
    contents = pickle.loads(path.read_bytes())
    del contents["checksum"]
    change(contents)
    path.write_bytes(manifest.dumps(contents))


def test_a_newer_format_is_refused_by_name(path):
    rewrite(path, lambda contents: contents.update(version=6))
    assert_refused(path, "task.pkl", "format version 6.*Upgrade")


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m["epochs"][0]["parts"][0].update(file="../task_epoch3.pkl"),
        lambda m: m["epochs"][0]["parts"][0].update(trajectories=2**40),
        lambda m: m["epochs"][0]["parts"].append(m["epochs"][0]["parts"][0]),
        lambda m: m["epochs"][0].update(id=4),
        lambda m: m["schema"]["actions"].update(columns=[("|O", ())]),
        lambda m: m["schema"]["actions"].update(columns=[("<f4", (2**40,))]),
        lambda m: m["task"].update(generators=[]),
        lambda m: m["schema"]["actions"].update(columns=[("<f4,(", ())]),
        lambda m: m["epochs"][0]["parts"][0].update(compression="zstd"),
        lambda m: m.update(shards=[m]),
        lambda m: m.update(lanes=[2]),
        lambda m: m.pop("generator"),
        lambda m: m.update(next_id=1),
        lambda m: m.update(amendments=np.int64([1, 0, 0]).tobytes()),
        lambda m: m.update(amendments=np.int64([7, 0, 1]).tobytes()),
        lambda m: m["settings"].update(stack={"k": 0}),
        lambda m: m.update(priorities=m["metadata"]),
        lambda m: m["settings"].update(kept_epochs="all"),
        lambda m: m["task"].update(statistics=("dict", [("obs_rms", 1)])),
        lambda m: m.pop("task"),
    ],
)
def test_a_manifest_that_makes_no_sense_is_refused(path, change):
    rewrite(path, change)
    assert_refused(path, "task.*pkl", "damaged")


@pytest.mark.parametrize(
    "data", [b"a,b\n1,2\n", pickle.dumps({"gamma": 1}), pickle.dumps(["rltask"])]
)
def test_a_file_that_is_not_a_saved_task_is_refused(path, data):
    path.write_bytes(data)
    assert_refused(path, "task.pkl", "not a saved task")


def test_a_part_a_folder_and_a_pipe_are_not_saved_tasks(path):
    os.mkfifo(path.with_name("pipe"))
    for other in (path.with_name("task_epoch3.pkl"), path.parent, path.with_name("pipe")):
        assert_refused(other, other.name, "not a saved task")


def test_loading_runs_no_code(path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("ran")),)

    rewrite(path, lambda contents: contents.update(task=Payload()))
    assert_refused(path, "task.pkl", "refused")
    assert not path.with_name("ran").exists()


def test_a_task_saved_in_format_5_still_opens():
    path = Path(__file__).parents[1] / "data/format_5/task.pkl"
    task = RLTask(lambda: gymnasium.wrappers.NormalizeObservation(Counter()), [])
    task.init_from_file(path)
    task.store.add(task.trajectories[2], 3)
    assert (task.store.epochs, task.n_interactions(), task.observation_space.shape) == (
        [0, 3],
        6,
        (1, 2),
    )
    assert (round(task.env.obs_rms.count), task.env.obs_rms.mean.round(2).tolist()) == (8, [1.5])
    mapped = ReplayStore.load(path, mmap=True)
    assert mapped.trajectories()[0].to_np().actions.tolist() == list(range(3400))


@pytest.mark.parametrize("mmap", [False, True])
def test_packs_patches_frames_and_a_writer_saved_in_format_5_still_open(mmap):
    store = ReplayStore.load(Path(__file__).parents[1] / "data/format_5/store.pkl", mmap=mmap)
    batch = next(store.transitions(1, sampler=rltask.samplers.Prioritized(1, 1), stack=3))
    assert batch.observations[0, :, 0].tolist() == [3, 4, 5]
    assert {name: own.tolist() for name, own in batch.extras.items()} == {"h": [-5], "note": [7]}
    store.writer(name="actor").step(24, 1, np.zeros(256, np.uint8), extras={"h": 24})
    assert (store.epochs, store.compression) == ([1, 2, 3, 4, 5], "zstd")
    assert store.trajectories()[-1].to_np().actions.tolist() == [20, 21, 22, 23, 24]
