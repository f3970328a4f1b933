"""Priorities and annotations, saved by what changed."""

import itertools
import os
import pickle
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rltask
from rltask import ReplayStore, Trajectory, checkpoint
from rltask.checkpoint import drafting
from rltask.checkpoint.capture import Capture
from rltask.checkpoint.files import local
from rltask.checkpoint.format import listing, patches
from rltask.cli import main
from rltask.replay import core_of
from rltask.samplers import Prioritized
from rltask.store import changes
from tests.helpers import assert_same, everything, names_in, write


@pytest.fixture(autouse=True)
def small_patches(monkeypatch):
    monkeypatch.setattr(drafting, "PATCHED_FROM", 0)
    monkeypatch.setattr(listing, "MERGED_AT_ONCE", 4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "task.pkl"


def filled(steps, **options):
    store, numbers = ReplayStore(seed=0, **options), np.arange(steps + 1.0)
    store.add(Trajectory.from_arrays(numbers, numbers[1:], numbers[1:], extras={"h": numbers[1:]}))
    keys = everything(store).keys
    store.update_priorities(keys, numbers[1:])
    store.annotate(keys, note=np.ones((steps, 4)))
    return store, keys


def future_of(store):
    """Returns its extras, and draws that depend on each priority and on the slots to come."""
    store = pickle.loads(pickle.dumps(store))
    extras, stream = everything(store).extras, store.transitions(300, sampler=Prioritized(1, 1))
    first = next(stream)
    store.add(store.trajectories()[-1])
    return extras, [(batch.keys, batch.weights) for batch in (first, next(stream))]


def assert_loads_as(path, expected, **options):
    assert_same(future_of(ReplayStore.load(path, **options)), expected)


ACTIONS = [*["step", "prioritize", "annotate", "save"] * 3, "zero", "overwrite", "widen", "name"]
ACTIONS += ["elsewhere", "zstd", "load", "map", "fail", "capture", "late", "copy", "many"]


@settings(max_examples=12)
@given(st.lists(st.sampled_from(ACTIONS), min_size=25, max_size=50), st.sampled_from([None, 260]))
def test_every_save_has_the_priorities_and_annotations_of_its_moment(tmp_path_factory, plan, cap):
    (store, _), generator = filled(250, max_replay_steps=cap), np.random.default_rng(len(plan))
    path, other = (tmp_path_factory.mktemp("run") / "task.pkl" for _ in range(2))
    writer = taken = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(changes, "SHORTEST_LOG", 64)
        patch.setattr(patches, "CHUNK", 2048)
        for action in ["save", *plan, "late", "save"]:
            keys = next(store.transitions(200 if action == "many" else 3)).keys
            values = generator.integers(1, 99, len(keys))
            if action == "step":
                if not writer:
                    (writer := store.writer(3)).reset(np.zeros(3))
                for _ in range(generator.choice([1, 40])):
                    writer.step(*[values * 1.0] * 3, extras={"h": values * (values > 50)})
            elif action in ("prioritize", "many"):
                store.update_priorities(keys, values)
            elif action in ("annotate", "zero"):
                store.annotate(keys, note=np.outer(values, [action != "zero"] * 4))
            elif action in ("overwrite", "widen", "name"):
                names = {"overwrite": {"h": values}, "widen": {"a": values / 2}}
                store.annotate(keys, **names.get(action, {"a": np.int8(values)}))
            elif action == "copy":
                store.add(store.trajectories()[-1][:5])
            elif action in ("load", "map"):
                is_plain = not pickle.loads(path.read_bytes())["epochs"][0]["parts"][0][
                    "compression"
                ]
                store = ReplayStore.load(path, mmap=action == "map" and is_plain)
                writer = taken = None
            elif action == "capture":
                taken = Capture.of(core_of(store)), future_of(store)
            elif action == "late" and taken:
                checkpoint.save(core_of(store), path, capture=taken[0])
                assert_loads_as(path, taken[1])
                taken = None
            elif action == "fail":
                with pytest.MonkeyPatch.context() as failing:
                    failing.setattr(local.LocalFile, "commit", lambda *_: os.rmdir(path))
                    with pytest.raises(rltask.Error):
                        store.save(path)
            elif action != "late":
                target = other if action == "elsewhere" else path
                store.save(target, compression="zstd" if action == "zstd" else None)
                assert_loads_as(target, future_of(store))


def sizes_in(folder):
    return {(f.name, f.stat().st_mtime_ns): f.stat().st_size for f in folder.iterdir()}


@pytest.mark.parametrize("is_loaded", [False, True])
def test_saves_to_two_paths_in_turn_write_little_and_keep_few_files(tmp_path, is_loaded):
    (store, keys), written = filled(20_000), 0
    paths = [tmp_path / name / "task.pkl" for name in "ab"]
    for path in paths:
        store.save(path)
    if is_loaded:
        store, paths = ReplayStore.load(paths[0], mmap=True), paths[:1]
    for turn, path in zip(range(60), itertools.cycle(paths)):
        before, own = sizes_in(path.parent), keys[turn::5000]
        store.update_priorities(own, 0.5)
        store.annotate(own, note=np.full((4, 4), turn))
        store.save(path)
        written += sum(size for _, size in sizes_in(path.parent).items() - before.items())
        assert len(names_in(path.parent)) < 25
    assert written / 60 < 8000  # The values take 800,000 bytes.
    assert_loads_as(path, future_of(store))
    before = names_in(path.parent)
    store.save(path)
    assert names_in(path.parent) == before


def test_patches_never_take_much_more_than_twice_the_values(path):
    store, keys = filled(4000)
    for turn in range(30):
        store.annotate(keys[turn * 100 :][:900], note=np.full((900, 4), turn))
        store.save(path)
        assert sum(f.stat().st_size for f in path.parent.glob("*annotations*")) < 2.1 * 32 * 4000


def test_a_step_that_only_a_later_stack_reads_keeps_its_annotation(path):
    store = ReplayStore(stack=rltask.Stack(2, fields=("extras",)))
    writer = write(store, [1, 2, 3])
    store.annotate(everything(store).keys, note=[4, 5])
    store.remove_epoch(0)
    store.save(path)
    writer.step(0, 0, 4, epoch=1)
    store.save(path)
    assert everything(ReplayStore.load(path)).extras["note"].tolist() == [[5, 0]]


def test_zeros_are_left_out_and_compression_reaches_patches(tmp_path):
    store, keys = filled(20_000)
    store.annotate(keys[:1], other=np.ones((1, 50)))
    for compression, most in ((None, 33 * 20_000), ("zstd", 2000)):
        store.save(tmp_path / "task.pkl", compression=compression)
        [file] = tmp_path.glob("*annotations*")
        assert file.stat().st_size < most
        assert pickle.loads(file.read_bytes())["groups"]


def test_a_background_save_copies_only_what_changes_meanwhile(path, monkeypatch):
    store, keys = filled(3000, max_replay_steps=3000)
    store.annotate(keys[:1], h=[5])
    expected, may_write, real = future_of(store), threading.Event(), drafting.Draft.write
    monkeypatch.setattr(drafting.Draft, "write", lambda draft: may_write.wait(60) and real(draft))
    monkeypatch.setattr(changes, "SHORTEST_LOG", 64)
    future, log = store.save(path, wait=False), core_of(store).priorities.changes
    for turn in range(100):
        store.update_priorities(keys[:9], turn)
        store.annotate(keys[:9], note=np.zeros((9, 4)), h=np.full(9, turn))
    assert 9 <= sum(len(own) for own, _ in log.watching()[0]._kept[1]) < 100
    for _ in range(9):  # New steps take the slots of those that leave.
        store.add(store.trajectories()[-1][:500])
        store.update_priorities(everything(store).keys[-500:], 7.0)
    may_write.set()
    future.result(60)
    assert_loads_as(path, expected)
    assert not log.watching()


@pytest.mark.parametrize("kind", ["priorities", "annotations"])
def test_a_save_in_mid_update_is_whole_and_loses_nothing_for_the_next(tmp_path, kind):
    for at in itertools.count():
        (store, keys), lines, taken = filled(40), itertools.count(), []
        if at % 2:
            store.save(tmp_path / "a.pkl", overwrite=True)
        before = future_of(store)

        def trace(frame, *_, store=store, at=at, lines=lines, taken=taken):
            if frame.f_code.co_name in ("update", "note", "_noted"):
                if next(lines) == at // 2:
                    taken.append(Capture.of(core_of(store)))
                return trace
            return None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            if kind == "priorities":
                store.update_priorities(keys[:2], 999.0)
            else:
                store.annotate(keys[:2], note=np.zeros((2, 4)))
        finally:
            sys.settrace(previous)
        if not taken:
            break
        checkpoint.save(core_of(store), tmp_path / "a.pkl", capture=taken[0], overwrite=True)
        found, after = future_of(ReplayStore.load(tmp_path / "a.pkl")), future_of(store)
        assert pickle.dumps(found) in map(pickle.dumps, (before, after))
        store.save(tmp_path / "a.pkl")
        assert_loads_as(tmp_path / "a.pkl", after)
    assert at > 10


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("name", ["task_priorities.1.pkl", "task_annotations.1.pkl"])
def test_a_damaged_patch_is_named_and_the_next_save_mends_it(path, capsys, name, compression):
    store, keys = filled(200)
    for value in (2, 3):
        store.update_priorities(keys[:1], value)
        store.annotate(keys[:1], note=[[value] * 4])
        store.save(path, compression=compression)
    data = (file := path.with_name(name)).read_bytes()
    for at in range(60, len(data), 3):
        file.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        with pytest.raises(OSError, match=f"{name} is damaged"):
            ReplayStore.load(path)
    assert main(["recover", str(path), str(path.with_name("new.pkl"))]) == 0
    assert f"Lost: the {name[5:-6]}." in capsys.readouterr().out
    store.save(path, compression=compression)
    assert_loads_as(path, future_of(store))
