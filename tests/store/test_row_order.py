import numpy as np
import pytest

from rltask import ReplayStore
from rltask.samplers import Passes
from rltask.store.tables import row_order
from tests.helpers import episode, numbers


@pytest.mark.parametrize("cap", [None, 300])
def test_a_key_finds_its_step_for_as_long_as_that_is_held(cap, monkeypatch):
    monkeypatch.setattr(row_order, "_SMALLEST", 2)
    monkeypatch.setattr(row_order, "_RATIO", 2)
    store, chance, n = ReplayStore(max_replay_steps=cap), np.random.default_rng(0), 7
    (writer := store.writer(n)).reset(np.arange(n))
    keys, values = np.zeros((0, 2), np.uint32), np.zeros(0, int)
    for t in range(1, 120):
        ends, epoch = chance.random(n) < 0.3, t // 9
        writer.step(t * n + np.arange(n), np.ones(n), np.arange(n), terminated=ends, epoch=epoch)
        writer.reset(np.arange(n), ends)
        if t % 25 == 0:
            store.remove_epoch(epoch - 1)
        newest = next(store.transitions(9 * n, epochs=[-1], sampler=Passes(shuffle=False)))
        assert newest.actions[newest.mask > 0].tolist() == [
            *range(max(epoch * 9, 1) * n, t * n + n)
        ]
        keys, values = np.vstack([keys, newest.keys]), np.append(values, newest.actions)
        held = np.concatenate([own.to_np().actions for own in store.trajectories()])
        assert store.read(keys).actions.tolist() == (values * np.isin(values, held)).tolist()


def test_trajectories_come_by_epoch_and_a_pass_in_order_when_epochs_take_turns():
    store = ReplayStore()
    for number in range(1, 31):
        store.add(episode(number, 2), epoch=-number % 3)
        before = store.trajectories()
        assert numbers(before) == sorted(range(1, number + 1), key=lambda own: -own % 3)
    store.remove_epoch(1)
    assert len(before) == 30
    assert numbers(store.trajectories()) == [*range(3, 31, 3), *range(1, 31, 3)]
    batch = next(store.slices(11, 2, epochs=[2], sampler=Passes(shuffle=False)))
    firsts = [episode(number, 2).to_np().observations[0] for number in range(1, 31, 3)]
    np.testing.assert_array_equal(batch.observations[batch.mask[:, 0] > 0, 0], firsts)
