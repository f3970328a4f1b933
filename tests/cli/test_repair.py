import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from rltask import ReplayStore
from rltask.cli import main
from tests.helpers import (
    assert_same,
    contents,
    episode,
    everything,
    names_in,
    numbers,
    task_of,
    write,
)

DATA = Path(__file__).parents[1] / "data"


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 4
    file.write_bytes(data)


def halve(file):
    os.truncate(file, file.stat().st_size // 2)


def saved(folder, compression=None):
    """One episode runs through all of ten epochs, beside one that each has to itself."""
    task = task_of([], num_stacked_frames=3)
    writer = write(task.store, [0.0])
    for epoch in range(10):
        task.store.add(episode(epoch + 1, 2, terminated=True), epoch)
        writer.step(epoch, 1, epoch + 1.0, epoch=epoch)
    keys = everything(task.store).keys
    task.store.update_priorities(keys, 3.0)
    task.store.annotate(keys, note=np.ones(len(keys)))
    task.store.metadata["a"] = 1
    task.save_to_file(folder / "task.pkl", compression=compression)
    return ReplayStore.load(folder / "task.pkl")


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("harm", [flip, halve, os.remove])
def test_each_damaged_file_is_named_and_all_else_is_recovered(tmp_path, capsys, harm, compression):
    whole = saved(tmp_path / "sound", compression)
    assert main(["verify", str(tmp_path / "sound")]) == 0
    assert "in 14 files" in capsys.readouterr().out
    for name in names_in(tmp_path / "sound"):
        folder = shutil.copytree(tmp_path / "sound", tmp_path / name)
        harm(folder / name)
        assert main(["verify", str(folder)]) == 1
        assert f"{folder / name} " in capsys.readouterr().err
        assert main(["recover", str(folder), str(folder / "new")]) == 0
        said, store = capsys.readouterr().out, ReplayStore.load(folder / "new/task.pkl")
        lost = [int(name[10])] if "epoch" in name else []
        assert (f"Lost: epoch {name[10:11]}." in said) == bool(lost)
        kept = {epoch: own for epoch, own in contents(whole).items() if epoch not in lost}
        assert_same(contents(store), kept)
        batch = everything(store)
        assert len(batch.mask) == store.n_steps
        assert (batch.extras is None) == (name in ("task.pkl", "task_annotations.pkl"))
        assert bool(store.metadata) == (name not in ("task.pkl", "task_metadata.pkl"))
        for stack, action in zip(batch.observations.tolist(), batch.actions.tolist(), strict=True):
            assert stack == [max(action - back, action // 100 * 100) for back in (2, 1, 0)]


def test_without_a_manifest_the_newest_parts_are_taken_and_never_a_damaged_one(tmp_path, capsys):
    task = task_of({e: [episode(e, 2)] for e in range(3)})
    task.save_to_file(tmp_path / "task.pkl")
    stale = (tmp_path / "task_epoch0.pkl").read_bytes()
    task.trajectories[0] = [episode(7, 2)]
    task.store.add(episode(8, 2), 1)
    task.save_to_file(tmp_path / "task.pkl")
    (tmp_path / "task_epoch0.pkl").write_bytes(stale)  # As a kill before the deletion leaves it.
    (tmp_path / "task.pkl").unlink()
    flip(tmp_path / "task_epoch2.pkl")
    assert main(["recover", str(tmp_path), str(tmp_path / "new.pkl")]) == 0
    assert numbers(ReplayStore.load(tmp_path / "new.pkl").trajectories()) == [7, 1, 8]
    said = capsys.readouterr().out
    assert ("task_epoch2.pkl is damaged" in said, "all of epoch 2." in said) == (True, True)


@pytest.mark.parametrize("name", ["format_1", "format_2", "format_3", "trax/t141_cartpole"])
def test_older_saves_are_checked_too(name):
    assert main(["verify", str(DATA / name)]) == 0


def test_an_older_save_is_recovered_too(tmp_path):
    folder = shutil.copytree(DATA / "format_1", tmp_path / "old")
    flip(folder / "task_epoch2.pkl")
    assert main(["recover", str(folder), str(tmp_path / "new.pkl")]) == 0
    assert ReplayStore.load(tmp_path / "new.pkl").epochs == [0, 3]


def test_recover_replaces_nothing_and_says_when_there_is_nothing_to_get(tmp_path, capsys):
    saved(tmp_path)
    assert main(["recover", str(tmp_path), str(tmp_path)]) == 1
    assert main(["recover", str(tmp_path / "absent.pkl"), str(tmp_path / "new.pkl")]) == 1
    said = capsys.readouterr().err
    assert ("is there already" in said, "absent.pkl is missing" in said) == (True, True)


@pytest.mark.parametrize("metadata", [{}, {"a": 1}])
def test_recover_fails_if_no_epoch_is_sound(tmp_path, capsys, metadata):
    task = task_of([episode(1, 2)])
    task.store.metadata = metadata
    task.save_to_file(tmp_path / "task.pkl")
    flip(tmp_path / "task_epoch0.pkl")
    new = tmp_path / "new.pkl"
    assert main(["recover", str(tmp_path), str(new)]) == 1
    assert "No epoch is sound" in capsys.readouterr().err
    assert (ReplayStore.load(new).metadata if new.exists() else {}) == metadata
