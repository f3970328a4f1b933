import pytest

from rltask.samplers.index import SliceIndex
from tests.helpers import episode, task_of


@pytest.mark.parametrize("epochs", [None, [-1], range(-100, 0)])
def test_adding_pruning_and_drawing_weigh_each_trajectory_about_once(monkeypatch, epochs):
    weighed, weights = [], SliceIndex._weights

    def counting(self, entries, ids):
        weighed.append(len(entries))
        return weights(self, entries, ids)

    monkeypatch.setattr(SliceIndex, "_weights", counting)
    task, one = task_of([], n_replay_epochs=200), episode(0, 3)
    for added in range(2000):
        task.store.add(one, added // 2)
        next(task.trajectory_batch_stream(1, epochs, max_slice_length=2))
    assert 2000 <= sum(weighed) < 3 * 2000  # A rescan per draw would make it 700,000.
