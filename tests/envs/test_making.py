import sys

import gym
import gymnasium
import pytest

import rltask
from tests.helpers import Counter


def test_an_id_goes_to_gymnasium_first():
    task = rltask.RLTask("CartPole-v1")
    assert isinstance(task.env, gymnasium.Env)
    assert task.env_name == "CartPole-v1"


def test_an_id_that_only_gym_knows_plays_there():
    gym.register("OnlyInGym-v0", "gym.envs.classic_control:PendulumEnv", max_episode_steps=4)
    task = rltask.RLTask("OnlyInGym-v0")
    assert isinstance(task.env, gym.Env)
    assert (task.store.n_steps, task.trajectories[0][0].truncated) == (4, True)


@pytest.mark.parametrize("source", [Counter(), Counter, lambda: Counter()])
def test_an_object_a_class_and_a_factory_all_serve(source):
    task = rltask.RLTask(source)
    assert (task.env_name, task.store.n_steps) == ("Counter", 3)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("cartpole", "Did you mean 'CartPole-v"),
        ("Pendulum-v0", "Pendulum-v1"),
        ("DM-HalfCheetah-v2", "successor is 'HalfCheetah-v5'"),
        ("HalfCheetah-v2", "successor is 'HalfCheetah-v5'"),
        ("pong", "set dm_suite=True"),
        ("no such id!", "env='no such id!'"),
        ("a:b:c", "env='a:b:c'"),
        ("no_such_module:Env-v0", "no_such_module"),
        (None, "no reset and step"),
        (lambda: 3, "no reset and step"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_a_bad_environment_is_named(env, message):
    with pytest.raises(rltask.Error, match=message):
        rltask.RLTask(env)


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_a_retired_id_that_gym_cannot_make_either_names_its_successor(monkeypatch):
    monkeypatch.setitem(sys.modules, "gym", None)
    with pytest.raises(rltask.Error, match="LunarLander-v3"):
        rltask.RLTask("LunarLander-v2")


def test_without_gym_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gym", None)
    with pytest.raises(rltask.Error, match=r'pip install ".\[gym\]"'):
        rltask.RLTask("Unknown-v0")


def test_a_game_of_minatar_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "minatar.gym", None)
    with pytest.raises(rltask.Error, match="GPL.*pip install minatar"):
        rltask.RLTask("MinAtar/Missing-v0")
