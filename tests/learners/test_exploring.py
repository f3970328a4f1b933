import numpy as np
import pytest

import rltask
from rltask import RLTask
from rltask.collection.stepper import Context
from rltask.learners.exploring import Explorer, Rounds, Weights
from tests.helpers import Counter


class Zeros(Explorer):
    """Its random actions are 1, and its others 0."""

    def chosen(self, params, observations, context, generator):
        return np.zeros(len(observations), int), None

    def random(self, generator, n):
        return np.ones(n, int)


@pytest.mark.parametrize(
    ("ends", "left", "expected"),
    [
        ((0.4, 0.025), 0, [0.4, 0.1, 0.025]),
        ((0.4, 0), 0.5, [0.7, 0.5, 0.5]),
        (None, 0, [0.2, 0.2, 0.2]),
    ],
)
def test_each_runner_takes_its_own_share_of_random_actions(ends, left, expected):
    given = Weights({}, left), np.zeros(40_000), Context(np.zeros(40_000, bool), None, None)
    policies = [Zeros(0.2, ends).for_runner(index, 3) for index in range(3)]
    shares = [policy(*given, np.random.default_rng(0))[0].mean() for policy in policies]
    assert shares == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("ends", [0.4, (0.4,), (0.4, 2)])
def test_other_epsilons_than_a_pair_of_fractions_are_refused(ends):
    with pytest.raises(rltask.Error, match="runner_epsilons="):
        Zeros(0, ends)


def test_the_draws_follow_the_steps_however_many_a_round_brings():
    task, sizes, draws = RLTask(Counter, [], seed=0), iter([3, 20, 1, 1, 9]), []

    class Uneven:
        def collect(self, weights, n_steps, epoch):
            return task.collect_steps(lambda *_: (np.zeros(1, int), None), next(sizes), epoch)

    options = {"steps_per_epoch": 30, "steps_per_round": 5, "learning_starts": 8}
    rounds = Rounds(task, Zeros(0, None), lambda _: Uneven(), steps_per_draw=4, **options)
    rounds.run(1, None, lambda: None, lambda: draws.append(task.n_interactions()) or [])
    assert draws == [23, 23, 23, 23, 24, 34, 34]
