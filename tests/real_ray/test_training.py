import csv
import socket
import subprocess
import sys

import gin
import pytest

from rltask import ReplayStore, RLTask, learners
from rltask.cli import main
from tests.helpers import QUICK, everything
from tests.release.test_release import assert_keeps_working
from tests.test_docs import ON_RAY, assert_keeps_its_promises


def rows_of(folder):
    with open(folder / "metrics.csv") as file:
        return list(csv.DictReader(file))


@pytest.mark.long
@pytest.mark.parametrize("name", ["cartpole_ppo_ray", "cartpole_dqn_ray"])
def test_a_shipped_config_reaches_475(name, tmp_path):
    assert main(["train", name, f"--output-dir={tmp_path}"]) == 0
    assert float(rows_of(tmp_path)[-1]["mean_return"]) >= 475


def test_a_run_resumes_on_other_shards_at_an_address_and_then_without_ray(nodes, tmp_path):
    quick = [*QUICK, f"--output-dir={tmp_path}", "--gin=DQN.steps_per_round=64"]
    assert main(["train", "cartpole_dqn_ray", *quick]) == 0
    more = [
        "train.n_epochs=2",
        "ShardedStore.n_shards=3",
        f"train.ray_address='{nodes.cluster.address}'",
    ]
    command = [sys.executable, "-m", "rltask", "train", tmp_path / "operative_config.gin"]
    subprocess.run([*command, *quick, *(f"--gin={b}" for b in more)], check=True, timeout=300)
    gin.clear_config()
    assert main(["train", "cartpole_dqn", *quick, "--gin=train.n_epochs=3"]) == 0
    rows, store = rows_of(tmp_path), ReplayStore.load(tmp_path / "task.pkl")
    assert [(row["policy_version"], row["lost_steps"]) for row in rows] == [
        ("1", "0"),
        ("2", "0"),
        ("", ""),
    ]
    assert (store.n_steps, set(everything(store).extras["policy_version"])) == (
        int(rows[-1]["steps"]),
        {0, 1, 2},
    )
    gin.clear_config()
    assert main(["train", "cartpole_dqn_ray", *quick, "--gin=train.n_epochs=4"]) == 0
    assert rows_of(tmp_path)[-1]["policy_version"] == "3"
    assert learners.load(tmp_path).epoch == 4


def test_an_address_where_nothing_listens_is_refused_at_once(tmp_path, capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        binding = f"--gin=train.ray_address='127.0.0.1:{unused.getsockname()[1]}'"
        assert main(["train", "cartpole_ppo_ray", binding, f"--output-dir={tmp_path}"]) == 1
    assert "Ray is not there" in capsys.readouterr().err


def test_awr_runs_on_runners_and_refuses_shards(tmp_path, capsys):
    arguments = ["train", "pendulum_awr", *QUICK, "--gin=train.collector=@RayCollector"]
    assert main([*arguments, f"--output-dir={tmp_path}"]) == 0
    assert rows_of(tmp_path)[0]["steps"] == "10"
    assert main([*arguments, "--gin=train.store=@ShardedStore", f"--output-dir={tmp_path}"]) == 1
    assert "Leave train.store out" in capsys.readouterr().err


def test_the_examples_in_the_docs_run(nodes, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", nodes.cluster.address)
    assert_keeps_its_promises(ON_RAY, tmp_path)


def test_given_trajectories_stay_on_shards_also_after_a_resume(tmp_path):
    RLTask("CartPole-v1", 2, seed=0).save_to_file(given := tmp_path / "given.pkl")
    bindings = [f"RLTask.initial_trajectories='{given}'", "RLTask.max_replay_steps=None"]
    bindings += ["DQN.steps_per_round=64"]
    for n_epochs in (1, 3):
        gin.clear_config()
        more = [f"--gin={own}" for own in [*bindings, f"train.n_epochs={n_epochs}"]]
        assert main(["train", "cartpole_dqn_ray", *QUICK, *more, f"--output-dir={tmp_path}"]) == 0
        assert ReplayStore.load(tmp_path / "task.pkl").epochs == [0, n_epochs]


def test_the_program_of_the_last_releases_docs_keeps_working(nodes, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", nodes.cluster.address)
    assert_keeps_working("distributed", tmp_path)


def test_ppo_runs_on_runners(tmp_path):
    assert main(["train", "cartpole_ppo_ray", *QUICK, f"--output-dir={tmp_path}"]) == 0
    assert [(row["steps"], row["policy_version"]) for row in rows_of(tmp_path)] == [("64", "1")]
