"""A store that is loaded in mid-episode goes on as one that never was."""

import contextlib
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rltask
from rltask import ReplayStore
from rltask.checkpoint import mapping, salvage
from rltask.checkpoint.files import paths
from rltask.samplers import Passes, Prioritized
from tests.helpers import assert_same, at_every_bytecode, contents, episode, write

SHAPES = {"one": None, "three": 3}


def steps(store):
    held = store.trajectories()
    return [(t.to_np().observations.tolist(), t.truncated) for t in held]


def reloaded(store, how, path):
    if how == "pickle":
        return pickle.loads(pickle.dumps(store))
    store.save(path, compression="zstd" if how == "zstd" else None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mapping, "MAPPED_FROM", 0)
        return ReplayStore.load(path, mmap=how == "mmap")


def do(store, deed, name, t, bits):
    """Each call has a new writer of the name, and values that spell out the time."""
    chosen = np.array([bits & 1, bits & 2, bits & 4], bool)
    each = (lambda x: x) if SHAPES[name] else (lambda x: np.asarray(x).tolist()[0])
    n = t + np.arange(3) / 4
    seen = {"n": each(n), "say": each([f"é{x}" for x in n])}
    writer, newest = store.writer(SHAPES[name], name=name), max(store.epochs, default=0)
    if deed == "reset" or not np.any(writer.is_open):
        writer.reset(seen)
    elif deed == "remove":
        store.remove_epoch(newest - bits % 2 if newest else 0)
    elif deed == "truncate":
        writer.truncate()
    elif deed == "annotate" and store.n_steps:
        with contextlib.suppress(rltask.NotEnoughData):
            store.annotate(keys := next(store.transitions(2)).keys, note=[t, t])
            store.update_priorities(keys, t + 1.0)
    else:
        is_open = np.resize(writer.is_open, 3)
        writer.step(
            each(n),
            each(n * is_open),
            seen,
            terminated=each(chosen & is_open & (deed == "end")),
            epoch=newest + (deed == "epoch"),
        )


def drawn(store):
    found = [contents(store), store.open_writers]
    for stream in (
        store.transitions(5, n_step=2, sampler=Prioritized()),
        store.slices(3, 2, stack=rltask.Stack(3, fields=("observations", "actions"))),
        store.slices(40, 3, sampler=Passes()),
    ):
        with contextlib.suppress(rltask.NotEnoughData, StopIteration):
            found.append(next(stream))
    return found


DEEDS = ["step"] * 4 + ["end", "epoch", "epoch", "reset", "remove", "truncate", "annotate"]
LOADS = [None, None, None, "read", "mmap", "zstd", "pickle"]


