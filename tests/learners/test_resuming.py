"""A run is what its record says, and resumes as what it was."""

import gin
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rltask
from rltask.cli import main
from rltask.learners import train
from tests.helpers import QUICK, Counter, assert_same, zero_policy
from tests.learners.test_run import Scripted, metrics
from tests.release.record import config_of


@pytest.fixture(autouse=True)
def bound(tmp_path, monkeypatch, no_curve):
    monkeypatch.chdir(tmp_path)
    gin.parse_config("RLTask.env = 'CartPole-v1'\nRLTask.seed = 0")


def record(folder):
    return (folder / "operative_config.gin").read_text()


@gin.configurable
class Own(Scripted):
    def __init__(self, task, rate=1):
        super().__init__(task)


@pytest.mark.parametrize(
    ("bindings", "column", "name"),
    [
        (["PPO.clip = 0.1", "PPO.rollouts_per_epoch = 1", "PPO.rollout_length = 4"], "kl", "PPO"),
        (["DQN.steps_per_epoch = 5"], "q_value", "DQN"),
        (["Own.rate = 2"], "w", "Own"),
    ],
)
def test_with_no_train_learner_the_one_that_has_bindings_trains(tmp_path, bindings, column, name):
    gin.parse_config(bindings)
    assert column in train(tmp_path, n_epochs=1)[0]
    [line] = (line for line in record(tmp_path).splitlines() if line.startswith("train.learner"))
    assert line.endswith(name)


def test_another_learner_is_named(tmp_path):
    train(tmp_path, learner=Own, n_epochs=1)
    with pytest.raises(rltask.Error, match="train.learner='Giving', but the run in .* has 'Own'"):
        train(tmp_path, learner=Giving({"other": 0}))


def test_with_bindings_for_two_learners_it_must_be_told(tmp_path):
    gin.parse_config("AWR.batch_size = 2\nPPO.clip = 0.1")
    with pytest.raises(rltask.Error, match="AWR and PPO.*train.learner"):
        train(tmp_path)


def test_the_record_says_what_each_epoch_was_trained_with(tmp_path, capsys):
    def run(*bindings):
        gin.clear_config()
        assert main(["train", "cartpole_awr", *QUICK, *(f"--gin={b}" for b in bindings)]) == 0
        return record(tmp_path / "runs/cartpole_awr")

    first = run()
    assert run("AWR.learning_rate=0.5") == first
    assert "nothing is trained with AWR.learning_rate = 0.5" in capsys.readouterr().err
    further = run("AWR.learning_rate=0.002", "train.n_epochs=3")
    assert further.startswith(
        "# Epoch 1 was trained with:\n#     AWR.learning_rate = 0.001\n#     train.n_epochs = 1\n"
        "# From epoch 2 on"
    )
    assert "\nAWR.learning_rate = 0.002\n" in further
    (tmp_path / "runs/cartpole_awr/operative_config.gin").unlink()
    assert run() == further


def test_the_record_has_the_limits_that_were_taken_up_and_values_from_python(tmp_path):
    gin.parse_config("RLTask.max_replay_steps = 77")
    train(tmp_path, learner=Own, n_epochs=1)
    gin.clear_config()
    gin.parse_config("RLTask.env = 'CartPole-v1'\nRLTask.seed = 0")
    gin.bind_parameter("Own.rate", np.float32(2.5))
    train(tmp_path, learner=Own, n_epochs=2)
    lines = record(tmp_path).splitlines()
    assert "# From Python: Own.rate = 2.5" in lines
    assert [line for line in lines if line.startswith("RLTask.max_replay")] == [
        "RLTask.max_replay_steps = 77"
    ]


def test_a_runs_files_keep_their_modes(tmp_path, monkeypatch):
    monkeypatch.undo()  # The curve is one of them.
    train(tmp_path, learner=Scripted, n_epochs=1)
    assert (tmp_path / "learning_curve.png").exists()
    for file in tmp_path.iterdir():
        file.chmod(0o600)
    train(tmp_path, learner=Own, n_epochs=2)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


