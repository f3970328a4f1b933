import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gin
import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import rltask
from rltask import learners
from rltask.errors import InvalidArgument, InvalidFile, MissingFile, Unfit
from rltask.gin_files import ConfigError
from rltask.learners import evaluation, exporting, leaves, loading
from tests.helpers import Counter

DATA = Path(__file__).parents[1] / "data"
TRAINED = DATA / "release_0.1.0/trained"


def saved_leaves(folder):
    held = rltask.ReplayStore.load(folder / "task.pkl").metadata["run"]["learner"]
    return held if isinstance(held, list) else [own["value"] for own in held.values()]


def files_of(folder):
    return {path: (path.stat().st_mtime_ns, path.is_dir()) for path in [folder, *folder.rglob("*")]}


def saved(folder, bindings, learner):
    """Writes a run whose learner has not been updated, which takes no compiling."""
    made = []

    def make(task):
        made.append(learner(task))
        made[0].train_epoch = lambda epoch: ([], {})
        made[0].state = jax.tree.map(shaken, made[0].state)
        return made[0]

    def shaken(x):
        is_float = x.dtype == np.float32
        return x + generator.uniform(0, 1, x.shape).astype(x.dtype) * (x == 0) if is_float else x

    generator = np.random.default_rng(0)
    gin.parse_config(["RLTask.seed = 0", *bindings])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learners.report, "plot", lambda *_: None)
        learners.train(folder, learner=make, n_epochs=1)
    gin.clear_config()
    return made[0]


def shipped(agent):
    return jax.export.deserialize(exporting.exported(agent).serialize())


@pytest.mark.parametrize("run", [*TRAINED.iterdir(), *DATA.glob("format_*/[A-Z]*")], ids=str)
def test_an_earlier_releases_run_loads_with_its_parameters_and_without_its_steps(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    expected = saved_leaves(folder)
    for part in folder.glob("task_epoch*"):
        part.unlink()
    before = files_of(folder)
    agent = learners.load(folder)
    assert (agent.name, agent.epoch, agent.task.store.epochs) == (run.name, 2, [])
    for leaf in jax.tree.leaves(agent.params):
        assert any(np.array_equal(leaf, own) for own in expected)
    assert files_of(folder) == before
    with pytest.raises(InvalidArgument, match=r"call agent\.apply"):
        agent.policy(np.zeros(4))


def test_an_argument_that_an_earlier_release_left_out_of_its_config_is_asked_for(tmp_path):
    config = shutil.copytree(TRAINED / "PPO", tmp_path / "run") / "operative_config.gin"
    config.write_text(config.read_text("utf-8").replace("PPO.normalize = True", ""), "utf-8")
    with pytest.raises(Unfit, match="which normalize its PPO had"):
        learners.load(config.parent)
    agent = learners.load(config.parent, learner=lambda task: learners.PPO(task, normalize=False))
    assert agent.epoch == 2


def test_the_callers_bindings_neither_apply_nor_change():
    gin.parse_config(["RLTask.env = 'Pendulum-v1'", "DQN.hidden_sizes = %sizes", "sizes = [9]"])
    gin.finalize()
    before = gin.config_str(), gin.operative_config_str()
    with gin.config_scope("mine"):
        assert learners.load(TRAINED / "DQN").task.env_name == "CartPole-v1"
        with pytest.raises(Unfit, match="Pass the env"):
            learners.load(TRAINED / "DQN", env=Counter())
        assert gin.current_scope() == ["mine"]
    assert (gin.config_str(), gin.operative_config_str()) == before
    assert gin.config_is_locked()


def test_another_thread_keeps_the_programs_bindings_during_a_load():
    gin.parse_config("RLTask.env = 'Pendulum-v1'")
    seen = []

    def make(task):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(gin.query_parameter, "RLTask.env").result())
            pool.submit(gin.bind_parameter, "RLTask.gamma", 0.5).result()
        return learners.DQN(task)

    assert learners.load(TRAINED / "DQN", learner=make).task.env_name == "CartPole-v1"
    assert (seen, gin.query_parameter("RLTask.gamma")) == (["Pendulum-v1"], 0.5)


def test_a_save_in_the_middle_of_a_load_is_waited_out(tmp_path, monkeypatch):
    folder, head_of = shutil.copytree(TRAINED / "DQN", tmp_path / "run"), loading.loading.head_of

    def overtaken(*arguments):
        monkeypatch.undo()
        store = rltask.ReplayStore.load(folder / "task.pkl")
        store.metadata["run"]["metrics"] *= 2
        store.save(folder / "task.pkl")
        return head_of(*arguments)

    monkeypatch.setattr(loading.loading, "head_of", overtaken)
    assert learners.load(folder).epoch == 4


def test_what_is_no_run_is_refused(tmp_path):
    with pytest.raises(MissingFile, match="seed_0"):
        learners.load(tmp_path)
    with pytest.raises(InvalidFile, match="has no learner"):
        learners.load(DATA / "release_0.1.0/saves")
    for allow in ("my_envs", ["my_envs.py"], [""]):
        with pytest.raises(InvalidArgument, match="allow="):
            learners.load(TRAINED / "DQN", allow=allow)