@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    st.sampled_from([{}, {"max_replay_steps": 2}, {"max_replay_steps": 9}, {"n_replay_epochs": 1}]),
    st.sampled_from([None, 3]),
    st.lists(
        st.tuples(*map(st.sampled_from, (DEEDS, list(SHAPES), range(8), LOADS))),
        min_size=12,
        max_size=24,
    ),
)
def test_loads_at_any_moments_change_nothing(limit, stack, deeds):
    unbroken, broken = (ReplayStore(stack=stack, seed=0, **limit) for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        for t, (deed, name, bits, how) in enumerate(deeds):
            for store in (unbroken, broken):
                do(store, deed, name, t, bits)
            if how:
                broken = reloaded(broken, how, Path(folder) / "store.pkl")
                assert_same(drawn(broken), drawn(unbroken))
        assert_same(drawn(broken), drawn(unbroken))


@pytest.fixture
def store():
    store = ReplayStore()
    write(store, [0, 1, 2], writer=store.writer(name="a"))
    return store


def test_only_named_episodes_stay_open_until_they_are_truncated(store, tmp_path):
    unnamed = write(store, [10, 11])
    store = reloaded(reloaded(store, "read", tmp_path / "s.pkl"), "read", tmp_path / "s.pkl")
    assert (steps(store), store.open_writers) == (
        [([0, 1, 2], False), ([10, 11], True)],
        {"a": None},
    )
    write(store, [20, 21], "terminated")  # It does not take the open episode's rows.
    with store.writer(name="a") as writer:
        writer.step(0, 1, 3)
    assert (writer.is_open, unnamed.is_open) == (True, True)
    assert repr(writer).startswith("<Writer 'a' with 1 of 1")
    writer.truncate()
    store = reloaded(store, "read", tmp_path / "s.pkl")
    assert (steps(store)[0], store.open_writers) == (([0, 1, 2, 3], True), {})


def test_a_writer_without_an_episode_is_told_the_open_names(store, tmp_path):
    store = reloaded(store, "read", tmp_path / "s.pkl")
    for name in ("b", None):
        with pytest.raises(rltask.Error, match="open under these names: 'a'"):
            store.writer(name=name).step(0, 1, 3)


def test_one_writer_has_a_name_at_a_time(store):
    first = store.writer(name="a")
    with pytest.raises(rltask.Error, match="name='a'.*another writer"):
        store.writer(name="a")
    first.close()
    (second := store.writer(name="a")).step(0, 1, 3)
    with pytest.raises(rltask.Error, match="another writer"):
        first.step(0, 1, 9)
    second.close()
    first.step(0, 1, 4)
    assert steps(store) == [([0, 1, 2, 3, 4], False)]


def test_another_n_envs_is_refused_while_episodes_are_open(store):
    for n_envs in (1, 2):
        with pytest.raises(rltask.Error, match=r"store.writer\(None, name='a'\).truncate\(\)"):
            store.writer(n_envs, name="a")
    store.writer(name="a").step(0, 1, 3, terminated=True)
    assert store.writer(2, name="a").is_open.tolist() == [False, False]


@pytest.mark.parametrize("name", ["", 3, b"a"])
def test_a_name_is_text(name):
    with pytest.raises(rltask.Error, match="name=.*text"):
        ReplayStore().writer(name=name)


def test_a_pickled_writer_goes_on_in_its_stores_copy(store):
    copy, writer = pickle.loads(pickle.dumps((store, store.writer(name="a"))))
    writer.step(0, 1, 3)
    assert (steps(store), steps(copy)) == ([([0, 1, 2], False)], [([0, 1, 2, 3], False)])


def test_a_writer_follows_its_tasks_load(tmp_path):
    task = rltask.RLTask("CartPole-v1", [episode(0, 1)])
    writer = write(task.store, [5, 6], writer=task.store.writer(name="a"))
    task.save_to_file(tmp_path / "task.pkl")
    writer.step(0, 1, 99)
    task.init_from_file(tmp_path / "task.pkl")
    writer.step(0, 1, 7)
    assert steps(task.store)[1] == ([5, 6, 7], False)


def test_a_copy_taken_within_a_write_goes_on_from_before_or_after_it():
    store, found = ReplayStore(n_replay_epochs=1, stack=2), set()
    writer = write(store, [0, 1], writer=store.writer(name="a"))
    copies = set()
    at_every_bytecode(
        lambda: writer.step(0, 1, 2.5, epoch=1),
        lambda: copies.add(pickle.dumps(store)),
        "rltask.store.writing.stepping",
    )
    for copy in map(pickle.loads, copies):
        copy.writer(name="a").step(0, 1, 3, epoch=1)
        batch = next(copy.transitions(1, sampler=Passes(shuffle=False), epochs=[1]))
        found.add((*batch.observations[0].tolist(), copy.n_steps))
    assert found == {(0, 1, 1), (0, 1, 2)}


def test_an_episode_goes_on_though_its_epoch_is_lost(store, tmp_path):
    store.save(tmp_path / "s.pkl")
    (tmp_path / "s_epoch0.pkl").unlink()
    store = rltask.replay.around(salvage.recover(paths.resolve(tmp_path / "s.pkl")).store)
    store.writer(name="a").step(0, 1, 3)
    assert (steps(store), store.trajectories()[0].first_step) == ([([2, 3], False)], 2)


@pytest.mark.parametrize("option", ["compression", "directory"])
def test_an_episode_goes_on_from_packed_or_spilled_rows(option, tmp_path):
    options = {option: "zstd" if option == "compression" else tmp_path}
    store, frames = ReplayStore(stack=2, **options), np.arange(91, dtype="u1").repeat(8000)
    frames = frames.reshape(91, -1)
    store.writer(name="a").reset(frames[0])
    for t in range(0, 90, 30):
        store.writer(name="a").rollout(np.arange(t, t + 30), np.ones(30), frames[t + 1 : t + 31])
        store.save(tmp_path / "s.pkl")
        store = ReplayStore.load(tmp_path / "s.pkl", **options)
    [held] = store.trajectories()
    assert_same((held.to_np().observations, held.to_np().actions[:90]), (frames, np.arange(90)))
