import re

import gin
import numpy as np
import pytest

from rltask.cli import compare, main, results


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
    *rows, [note] = cells(capsys.readouterr().out)
    assert note.startswith("a/seed_10 stopped after epoch 2 of 3.")
    assert rows == [
        ["a/seed_*", "-", "-", "2", "20 to 3,000", "2", "2.00", "-10.71 to 14.71", "1.00; 3.00"],
        [repr(odd), "-", "-", "1", "5", "0", "7.00", "-", "7.00"],
    ]
    assert f"{odd!r} (1 seed)" in (drawn := (tmp_path / "all.svg").read_text())
    assert main(["compare", "a", "--plot=all.svg"]) == 1
    assert (tmp_path / "all.svg").read_text() == drawn


def test_curves_begin_when_all_seeds_have_and_only_one_at_its_target_keeps_its_score():
    curves = [np.array([[0, 4], [0, 8]]), np.array([[2, 6], [1, 3]])]
    x, y = compare._aligned(curves, [True, False])
    assert (x.tolist(), y.tolist()) == ([2, 4, 6], [[4, 8, 8], [1, 2, 3]])
    assert compare._aligned(curves, [False, False])[0].tolist() == [2, 4]


@pytest.mark.parametrize(
    ("other", "told"),
    [
        ("RLTask.seed = %s\ns = 2\ntrain.n_epochs = 1\ntrain.target_return = 3", None),
        ("rate = 0.5", "rate=0.5"),
        ("RLTask.env = 'B'\nAWR.beta = 1", "RLTask.env='B'"),
        ("# From Python: PPO.clip = 3", "PPO.clip=3"),
        ("#     rate = 0.5", "rate=0.1 (earlier 0.5)"),
    ],
)
def test_only_runs_of_one_experiment_are_pooled(other, told, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = "rate = 0.1\nPPO.learning_rate = %rate\nRLTask.env = 'A'\n"
    for seed, more in enumerate(["RLTask.seed = 0", "RLTask.seed = 1", other]):
        write(folder := tmp_path / f"a/seed_{seed}", *[(5, 7)] * (1 if seed == 2 else 2))
        (folder / "operative_config.gin").write_text(config + more)
    rows = cells(compare.compare(["a"]))
    assert [row[3] for row in rows] == (["2", "1"] if told else ["3"])
    assert rows[-1][0] == "a/seed_*" + f" with {told}" * bool(told)


def test_no_output_replaces_a_file_of_the_run(tmp_path, capsys):
    write(run := tmp_path / "seed_0", (5, 7))
    names = "task.pkl", "task_epoch3.1.pkl", "operative_config.gin", "learning_curve.png"
    for name in names:
        (run / name).write_text("its own")
    (link := tmp_path / "link.mp4").symlink_to(run / "task.pkl")
    for command in (
        *(["export", run, run / name] for name in (*names, "metrics.csv")),
        ["evaluate", run, "--video", link],
        ["compare", tmp_path, "--plot", run / "learning_curve.png"],
    ):
        assert main([*map(str, command), "--overwrite"]) == 1
        assert "belongs to the run" in capsys.readouterr().err
    assert {(run / name).read_text() for name in names} == {"its own"}
    assert results.new_file("FILE", str(run / "task_policy.jax"), False, [str(run)])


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


@pytest.mark.usefixtures("no_curve")
def test_train_goes_through_its_seeds_and_names_the_learner_first(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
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
        "2.00; 4.00",
    ]
    assert main(["train", "a.gin", "--seeds", "2"]) == 0
    assert cells(capsys.readouterr().out) == [row]
    for wrong in (["--gin=RLTask.seed=1", "--seeds", "1"], ["--seeds", "5", "-1"]):
        assert main(["train", "a.gin", *wrong]) == 1
    assert sorted(path.name for path in tmp_path.glob("runs/a/*")) == ["seed_2", "seed_4"]
