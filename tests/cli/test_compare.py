import re

import gin
import numpy as np
import pytest

from rltask.cli import compare, main


def write(folder, *rows):
    folder.mkdir(parents=True)
    lines = [f"{i + 1},{steps},{score},{i}" for i, (steps, score) in enumerate(rows)]
    (folder / "metrics.csv").write_text("\n".join(["epoch,steps,mean_return,seconds", *lines]))


def cells(table):
    return [re.split(r"  +", line.strip()) for line in table.splitlines()[1:]]


def test_seeds_share_a_row_and_names_stay_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a/seed_10", (10, "nan"), (20, 3))
    write(tmp_path / "a/seed_2", (12, 0), (24, 0), (3000, 1))
    write(tmp_path / (odd := "_$\\b$\x1b[0m"), (5, 7))
    assert main(["compare", "a/", odd, "a/seed_2", "--plot=all.svg"]) == 0
    assert cells(capsys.readouterr().out) == [
        ["a/seed_*", "-", "-", "2", "20 to 3,000", "2", "2.00", "-10.71 to 14.71", "1.00; 3.00"],
        [repr(odd), "-", "-", "1", "5", "0", "7.00", "-", "7.00"],
    ]
    assert f"{odd!r} (1 seed)" in (drawn := (tmp_path / "all.svg").read_text())
    assert main(["compare", "a", "--plot=all.svg"]) == 1
    assert (tmp_path / "all.svg").read_text() == drawn


def test_curves_begin_when_all_seeds_have_and_a_stopped_one_keeps_its_score():
    x, y = compare._aligned([np.array([[0, 4], [0, 8]]), np.array([[2, 6], [1, 3]])])
    assert (x.tolist(), y.tolist()) == ([2, 4, 6], [[4, 8, 8], [1, 2, 3]])


@pytest.mark.parametrize(
    "text", [None, "", "epoch;steps\n1;2", "epoch,steps,mean_return,seconds\n1"]
)
def test_a_missing_or_altered_table_is_named(text, tmp_path, capsys):
    if text is not None:
        (tmp_path / "metrics.csv").write_text(text)
    assert main(["compare", str(tmp_path)]) == 1
    assert "metrics.csv" in capsys.readouterr().err


@gin.configurable
class ScoresItsSeed:
    def __init__(self, task):
        self.state, self._seed = {}, task.seed

    def train_epoch(self, epoch):
        return [self._seed], {}


def test_train_goes_through_its_seeds_and_names_the_learner_first(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rltask.learners.report.plot", lambda *_: None)
    config = "name = 'CartPole-v1'\nRLTask.env = %name\nRLTask.seed = 9\ntrain.n_epochs = 1\n"
    (tmp_path / "a.gin").write_text(config + "train.learner = @ScoresItsSeed")
    assert main(["train", "a.gin", "--seeds", "4", "2", "4"]) == 0
    out, err = capsys.readouterr()
    assert err.startswith("Training ScoresItsSeed on CartPole-v1, from a.gin, in runs/a/seed_4")
    [row] = cells(out)
    assert row[:4] + row[-1:] == [
        "runs/a/seed_*",
        "ScoresItsSeed",
        "CartPole-v1",
        "2",
        "4.00; 2.00",
    ]
    for wrong in (["--gin=RLTask.seed=1", "--seeds", "1"], ["--seeds", "5", "-1"]):
        assert main(["train", "a.gin", *wrong]) == 1
    assert sorted(path.name for path in tmp_path.glob("runs/a/*")) == ["seed_2", "seed_4"]
