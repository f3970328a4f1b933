import jax.numpy as jnp
import numpy as np
import pytest

import rltask
from rltask.collection import collect
from tests.helpers import Counter, assert_same, contents, zero_policy


def test_the_policy_sees_the_trajectory_so_far():
    seen = []

    def policy(trajectory):
        seen.append(trajectory[-2:].to_np().observations.ravel().tolist())
        return 0, None

    assert rltask.play(Counter(), policy).total_return == 3
    assert seen == [[0], [0, 1], [1, 2]]


def test_jax_actions_reach_the_environment_as_numpy():
    env = Counter(1)
    played = rltask.play(env, lambda _: ({"a": jnp.int32(1), "b": (jnp.ones(2),)}, jnp.zeros(3)))
    assert type(env.actions[0]["a"]) is np.int32
    assert type(env.actions[0]["b"][0]) is np.ndarray
    assert played.to_np().dist_inputs.shape == (1, 3)


def test_an_environment_that_changes_its_action_does_not_change_the_record():
    class Clipping(Counter):
        def step(self, action):
            action[:] = 0
            return super().step(action)

    assert rltask.play(Clipping(1), lambda _: (np.array([7]), None))[0].action == 7


def test_play_closes_only_an_environment_that_it_made():
    given, made = Counter(), Counter()
    rltask.play(given, zero_policy)
    rltask.play(lambda: made, zero_policy)
    assert (given.closed, made.closed) == (False, True)


def test_an_endless_episode_is_pointed_out(monkeypatch):
    monkeypatch.setattr(collect, "_SUSPICIOUSLY_LONG", 5)
    with pytest.warns(RuntimeWarning, match="set max_steps"):
        rltask.play(Counter(6), zero_policy)


class Faulty(Counter):
    """Good until its second episode, in which `fault` changes each step."""

    fault, episodes = None, 0

    def reset(self, **options):
        self.episodes += bool(self.fault)
        return super().reset()

    def step(self, action):
        result = super().step(action)
        return self.fault(*result) if self.episodes > 1 else result


@pytest.mark.parametrize(
    ("fault", "policy", "error", "message"),
    [
        (lambda *_: 1 / 0, zero_policy, ZeroDivisionError, "division"),
        (
            lambda o, r, *rest: (o, np.nan, *rest),
            zero_policy,
            rltask.Error,
            "step 0.*reward is NaN",
        ),
        (lambda o, *rest: (np.zeros(2), *rest), zero_policy, rltask.Error, r"\(2,\).*\(1,\)"),
        (None, lambda t: [][len(t)], IndexError, "range"),
        (None, lambda _: 1, rltask.Error, "returned 1, but it must return a pair"),
        (None, lambda _: np.zeros(2), rltask.Error, "must return a pair"),
        (None, lambda _: (None, None), rltask.Error, "action is None"),
        (None, lambda _: ([0, 0], None), rltask.Error, r"actions has shape \(2,\)"),
        (None, "greedy", rltask.Error, "policy='greedy'"),
    ],
)
def test_a_failed_collection_stores_prunes_and_counts_nothing(fault, policy, error, message):
    task = rltask.RLTask(Faulty(), 2)
    before = contents(task.store)
    task.env.fault = fault
    with pytest.raises(error, match=message):
        task.collect_trajectories(policy, 3)
    assert_same(contents(task.store), before)
    assert task.n_trajectories() == task.n_interactions() == 0


def test_a_boolean_is_a_discrete_action():
    assert rltask.play("CartPole-v1", lambda _: (True, None), max_steps=2).total_return == 2


def test_an_environments_own_error_gains_the_action_and_its_space():
    with pytest.raises(IndexError, match=r"given the action .*0\.5.* Box"):
        rltask.play("Pendulum-v1", lambda _: (0.5, None))