@gin.configurable
def make_pendulum(gravity=10.0):
    return gymnasium.make("Pendulum-v1", g=gravity)


@gin.configurable
def make_counter(length=3, **unused):
    return Counter(length * stretch())


@gin.configurable
def stretch(factor=1):
    return factor


@gin.configurable
def load_data(path):
    return rltask.ReplayStore.load(path)


@pytest.mark.parametrize(
    ("factory", "first", "second", "named"),
    [
        ("make_pendulum", "", "make_pendulum.gravity = 2.0", "gravity"),
        ("make_counter", "make_counter.length = %n\nn = 2", "n = 4", "n=4"),
        ("make_counter", "", "stretch.factor = 2", "stretch.factor"),
        ("make_counter", "", "make_counter.wind = 1", "wind"),
        ("a/make_counter", "a/make_counter.length = 2", "a/make_counter.length = 5", "length"),
        ("make_counter()", "", "make_counter.length = 5", "length"),
    ],
)
def test_another_argument_for_the_environment_is_refused(tmp_path, factory, first, second, named):
    gin.parse_config(f"RLTask.env = @{factory}\n{first}")
    train(tmp_path, learner=Own, n_epochs=1)
    gin.parse_config("Own.rate = 3\nmake_pendulum.gravity = 10")
    assert len(train(tmp_path, learner=Own, n_epochs=2)) == 2
    before = record(tmp_path)
    gin.parse_config(second)
    with pytest.raises(rltask.Error, match=f"{named}.*another output"):
        train(tmp_path, learner=Own, n_epochs=3)
    assert record(tmp_path) == before


def test_so_is_one_that_is_no_literal_or_that_gin_does_not_see(tmp_path):
    for at, (key, values) in enumerate(
        [
            ("make_counter.length", [np.int64(2), np.int64(3)]),
            (
                "RLTask.env",
                [lambda d=d: gymnasium.make("FrozenLake-v1", desc=[d]) for d in ("SFG", "SHG")],
            ),
            ("RLTask.env", [lambda g=g: gymnasium.make("Pendulum-v1", g=g) for g in (1.0, 2.0)]),
        ]
    ):
        gin.parse_config("RLTask.env = @make_counter")
        gin.bind_parameter(key, values[0])
        for n_epochs in (1, 2):
            train(tmp_path / str(at), learner=Scripted, n_epochs=n_epochs)
        gin.bind_parameter(key, values[1])
        with pytest.raises(rltask.Error, match="another output"):
            train(tmp_path / str(at), learner=Scripted)


@pytest.mark.parametrize("value", ["'{}.pkl'", "@load_data()"])
def test_a_data_set_is_compared_by_its_content(tmp_path, value):
    for name, seed in (("a", 0), ("copy", 0), ("other", 1)):
        rltask.RLTask("CartPole-v1", 2, seed=seed).save_to_file(f"{name}.pkl")

    def run(name, n_epochs):
        bindings = (
            f"RLTask.initial_trajectories = {value.format(name)}\nload_data.path = '{name}.pkl'"
        )
        gin.parse_config(f"{bindings}\nRLTask.max_replay_steps = {n_epochs}")
        return train(tmp_path / "run", learner=Scripted, n_epochs=n_epochs)

    assert (len(run("a", 1)), len(run("copy", 2))) == (1, 2)
    with pytest.raises(rltask.Error, match="initial_trajectories=.*another output"):
        run("other", 3)


def test_awr_learns_from_given_demonstrations(tmp_path):
    gin.bind_parameter("RLTask.initial_trajectories", [rltask.play("CartPole-v1", zero_policy)])
    gin.parse_config("AWR.steps_per_epoch = 10\nAWR.updates_per_epoch = 1\nAWR.slice_length = 4")
    train(tmp_path, n_epochs=2)
    assert rltask.ReplayStore.load(tmp_path / "task.pkl").epochs == [0, 2]


@pytest.mark.parametrize("learner", ["DQN", "PPO"])
def test_a_run_whose_rate_has_fallen_to_0_is_not_taken_further(tmp_path, learner):
    gin.parse_config(f"{config_of(learner)}\n{learner}.annealing_steps = 24")
    rows = train(tmp_path, n_epochs=1)
    with pytest.raises(rltask.Error, match="annealing_steps=24.*learn nothing"):
        train(tmp_path, n_epochs=2)
    assert len(metrics(tmp_path)) == len(rows)


