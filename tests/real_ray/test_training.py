import csv
import signal
import socket
import subprocess
import sys
import time

import gin
import numpy as np
import pytest

from rltask import ReplayStore, RLTask, learners
from rltask.cli import main
from rltask.distributed import RayCollector, ShardedStore, ShardLost
from tests.helpers import QUICK, everything
from tests.real_ray.helpers import kill, node_of
from tests.release.test_release import assert_keeps_working
from tests.test_docs import ON_RAY, assert_keeps_its_promises

pytestmark = pytest.mark.usefixtures("no_curve")

ON_SHARDS = ["--gin=train.collector=@RayCollector", "--gin=train.store=@ShardedStore"]
FEW = ["--gin=RayCollector.n_runners=1", "--gin=ShardedStore.n_shards=1"]  # Each is a process.


def rows_of(folder):
    with open(folder / "metrics.csv") as file:
        return list(csv.DictReader(file))


def train(config, folder, *options):
    gin.clear_config()
    assert main(["train", config, *options, f"--output-dir={folder}"]) == 0
    return rows_of(folder)


@pytest.mark.long
@pytest.mark.parametrize(
    ("config", "options", "target"),
    [
        ("cartpole_ppo_ray", [], 475),
        ("cartpole_dqn_ray", [], 475),
        ("cartpole_recurrent_dqn", ON_SHARDS, 475),
        ("pendulum_sac", [*ON_SHARDS, "--gin=SAC.steps_per_round=64"], -200),
    ],
)
def test_a_shipped_config_reaches_its_target(config, options, target, tmp_path):
    assert float(train(config, tmp_path, *options)[-1]["mean_return"]) >= target


