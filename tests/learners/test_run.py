import csv
import signal
import subprocess
import sys
import time

import gin
import gymnasium
import pytest

import rltask
from rltask.checkpoint.files import local
from rltask.cli import main
from rltask.learners import train
from tests.helpers import Counter

BINDINGS = [
    "RLTask.env = 'CartPole-v1'",
    "RLTask.seed = 3",
    "AWR.steps_per_epoch = 300",
    "AWR.updates_per_epoch = 20",
    "AWR.slice_length = 30",
    "train.n_epochs = 20",
]


def arguments(folder, n_epochs):
    cuts = ["RLTask.max_steps = 15", "RLTask.time_limit = 500"]  # So most saves are in mid-episode.
    bindings = [*BINDINGS, *cuts, f"train.n_epochs = {n_epochs}", "train.target_return = 999"]
    return ["train", "cartpole_awr", f"--output-dir={folder}", *(f"--gin={b}" for b in bindings)]


def metrics(folder):
    if not (folder / "metrics.csv").exists():
        return []
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    return [{name: value for name, value in row.items() if name != "seconds"} for row in rows]


def stop_after(folder, epochs, how):
    command = [sys.executable, "-m", "rltask", *arguments(folder, 1000)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            deadline = time.monotonic() + 120
            while len(metrics(folder)) < epochs and process.poll() is None:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            process.send_signal(how)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    return process.returncode, errors


def test_a_run_that_is_killed_and_terminated_ends_like_an_unbroken_one(tmp_path):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    assert stop_after(broken, 3, signal.SIGKILL)[0] == -signal.SIGKILL
    status, errors = stop_after(broken, len(metrics(broken)) + 3, signal.SIGTERM)
    assert (status, "Traceback" in errors, "resumes from" in errors) == (143, False, True)
    n_epochs = len(metrics(broken)) + 2
    for folder in (broken, unbroken):
        gin.clear_config()
        assert main(arguments(folder, n_epochs)) == 0
    assert metrics(broken) == metrics(unbroken)
    assert [row["epoch"] for row in metrics(broken)] == [str(e + 1) for e in range(n_epochs)]
    assert (broken / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    assert "AWR.td_lambda = 0.95" in (broken / "operative_config.gin").read_text()


class Scripted:
    """Earns 10 times the epoch in each of 8 episodes."""

    def __init__(self, task, loss=0.0):
        self.state, self.loss = {"w": 0.0}, loss

    def train_epoch(self, epoch):
        self.state = {"w": float(self.state["w"]) + 1 + self.loss}
        return [10.0 * epoch] * 8, {"w": self.state["w"], "loss": self.loss}


@pytest.fixture
def bound():
    gin.parse_config(BINDINGS)


@pytest.mark.usefixtures("bound", "no_curve")
class TestLoop:
    def test_it_stops_once_a_full_20_episodes_reach_the_target(self, tmp_path):
        rows = train(tmp_path, learner=Scripted, target_return=10)
        assert [row["mean_return"] for row in rows] == [10, 15, 22]

    def test_a_finished_run_restores_its_metrics_and_can_be_extended(self, tmp_path):
        first = train(tmp_path, learner=Scripted, n_epochs=2)
        (tmp_path / "metrics.csv").unlink()
        assert train(tmp_path, learner=Scripted, n_epochs=2) == first
        assert len(metrics(tmp_path)) == 2
        assert [row["w"] for row in train(tmp_path, learner=Scripted, n_epochs=3)] == [1, 2, 3]

    @pytest.mark.parametrize("binding", ["seed = 0", "gamma = 0.5", "env = 'Acrobot-v1'"])
    def test_a_change_that_the_save_would_undo_is_refused(self, tmp_path, binding):
        train(tmp_path, learner=Scripted, n_epochs=1)
        gin.parse_config(f"RLTask.{binding}")
        with pytest.raises(rltask.Error, match=binding.replace(" ", "") + ".*another output"):
            train(tmp_path, learner=Scripted)

    def test_a_change_of_spaces_under_the_same_name_is_refused(self, tmp_path):
        env = Counter()
        gin.bind_parameter("RLTask.env", lambda: env)
        train(tmp_path, learner=Scripted, n_epochs=1)
        env.action_space = gymnasium.spaces.Discrete(2, start=-1)
        with pytest.raises(rltask.Error, match="action_space=.*start=-1"):
            train(tmp_path, learner=Scripted)

    def test_a_run_that_lost_its_manifest_is_not_started_over(self, tmp_path):
        train(tmp_path, learner=Scripted, n_epochs=2)
        (tmp_path / "task.pkl").unlink()
        with pytest.raises(rltask.Error, match="no task.pkl"):
            train(tmp_path, learner=Scripted)
        assert len(metrics(tmp_path)) == 2

    @pytest.mark.parametrize(("goes_on", "episodes"), [(True, 1), (False, 0)])
    def test_open_episodes_go_on_unless_that_is_turned_off(self, tmp_path, goes_on, episodes):
        class Stepping:
            def __init__(self, task):
                self.task, self.state = task, {}

            def train_epoch(self, epoch):
                return self.task.collect_steps(lambda *_: ([0], None), 2, epoch), {}

        gin.bind_parameter("RLTask.env", Counter)
        for n_epochs in (1, 2):
            rows = train(tmp_path, learner=Stepping, n_epochs=n_epochs, resume_episodes=goes_on)
        assert rows[-1]["episodes"] == episodes

    def test_a_diverged_epoch_is_not_saved(self, tmp_path):
        train(tmp_path, learner=Scripted, n_epochs=1)
        with pytest.raises(rltask.Error, match="diverged in epoch 2"):
            train(tmp_path, learner=lambda task: Scripted(task, float("nan")))
        assert len(train(tmp_path, learner=Scripted, n_epochs=1)) == 1

    def test_a_second_run_in_the_same_directory_is_refused(self, tmp_path):
        with local.locked(tmp_path / ".lock", 0, ""), pytest.raises(OSError, match="Another run"):
            train(tmp_path, learner=Scripted)

    def test_a_task_saved_by_other_means_is_not_overwritten(self, tmp_path):
        rltask.RLTask().save_to_file(tmp_path / "task.pkl")
        with pytest.raises(rltask.Error, match="no learner"):
            train(tmp_path, learner=Scripted)


def test_without_matplotlib_it_trains_and_gives_the_command(bound, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert len(train(tmp_path, learner=Scripted, n_epochs=1)) == 1
    assert 'pip install ".[plot]"' in capsys.readouterr().err