class Giving:
    """Begins with one state, and has another and gives a result after an epoch."""

    def __init__(self, first, then=None, result=([], {})):
        self.state, self.then, self.result = first, first if then is None else then, result

    def __call__(self, task):
        return self

    def train_epoch(self, epoch):
        self.state = self.then
        return self.result


def varied(n):
    return {
        "count": np.int64(n),
        "array": np.full(2, n + 0.1),
        "plain": [n, n + 0.5, "text", True],
        "jax": jnp.full(2, n % 7, jnp.bfloat16),
        "weak": jnp.asarray(0.5 * (n % 7)),
        "key": jax.random.split(jax.random.key(n % 7)),
        "other key": jax.random.key(n % 7, impl="rbg"),
    }


def test_each_leaf_comes_back_as_it_was_saved(tmp_path):
    state = varied(3_000_000_000)
    train(tmp_path, learner=Giving(varied(0), state), n_epochs=1)
    train(tmp_path, learner=(resumed := Giving(varied(0))), n_epochs=1)
    assert repr(resumed.state) == repr(dict(sorted(state.items())))
    assert_same(*([type(x).__name__ for x in jax.tree.leaves(s)] for s in (resumed.state, state)))


def test_a_new_leaf_starts_afresh_and_one_that_is_gone_is_refused(tmp_path, capsys):
    train(tmp_path, learner=Giving({"b": 0, "c": 0}, {"b": 1, "c": 2}), n_epochs=1)
    train(tmp_path, learner=(resumed := Giving({"a": 9, "b": 0, "c": 0})), n_epochs=1)
    assert resumed.state == {"a": 9, "b": 1, "c": 2}
    assert "no state/a" in capsys.readouterr().err
    with pytest.raises(rltask.Error, match="state/c.*is not there"):
        train(tmp_path, learner=Giving({"b": 0}))


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_returns_may_be_an_array_and_a_metric_nan(tmp_path, array):
    result = array([1.0, 2.0, 6.0]), {"later": np.nan, "loss": array(0.5), "n": array(3)}
    train(tmp_path, learner=Giving({"best": -np.inf}, result=result), n_epochs=2)
    shown = {name: metrics(tmp_path)[1][name] for name in ("mean_return", "later", "loss", "n")}
    assert shown == {"mean_return": "3.0", "later": "nan", "loss": "0.5", "n": "3"}


@pytest.mark.parametrize(
    ("then", "result", "message"),
    [
        *((0, ([], {name: 1}), f"named '{name}'") for name in ("steps", "epoch", "seconds")),
        (0, ([], {"loss": np.ones(2)}), "one number for each name"),
        (0, None, "train_epoch returned None"),
        (jnp.array([1, np.inf], jnp.bfloat16), ([], {"loss": 1}), "diverged in epoch 1: state"),
    ],
)
def test_what_would_spoil_the_run_is_refused_before_it_is_saved(tmp_path, then, result, message):
    with pytest.raises(rltask.Error, match=message):
        train(tmp_path, learner=Giving(0, then, result))
    assert not (tmp_path / "task.pkl").exists()


def test_awrs_mean_return_is_of_whole_episodes_though_they_are_cut(tmp_path):
    gin.bind_parameter("RLTask.env", lambda: Counter(6))
    gin.parse_config("RLTask.max_steps = 4\nRLTask.time_limit = 9\nAWR.steps_per_epoch = 9")
    gin.parse_config("AWR.updates_per_epoch = 1\nAWR.slice_length = 4")
    assert [row["mean_return"] for row in train(tmp_path, n_epochs=2)] == [6, 6]


def test_a_leaf_that_cannot_be_saved_is_named_before_any_training(tmp_path):
    with pytest.raises(rltask.Error, match="state/rng is.*cannot be saved"):
        train(tmp_path, learner=Giving({"rng": np.random.default_rng()}, result=None))
