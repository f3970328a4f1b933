import json

import pytest

from rltask import Error, ReplayStore, Trajectory
from rltask.cli import main
from tests.helpers import episode, task_of, write


def test_inspect_lists_epochs_steps_returns_fields_and_bytes(tmp_path, capsys):
    task = task_of({2: [episode(0, 1, terminated=True), episode(1, 4, truncated=True)], 5: []})
    task.save_to_file(tmp_path / "task.pkl")
    assert main(["inspect", str(tmp_path / "task.pkl"), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["steps"], facts["bytes"]) == (5, task.store.nbytes)
    assert [(e["epoch"], e["steps"], e["mean_return"]) for e in facts["epochs"]] == [
        (2, 5, 2.5),
        (5, 0, None),
    ]
    assert facts["fields"][1] == {"name": "actions", "dtype": "int64", "shape": [], "bytes": 56}
    assert (facts["memory"]["actions"], facts["memory"]["tables"] > 0) == (56, True)

    assert main(["inspect", str(tmp_path)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["total", f"{sum(facts['memory'].values()):,}"] == rows[-1]
    assert ["2", "2", "1", "1", "5", "2.50", "1.00", "4.00", "140"] in rows


def test_a_files_text_cannot_drive_the_terminal(tmp_path, capsys):
    store = ReplayStore()
    store.add(Trajectory({"\x1b[2J": 0}))
    store.metadata["\x1b[31m"] = 1
    store.save(tmp_path / "store")
    assert main(["inspect", str(tmp_path / "store")]) == 0
    text = capsys.readouterr().out
    assert ("\x1b" in text, text.count(r"\x1b")) == (False, 3)


def test_inspect_names_a_file_that_is_not_a_saved_task(capsys):
    assert main(["inspect", __file__ + ".absent"]) == 1
    assert "absent is missing" in capsys.readouterr().err


def test_returns_are_those_of_whole_episodes_in_the_epoch_where_they_ended(tmp_path, capsys):
    store = ReplayStore()
    writer = write(store, range(4), epoch=1)
    for t in range(3):
        writer.step(0, 1, t, terminated=t == 2, epoch=2)
    writer = write(store, range(2), epoch=2)  # It is open at the save.
    store.save(tmp_path / "task.pkl")
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    epochs = json.loads(capsys.readouterr().out)["epochs"]
    assert [(e["mean_return"], e["min_return"]) for e in epochs] == [(None, None), (6, 6)]


def test_step_discounts_have_the_dtype_that_batches_give(tmp_path, capsys):
    store = ReplayStore()
    store.add(Trajectory.from_arrays([0, 1], [0], [1], discounts=[0.5]))
    store.save(tmp_path / "task.pkl")
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    dtypes = {f["name"]: f["dtype"] for f in json.loads(capsys.readouterr().out)["fields"]}
    assert dtypes["step_discounts"] == next(store.slices(1, 1)).step_discounts.dtype


def test_a_folder_with_saves_beneath_it_names_them(tmp_path, capsys):
    ReplayStore().save(path := tmp_path / "[6]/replay/task.pkl")
    assert main(["inspect", str(tmp_path / "[6]")]) == 1
    assert capsys.readouterr().err.endswith(f"Name a file: {path}\n")
    with pytest.raises(Error, match="replay.task.pkl"):
        ReplayStore.load(tmp_path / "[6]")
