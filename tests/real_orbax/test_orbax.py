"""Stores and tasks as items of real Orbax checkpoints, on a local disk."""

import contextlib
import errno
import os
import shutil
import threading
import types

import numpy as np
import orbax.checkpoint as ocp
import pytest

import rltask
from rltask.checkpoint import linking
from rltask.checkpoint.files.local import LocalFile
from rltask.checkpoint.format import parts
from rltask.errors import InvalidArgument, InvalidFile, MissingFile
from rltask.orbax import ReplayRestore, ReplaySave
from rltask.samplers import Prioritized
from tests.helpers import assert_same, contents, episode, everything, numbers
from tests.test_docs import WITH_ORBAX, assert_keeps_its_promises


class Manager:
    def __init__(self, folder, keep=None, **options):
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, **options)
        self.own = ocp.CheckpointManager(folder, options=options)
        self.wait = self.own.wait_until_finished

    def begin(self, step, **items):
        self.own.save(step, args=ocp.args.Composite(**items))

    def save(self, step, **stores):
        self.begin(step, **{name: ReplaySave(store) for name, store in stores.items()})
        self.wait()

    def restore(self, step, **items):
        return self.own.restore(step, args=ocp.args.Composite(**items) if items else None)


class Checkpointer(Manager):
    def __init__(self, folder, keep=None):
        policy = keep and ocp.v1.training.preservation_policies.LatestN(keep)
        self.own = ocp.v1.training.Checkpointer(folder, preservation_policy=policy)
        self.wait = self.own.wait

    def begin(self, step, **items):
        self.own.save_checkpointables_async(step, items)

    def restore(self, step, **items):
        return self.own.load_checkpointables(step, items or None)


@pytest.fixture(params=[Manager, Checkpointer])
def opened(request, tmp_path):
    """Makes one of Orbax's two savers."""
    with contextlib.ExitStack() as stack:

        def make(keep=None, kind=request.param, **options):
            saver = kind(tmp_path, keep, **options)
            stack.callback(saver.own.close)
            return saver

        yield make


@pytest.fixture
def traffic(monkeypatch):
    """Lists the epochs' files that saves write, and the files that they read through."""
    seen, publish, check = (
        types.SimpleNamespace(written=[], read=[]),
        LocalFile.publish,
        parts.check,
    )

    def publishing(file, chunks):
        seen.written += [file.name] * ("epoch" in file.name)
        publish(file, chunks)

    monkeypatch.setattr(LocalFile, "publish", publishing)
    monkeypatch.setattr(parts, "check", lambda *a: (seen.read.append(a[0].name), check(*a)))
    return seen


def grown(store, *epochs, first=0):
    for epoch in epochs:
        store.add(episode(first + epoch, 5), epoch)
    return store


def files_of(*epochs):
    return [f"task_epoch{epoch}.pkl" for epoch in epochs]


def test_the_docs_example_resumes_bit_for_bit(tmp_path):
    assert_keeps_its_promises(WITH_ORBAX, tmp_path)


def test_a_step_has_the_store_as_it_was_at_the_call(opened, monkeypatch):
    store, saver = grown(rltask.ReplayStore(seed=0, n_replay_epochs=2), 0, 1), opened()
    keys, go, write = everything(store).keys, threading.Event(), linking.Deferred.write
    store.update_priorities(keys, np.arange(10) + 1)
    store.annotate(keys, score=np.arange(10))
    store.metadata["n"] = 1
    monkeypatch.setattr(linking.Deferred, "write", lambda *a: (go.wait(30), write(*a)))
    saver.begin(1, replay=ReplaySave(store))
    expected = next(store.transitions(64, sampler=Prioritized()))
    store.update_priorities(keys, np.ones(10))
    store.annotate(keys, score=np.zeros(10, int))
    store.metadata["n"] = 2
    grown(store, 2, 3)
    go.set()
    saver.wait()
    restored = saver.restore(1, replay=ReplayRestore())["replay"]
    assert_same(next(restored.transitions(64, sampler=Prioritized())), expected)
    assert (restored.epochs, restored.metadata) == ([0, 1], {"n": 1})


