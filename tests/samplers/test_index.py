import pytest

from rltask.store import Counts
from tests.helpers import episode, task_of


@pytest.mark.parametrize("epochs", [None, [-1], range(-100, 0)])
def test_adding_pruning_and_drawing_weigh_each_trajectory_a_few_times(monkeypatch, epochs):
    weighed, weights = [], Counts._weigh

    def counting(self, core, entries):
        weighed.append(len(entries))
        return weights(self, core, entries)

    monkeypatch.setattr(Counts, "_weigh", counting)
    task, one = task_of([], n_replay_epochs=200), episode(0, 3)
    for added in range(2000):
        task.store.add(one, added // 2)
        next(task.trajectory_batch_stream(1, epochs, max_slice_length=2))
    assert 2000 <= sum(weighed) < 8 * 2000  # A rescan per draw would make it 700,000.
