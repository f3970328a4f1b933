"""A discount for each step."""

import pickle

import dm_env
import jax
import numpy as np
import pytest

import rltask
from rltask import ReplayStore, RLTask, Trajectory, compat, learners
from rltask.samplers import Passes
from tests.helpers import episode, everything

DISCOUNTS = [0.5, 0.5, 0]


class Halving(dm_env.Environment):
    def __init__(self, discounts=DISCOUNTS):
        self.discounts = discounts

    def reset(self):
        self.t = 0
        return dm_env.restart(np.float32(0))

    def step(self, action):
        self.t += 1
        kind = dm_env.StepType.LAST if self.t == len(self.discounts) else dm_env.StepType.MID
        return dm_env.TimeStep(kind, 1.0, self.discounts[self.t - 1], np.float32(self.t))

    def observation_spec(self):
        return dm_env.specs.Array((), np.float32)

    def action_spec(self):
        return dm_env.specs.DiscreteArray(2)


def filled(way):
    task = RLTask(Halving, [], gamma=1)
    store = task.store
    if way == "trajectories":
        task.collect_trajectories(lambda _: (0, None), 1)
    elif way == "steps":
        task.collect_steps(lambda *_: ([0], None), 3)
    elif way == "compat":
        return compat.RLTask(Halving, gamma=1).store
    elif way == "arrays":
        store.add(Trajectory.from_arrays(range(4), [0] * 3, [1] * 3, discounts=DISCOUNTS))
    else:
        with store.writer(1) as writer:
            writer.reset([0])
            for discount in DISCOUNTS:
                writer.step([0], [1], [0], discount=[discount])
    return store


@pytest.mark.parametrize("way", ["trajectories", "steps", "compat", "arrays", "writer"])
def test_they_reach_every_view_and_every_copy(gather, way, tmp_path):
    (store := filled(way)).save(tmp_path / "s.pkl")
    (other := ReplayStore(gamma=1)).add(store.trajectories()[0])
    copies = other, pickle.loads(pickle.dumps(store)), ReplayStore.load(tmp_path / "s.pkl")
    for each in (store, *copies):
        windows, [slices] = everything(each, n_step=2), each.slices(1, 4, sampler=Passes())
        assert (windows.rewards.tolist(), windows.discounts.tolist()) == (
            [1.5, 1.5, 1],
            [0.25, 0, 0],
        )
        assert slices.step_discounts.tolist() == [[*DISCOUNTS, 0]]
        assert slices.returns.tolist() == [[1.75, 1.5, 1, 0]]
        assert each.read(windows.keys).step_discounts.tolist() == DISCOUNTS
        assert each.trajectories()[0].to_np().returns.tolist() == [1.75, 1.5, 1]


def test_minus_one_gives_the_returns_of_two_players_and_other_steps_have_one(gather):
    store, game = ReplayStore(gamma=1), Trajectory(0.0)
    store.add(episode(0, 2))
    for reward, discount in ((0, -1), (0, None), (0, -1), (1, np.float32(0.1))):
        game.extend(0, None, reward, 0.0, discount=discount)
    store.add(game)
    [batch] = store.slices(2, 4, sampler=Passes(shuffle=False))
    assert batch.returns.tolist() == [[2, 1, 0, 0], [1, -1, -1, 1]]
    assert batch.step_discounts.tolist() == [[1, 1, 0, 0], [-1, 1, -1, np.float32(0.1)]]


def test_a_store_without_any_pays_nothing():
    store = RLTask(Halving([1.0, 1.0, 0.0])).store
    assert next(store.slices(1, 2)).step_discounts is None
    assert store.nbytes == 4 * (4 + 8 + 4 + 4)


@pytest.mark.parametrize("bad", [1.5, np.nan, [0.5, 0.5], "0.5"])
def test_one_that_is_not_a_number_from_minus_1_to_1_is_refused(bad):
    (writer := ReplayStore().writer()).reset(0)
    for step in (
        lambda: writer.step(0, 0, 0, discount=bad),
        lambda: Trajectory(0).extend(0, None, 0, 0, discount=bad),
        lambda: Trajectory.from_arrays([0, 0], [0], [0], discounts=[bad]),
    ):
        with pytest.raises(rltask.Error, match="discounts? is"):
            step()


def test_discounts_that_differ_within_a_step_are_refused():
    with pytest.raises(rltask.Error, match="Have a wrapper choose one"):
        RLTask(Halving([{"a": 0.5, "b": 1.0}, 0.0]))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_gae_takes_them(wrap):
    options = {
        "mask": np.array([[1, 1, 1, 0]]),
        "terminated": np.array([False]),
        "gamma": 1,
        "lam": 1,
    }
    given = np.ones((1, 4)), np.zeros((1, 4)), np.array([8.0])
    advantages = wrap(lambda own: rltask.returns.gae(*given, step_discounts=own, **options))
    assert advantages(np.array([[0.5, 0.5, 0.25, np.nan]])).tolist() == [[2.25, 2.5, 3, 0]]


@pytest.mark.parametrize("name", ["AWR", "PPO"])
def test_the_learners_targets_use_them(name):
    options = {
        "AWR": {"steps_per_epoch": 3, "updates_per_epoch": 1, "slice_length": 3, "td_lambda": 1},
        "PPO": {"rollout_length": 3, "rollouts_per_epoch": 1, "passes": 1, "gae_lambda": 1},
    }[name]
    agent = getattr(learners, name)(RLTask(Halving, gamma=1), hidden_sizes=(), **options)
    zeros = jax.tree_util.tree_map(np.zeros_like, agent.state.params)
    agent.state = agent.state._replace(params=zeros)
    scale = agent.state.value_scale if name == "AWR" else agent.value_scale
    loss = agent.train_epoch(1)[1]["critic_loss"]
    assert loss * scale**2 == pytest.approx(np.mean(np.square([1.75, 1.5, 1])), 1e-5)