def test_only_new_steps_are_written_though_one_checkpoint_is_kept(opened, traffic, tmp_path):
    a, b, saver = rltask.ReplayStore(), rltask.ReplayStore(n_replay_epochs=2), opened(keep=1)
    for step in range(8, 12):  # Through 9 and 10, which sort the other way as text.
        saver.save(step, a=grown(a, step), b=grown(b, step, first=50))
    saver.own.close()
    assert [folder.name for folder in tmp_path.iterdir()] == ["11"]
    assert sorted(file.name for file in tmp_path.glob("11/b/*epoch*")) == files_of(10, 11)

    saver = opened(keep=1)
    restored = saver.restore(11)
    for step in (12, 13):
        saver.save(step, a=grown(restored["a"], step), b=grown(restored["b"], step, first=50))
    assert sorted(traffic.written) == sorted(2 * files_of(*range(8, 14)))
    assert not traffic.read
    assert numbers(saver.restore(13)["a"].trajectories()) == list(range(8, 14))
    assert numbers(saver.restore(13)["b"].trajectories()) == [62, 63]


def test_later_steps_leave_an_earlier_one_as_it_was(opened):
    store, saver, expected = grown(rltask.ReplayStore(), 0), opened(), {}
    for step in range(3):
        store.add(episode(10 + step, 3), 0)
        store.annotate(everything(store).keys[step : step + 1], score=[step + 1.0])
        saver.save(step, replay=store)
        expected[step] = everything(store)
    for step, batch in expected.items():
        assert_same(everything(saver.restore(step)["replay"]), batch)


