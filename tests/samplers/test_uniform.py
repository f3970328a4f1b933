import collections

import numpy as np
import pytest
from scipy import stats

from rltask.samplers import Uniform
from tests.helpers import episode, task_of

LENGTHS = {0: 1, 1: 9, 2: 3, 3: 20, 4: 4}  # Episodes 0 and 3 share an epoch, as do 1 and 4.
DRAWS, LENGTH = 60_000, 3


@pytest.mark.parametrize("view", ["batches", "slices", "single slices"])
@pytest.mark.parametrize("by_trajectory", [False, True])
def test_draws_are_uniform_over_all_epochs(gather, view, by_trajectory):
    task = task_of([], seed=11)
    for number, steps in LENGTHS.items():
        task.store.add(episode(number, steps), number % 3)
    if view == "batches":
        stream = task.trajectory_batch_stream(DRAWS, None, LENGTH, None, False, by_trajectory)
        starts = next(stream).observations[:, 0]
    elif view == "slices":
        sampler = Uniform(by="trajectory" if by_trajectory else "item")
        starts = next(task.store.slices(DRAWS, LENGTH, sampler=sampler)).observations[:, 0]
    else:
        stream = task.trajectory_stream(None, LENGTH, False, by_trajectory)
        starts = np.array([next(stream)[0].observation for _ in range(3000)])

    slices = {number: max(1, steps - LENGTH + 1) for number, steps in LENGTHS.items()}
    weights = {
        100 * e + t: 1 / n if by_trajectory else 1 for e, n in slices.items() for t in range(n)
    }
    counts = collections.Counter(starts.astype(int).tolist())
    assert counts.keys() == weights.keys()
    expected = np.array(list(weights.values())) * len(starts) / sum(weights.values())
    assert stats.chisquare([counts[start] for start in weights], expected).pvalue > 0.001
    assert abs(np.corrcoef(starts[:-1], starts[1:])[0, 1]) < 4 / len(starts) ** 0.5