STRANGER = """
import gin, gymnasium
open("ran", "w").close()
gymnasium.register("Strange-v0", "gymnasium.envs.classic_control:CartPoleEnv")

@gin.configurable
def limited(env, steps=1):
    return gymnasium.wrappers.TimeLimit(env, steps)

@gin.configurable
def make(name="CartPole-v1"):
    return limited(gymnasium.make(name))
"""
DYNAMIC = "from __gin__ import dynamic_registration\n"


@pytest.fixture
def altered(tmp_path, monkeypatch):
    """Gives a function that makes a run with more lines in its config, and a module beside it."""
    folder = shutil.copytree(TRAINED / "DQN", tmp_path / "run")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    (folder / "stranger.py").write_text(STRANGER)
    (folder / "more.gin").write_text("import stranger")

    def alter(lines):
        own = "" if DYNAMIC in lines else "RLTask.env = 'CartPole-v1'\nDQN.hidden_sizes = [3]\n"
        own += "DQN.final_epsilon = 0.1\n" * bool(own)
        (folder / "operative_config.gin").write_text(own + lines)
        return folder

    yield alter
    sys.modules.pop("stranger", None)
    gymnasium.registry.pop("Strange-v0", None)


@gin.configurable
def callers_own(path="ran"):
    Path(path).touch()


@pytest.mark.parametrize(
    ("lines", "named"),
    [
        ("import stranger", "--allow stranger"),
        ("import stranger\nfrom a import b as c", r"allow=\['stranger', 'a.b'\]"),
        ("import rltask.__main__", "--allow rltask.__main__"),
        ("include 'more.gin'", "includes no file"),
        ("RLTask.env = 'stranger:Strange-v0'", "--allow stranger"),
        ("RLTask.env = 'this://'", "--allow this"),
        ("RLTask.env = %a\na = %b\nb = 'stran' 'ger:Strange-v0'", "--allow stranger"),
        ("RLTask.env = @callers_own", f"--allow {__name__}"),
        ("DQN.hidden_sizes = [@x/callers_own()]", f"--allow {__name__}"),
        ("RLTask.env = @gin.singleton()\nsingleton.constructor = @callers_own", "--allow"),
        ("RLTask.env = @from_minari()", "--allow rltask.datasets"),
        (f"{DYNAMIC}import stranger", "--allow stranger"),
        (f"{DYNAMIC}import rltask\nrltask.RLTask.env = @rltask.task.os.getpid()", "--allow posix"),
        (f"{DYNAMIC}import rltask\nrltask.RLTask.env = @rltask.envs.make", "--allow rltask.envs"),
        ("# From Python: RLTask.timestep_to_np = <function f>", "the program that trained"),
    ],
)
def test_no_code_of_a_config_runs_unless_it_is_allowed(altered, lines, named):
    with pytest.raises(ConfigError, match=named):
        learners.load(altered(lines))
    assert not Path("ran").exists()
    assert not {"stranger", "this"} & sys.modules.keys()


def test_what_only_training_needs_is_left_out(altered):
    lines = "RLTask.initial_trajectories = @callers_own()\ntrain.collector = @RayCollector\n"
    folder = altered(f"{lines}DQN.batch_size = @unknown()\nunknown.size = 1")
    assert learners.load(folder).name == "DQN"
    folder = altered("import stranger\nRLTask.env = @make")
    assert learners.load(folder, env="CartPole-v1").name == "DQN"
    assert not Path("ran").exists()


def test_an_allowed_module_gets_its_bindings_but_imports_no_other(altered):
    lines = "RLTask.env = @make\n# From Python: limited.steps = 3\n"
    agent = learners.load(altered(lines), allow=["stranger"])
    assert len(agent.task.play(lambda _: (0, None))) == 4
    with pytest.raises(ConfigError, match="--allow stranger --allow this"):
        learners.load(altered(f"{lines}make.name = 'this:Env-v0'"), allow=["stranger"])
    lines = "import stranger as s\nimport rltask.learners\nrltask.RLTask.env = @s.make\n"
    lines += "s.limited.steps = 2\nrltask.learners.DQN.hidden_sizes = [3]\n"
    lines += "rltask.learners.DQN.final_epsilon = 0.1"
    agent = learners.load(altered(DYNAMIC + lines), allow=["stranger"])
    assert len(agent.task.play(lambda _: (0, None))) == 3


class Nested(gymnasium.Env):
    observation_space = spaces.Dict(
        pixels=spaces.Box(0, 255, (2, 2), np.uint8), at=spaces.Box(-1, 1, (2,)), say=spaces.Text(3)
    )

    def __init__(self):
        self.action_space = spaces.Box(3, 5, (2,))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


@gin.configurable
def nested():
    return Nested()