def test_a_run_resumes_at_an_address_until_sigterm_and_then_without_ray_and_on_it(nodes, tmp_path):
    RLTask("CartPole-v1", 2, seed=0).save_to_file(given := tmp_path / "given.pkl")
    bindings = f"RLTask.initial_trajectories='{given}'", "RLTask.max_replay_steps=None"
    quick = [*QUICK, *(f"--gin={own}" for own in (*bindings, "DQN.steps_per_round=64"))]
    train("cartpole_dqn_ray", tmp_path, *quick, *FEW)
    more = "train.n_epochs=999", "ShardedStore.n_shards=2", "DQN.learning_starts=99999"
    more += (f"train.ray_address='{nodes.cluster.address}'",)
    command = [sys.executable, "-m", "rltask", "train", tmp_path / "operative_config.gin", *quick]
    command += [f"--output-dir={tmp_path}", *(f"--gin={own}" for own in more)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        deadline = time.monotonic() + 300
        while len(rows_of(tmp_path)) < 2 and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        said = process.communicate(timeout=300)[1]
    assert (process.returncode, "Interrupted" in said, "Traceback" in said) == (143, True, False)

    n = max(ReplayStore.load(tmp_path / "task.pkl").epochs)
    train("cartpole_dqn", tmp_path, *quick, f"--gin=train.n_epochs={n + 1}")
    rows = train("cartpole_dqn_ray", tmp_path, *quick, *FEW, f"--gin=train.n_epochs={n + 2}")
    assert [row["policy_version"] for row in rows] == [*map(str, range(1, n + 1)), "", str(n + 1)]
    store = ReplayStore.load(tmp_path / "task.pkl")
    assert store.epochs == [0, n + 2]  # What was given stays.
    assert len(everything(store).actions) == store.n_steps > ReplayStore.load(given).n_steps
    assert learners.load(tmp_path).epoch == n + 2


@pytest.mark.parametrize("node_too", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_recurrent_dqn_trains_on_through_deaths_and_counts_what_was_lost(
    nodes, node_too, tmp_path
):
    class Unlucky(learners.DQN):
        """Each epoch has four rounds, and a draw after each."""

        def _learn(self):
            runners, shards = self._rounds._collector._runners, self.store._shards.actors
            if (steps := self._task.n_interactions()) == 192:
                kill(runners[0])
                kill(shards[0])
            elif steps == 320 and node_too:
                assert nodes.second.node_id in map(node_of, [*runners.handles, *shards.handles])
                nodes.kill_second()
                nodes.add_second()
            metrics = super()._learn()
            if steps == 512:  # Only the last save can notice this.
                kill(shards[1])
            return metrics

    def learner(task, collector, store):
        options = {"hidden_sizes": [], "gru_size": 2, "sequence_length": 4, "batch_size": 2}
        options |= {"steps_per_epoch": 128, "steps_per_round": 32, "steps_per_update": 4}
        options |= {"learning_starts": 0, "prioritized": True}
        return Unlucky(task, collector=collector, store=store, **options)

    gin.parse_config(["RLTask.env = 'CartPole-v1'", "RLTask.initial_trajectories = []"])
    gin.parse_config(["RLTask.max_replay_steps = 9999", "RLTask.seed = 0"])
    gin.parse_config([f"RayCollector.n_runners = {1 + node_too}", "ShardedStore.draw_ahead = 2"])
    with pytest.warns(ShardLost):
        rows = learners.train(
            tmp_path, learner=learner, n_epochs=4, collector=RayCollector, store=ShardedStore
        )
    store, lost = ReplayStore.load(tmp_path / "task.pkl"), [row["lost_steps"] for row in rows]
    assert 0 == lost[0] < lost[1] <= lost[2] < lost[3] == rows[-1]["steps"] - store.n_steps
    assert [row["runner_restarts"] for row in rows[:2]] == [0, 1]
    assert store.metadata["run"]["metrics"] == rows
    assert np.isfinite([row["loss"] for row in rows]).all()
    for piece in store.trajectories():  # Its states go on from one round to the next.
        states, actions = piece.extras["state"], piece.to_np().actions
        assert states[0].any() == (piece.first_step > 0)
        np.testing.assert_array_equal(states[1:, 2:4], np.eye(2)[actions[:-1]])


def test_each_runner_explores_at_its_own_rate_and_shards_relabel_goals(tmp_path):
    bindings = "DQN.runner_epsilons=(1, 0)", "DQN.exploration_steps=1", "DQN.hidden_sizes=[]"
    bindings += "DQN.steps_per_epoch=600", "DQN.steps_per_round=300", "DQN.learning_starts=600"
    bindings += "DQN.steps_per_update=25", "ShardedStore.n_shards=1"
    rows = train("bitflip_dqn", tmp_path, *QUICK, *ON_SHARDS, *(f"--gin={b}" for b in bindings))
    assert (float(rows[0]["epsilon"]), float(rows[0]["loss"]) > 0) == (0.5, True)
    # Before the first update a greedy action follows from the observation.
    task = RLTask("rltask.envs.bits:BitFlipping-v0", [], seed=0)
    gin.clear_config()
    fresh = learners.DQN(task, hidden_sizes=[])
    steps = everything(ReplayStore.load(tmp_path / "task.pkl"))
    is_greedy = fresh.apply(fresh.params, steps.observations) == steps.actions
    assert is_greedy.reshape(4, 150).all(axis=1).tolist() == [False, False, False, True]


def test_sac_learns_from_runners_at_its_own_ratio(tmp_path, capsys):
    options = ["--gin=SAC.learning_starts=8", "--gin=SAC.steps_per_epoch=24", *ON_SHARDS, *FEW]
    options += ["--gin=RayCollector.max_staleness=1", "--gin=SAC.prioritized=True"]
    [row] = train("pendulum_sac", tmp_path, *QUICK, *options)
    saved = ReplayStore.load(tmp_path / "task.pkl").metadata["run"]["learner"]
    assert [int(n["value"]) for name, n in saved.items() if "count" in name] == [int(row["steps"])]
    offline = ["--gin=SAC.steps_per_epoch=0", "--gin=train.collector=@RayCollector"]
    assert main(["train", "pendulum_sac", *offline, f"--output-dir={tmp_path}"]) == 1
    assert "Leave train.collector out" in capsys.readouterr().err


def test_an_address_where_nothing_listens_is_refused_at_once(tmp_path, capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        binding = f"--gin=train.ray_address='127.0.0.1:{unused.getsockname()[1]}'"
        assert main(["train", "cartpole_ppo_ray", binding, f"--output-dir={tmp_path}"]) == 1
    assert "Ray is not there" in capsys.readouterr().err


def test_awr_runs_on_runners_and_refuses_shards(tmp_path, capsys):
    arguments = ["train", "pendulum_awr", *QUICK, "--gin=train.collector=@RayCollector", FEW[0]]
    assert main([*arguments, f"--output-dir={tmp_path}"]) == 0
    assert rows_of(tmp_path)[0]["steps"] == "10"
    assert main([*arguments, "--gin=train.store=@ShardedStore", f"--output-dir={tmp_path}"]) == 1
    assert "Leave train.store out" in capsys.readouterr().err


def test_the_examples_in_the_docs_run(nodes, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", nodes.cluster.address)
    assert_keeps_its_promises(ON_RAY, tmp_path)


def test_the_program_of_the_last_releases_docs_keeps_working(nodes, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", nodes.cluster.address)
    assert_keeps_working("distributed", tmp_path)


def test_ppo_runs_on_runners(tmp_path):
    assert main(["train", "cartpole_ppo_ray", *QUICK, f"--output-dir={tmp_path}"]) == 0
    assert [(row["steps"], row["policy_version"]) for row in rows_of(tmp_path)] == [("64", "1")]