def test_a_failed_save_makes_no_step_and_the_next_links_to_the_one_before(
    opened, traffic, monkeypatch, tmp_path
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store, saver = rltask.ReplayStore(), opened(keep=1)
    saver.save(0, replay=grown(store, 0))
    with monkeypatch.context() as patch:
        patch.setattr(LocalFile, "commit", full)
        with pytest.raises(OSError, match="No space left"):
            saver.save(1, replay=grown(store, 1))
    assert not (tmp_path / "1").exists()
    (saver := opened(keep=1)).save(1, replay=store)
    assert traffic.written == files_of(0, 1, 1)
    assert_same(contents(saver.restore(1)["replay"]), contents(store))


@pytest.mark.parametrize("fault", ["no links", "deleted", "damaged", "another store's"])
def test_what_cannot_be_linked_is_written(fault, traffic, monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    store, saver = rltask.ReplayStore(), Manager(tmp_path)
    saver.save(0, replay=grown(store, 0))
    part = tmp_path / "0/replay/task_epoch0.pkl"
    if fault == "no links":
        monkeypatch.setattr(os, "link", refuse)
    elif fault == "deleted":
        part.unlink()
    elif fault == "damaged":
        part.write_bytes(part.read_bytes()[::-1])
        with pytest.raises(InvalidFile, match="task_epoch0"):
            saver.restore(0)
    else:
        shutil.rmtree(part.parent)
        grown(rltask.ReplayStore(), 0, first=50).save(part.parent / "task.pkl")
    traffic.written.clear()
    saver.save(1, replay=grown(store, 1))
    assert len(traffic.written) == 2
    assert numbers(saver.restore(1)["replay"].trajectories()) == [0, 1]
    assert len(list(tmp_path.glob("1/replay/task*"))) == 3  # Nothing is left over, or set aside.


def test_either_saver_goes_on_from_the_others_step(opened, traffic, tmp_path):
    opened().save(0, replay=grown(rltask.ReplayStore(), 0))
    for step, kind in enumerate([Checkpointer, Manager, Checkpointer]):
        saver = opened(kind=kind)
        store = saver.restore(step, replay=ReplayRestore())["replay"]
        saver.save(step + 1, replay=grown(store, step + 1))
    assert traffic.written == files_of(0, 1, 2, 3)
    assert rltask.ReplayStore.load(tmp_path / "3/replay/task.pkl").epochs == [0, 1, 2, 3]


def test_a_task_goes_on_in_mid_episode(opened, traffic):
    def policy(observations, _):
        return (observations[:, 3] > 0).astype(int), None

    task, fresh = (
        rltask.RLTask("CartPole-v1", n_envs=2, n_replay_epochs=9, seed=s) for s in (0, 1)
    )
    task.collect_steps(policy, 20, 1)
    (saver := opened()).save(1, replay=task)
    assert saver.restore(1, replay=ReplayRestore(fresh, resume_episodes=True))["replay"] is fresh
    for own in (task, fresh):
        own.collect_steps(policy, 20, 2)
    assert_same(contents(fresh.store), contents(task.store))
    traffic.written.clear()
    saver.save(2, replay=fresh)
    assert (traffic.written, traffic.read) == (files_of(2), [])


def test_a_compressed_store_with_an_open_episode_goes_on(traffic, tmp_path):
    store, saver = rltask.ReplayStore(compression="zstd"), Manager(tmp_path, keep=1)
    frames = np.arange(41, dtype=np.uint8)[:, None, None] * np.ones((64, 64), np.uint8)
    store.add(rltask.Trajectory.from_arrays(frames, np.zeros(40, int), np.ones(40)), 0)
    store.writer(name="actor").reset(frames[0])
    for step in (1, 2, 3):
        store.writer(name="actor").step(0, 1, frames[step], epoch=1)
        saver.save(step, replay=store)
        store = saver.restore(step)["replay"]
    assert_same(store.trajectories([1])[0].to_np().observations[:3], frames[:3])
    assert len(store.trajectories()) == 2
    assert traffic.written.count("task_epoch0.pkl") == 1
    assert (tmp_path / "3/replay/task_epoch0.pkl").stat().st_size < frames.nbytes / 10


def test_a_synchronous_manager_takes_a_store_alone_and_passes_options_on(traffic, tmp_path):
    store, manager = rltask.ReplayStore(), Manager(tmp_path, enable_async_checkpointing=False).own
    for step, compression in enumerate([None, None, "zstd"]):
        manager.save(step, args=ReplaySave(grown(store, step), compression=compression))
    assert len(traffic.written) == 1 + 1 + 3
    assert manager.restore(1, args=ReplayRestore(mmap=True)).epochs == [0, 1]
    with pytest.raises(InvalidArgument, match="is compressed"):
        manager.restore(2, args=ReplayRestore(mmap=True))


def test_each_host_has_a_save_of_its_own(monkeypatch, tmp_path):
    def become(index, count):
        host = types.SimpleNamespace(process_index=lambda: index, process_count=lambda: count)
        monkeypatch.setattr(rltask.orbax, "jax", host)

    handler = rltask.orbax.ReplayCheckpointHandler()
    for index in (0, 1):
        become(index, 2)
        handler.save(tmp_path, ReplaySave(grown(rltask.ReplayStore(), index)))
    for index in (0, 1):
        become(index, 2)
        assert handler.restore(tmp_path).epochs == [index]
    become(0, 1)
    with pytest.raises(MissingFile, match="task-0-of-2.pkl.*as many hosts"):
        handler.restore(tmp_path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ReplaySave({"a": 1}), "must be an rltask.ReplayStore"),
        (lambda: ReplaySave(rltask.ReplayStore(), compression="zip"), "compression='zip'"),
        (lambda: ReplayRestore(rltask.ReplayStore()), r"ReplayRestore\(\) gives a new one"),
        (lambda: ReplayRestore(resume_episodes=True), "resume_episodes.*give the task"),
        (lambda: ReplayRestore(nmap=True), "Did you mean 'mmap'"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, message):
    with pytest.raises(InvalidArgument, match=message):
        make()