def test_stacks_nests_bounds_and_arguments_from_python_reach_the_agent_and_its_export(tmp_path):
    bindings = ["RLTask.env = @nested", "RLTask.num_stacked_frames = 2", "RLTask.max_steps = 4"]
    made = saved(tmp_path, bindings, lambda t: learners.PPO(t, hidden_sizes=[3], normalize=False))
    agent = learners.load(tmp_path, allow=[__name__])
    played = rltask.play(Nested, agent.policy, max_steps=3)  # Which shows single frames.
    frames = played.to_np().observations
    seen = {k: np.stack([x[[0, 0, 1]], x[:3]], -1) for k, x in frames.items() if k != "say"}
    expected = jax.jit(made.apply)(made.params, seen)
    assert len(np.unique(expected)) > 2
    assert ((expected >= 3) & (expected <= 5)).all()
    np.testing.assert_allclose(played.to_np().actions, expected, rtol=1e-5)
    np.testing.assert_allclose(shipped(agent).call(seen), expected, rtol=1e-5)
    assert len(agent.task.play(agent.policy)) == 5

    for wrong in ({"at": seen["at"]}, frames, jax.tree.map(lambda x: x[0], seen)):
        with pytest.raises(InvalidArgument, match=r"pixels: uint8\[batch, 2, 2, 2\]"):
            agent.apply(agent.params, wrong)
    with pytest.raises(InvalidArgument, match="pixels from 0 to 255"):
        agent.apply(agent.params, seen | {"pixels": seen["pixels"] / 255})


def normalizing(after=lambda x: np.clip(x, -1, 1)):
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1")))
    env = wrappers.TransformObservation(env, after, env.observation_space)
    return wrappers.ClipReward(env, -0.1, 0.1)


def test_wrappers_get_their_statistics_which_are_exported_but_do_not_change_returns(tmp_path):
    gin.bind_parameter("RLTask.env", normalizing)
    made = saved(tmp_path, ["RLTask.max_steps = 9"], lambda t: learners.AWR(t, hidden_sizes=[3]))
    with pytest.raises(ConfigError, match="pass it as env"):
        learners.load(tmp_path)
    with pytest.raises(Unfit, match="NormalizeObservation"):
        learners.load(tmp_path, env="Pendulum-v1")
    agent = learners.load(tmp_path, env=normalizing)
    assert leaves.named(agent.params).keys() == leaves.named(made.params).keys()

    raw, inner = [], agent.task.env.unwrapped
    episode = next(evaluation.episodes(agent, 9, lambda: raw.append(inner._get_obs())))
    moments = made._task.env.get_wrapper_attr("obs_rms")
    seen = np.clip((raw - moments.mean) / np.sqrt(moments.var + 1e-8), -1, 1)
    actions = shipped(agent).call(np.float32(raw))
    np.testing.assert_allclose(actions, jax.jit(agent.apply)(agent.params, seen), atol=1e-4)
    (cos, sin, speed), torque = np.transpose(raw[:-1]), np.ravel(actions[:-1])
    costs = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    assert episode == (pytest.approx(-costs.sum(), 1e-4), 9, False)

    with pytest.raises(InvalidArgument, match="more than clip"):
        exporting.exported(learners.load(tmp_path, env=lambda: normalizing(np.tanh)))


def test_a_recurrent_agent_carries_its_state_as_its_learner_does(tmp_path):
    bindings = ["RLTask.env = 'CartPole-v1'", "DQN.gru_size = 4", "DQN.hidden_sizes = [3]"]
    made = saved(tmp_path, bindings, learners.DQN)
    agent = learners.load(tmp_path)
    played = agent.task.play(agent.policy, max_steps=5)
    steps, policy = played.to_np(), shipped(agent)
    state, rewards = np.zeros((2, *agent.initial_state(1).shape[1:]), "f"), np.zeros(2, "f")
    for t in range(5):
        actions, state = policy.call(steps.observations[[t, t]], state, rewards)
        np.testing.assert_allclose(state[1], played.extras["agent_state"][t], atol=1e-6)
        assert actions[0] == steps.actions[t] == made.policy(played[: t + 1])[0]
        rewards = steps.rewards[[t, t]]
    with pytest.raises(InvalidArgument, match="rewards"):
        agent.apply(agent.params, steps.observations[:2], state=state)


@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_vector_in_other_processes_gives_its_first_environments_own_return():
    def scaled():
        return wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: reward / 9)

    vector = gymnasium.vector.AsyncVectorEnv([scaled] * 2, context="fork")
    agent = learners.load(TRAINED / "DQN", env=wrappers.vector.NormalizeReward(vector))
    assert next(evaluation.episodes(agent, 5, lambda: None)) == (5, 5, True)


def test_an_endless_episode_is_stopped():
    class Endless(Counter):
        observation_space = spaces.Box(0, np.inf, (4,))

    (env := Endless(-1)).state = np.zeros(4, np.float32)
    agent = learners.load(TRAINED / "DQN", env=env)
    assert next(evaluation.episodes(agent, 7, lambda: None)) == (7, 7, True)
