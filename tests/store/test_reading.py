import contextlib
import pickle

import numpy as np
import pytest

from rltask import ReplayStore
from rltask.kernel import fallback
from rltask.replay import core_of
from rltask.returns import discounted_returns
from rltask.samplers import Keys
from tests.helpers import assert_same


@pytest.mark.parametrize(("gamma", "has_discounts"), [(1, False), (0.9999, False), (0.9, True)])
def test_an_endless_episodes_returns_follow_from_its_held_rewards(
    gamma, has_discounts, monkeypatch
):
    chance, n = np.random.default_rng(0), 6000
    # Rewards that cancel make the order of the sums show, even in float32.
    rewards = np.float32(chance.normal(size=(n, 2)) + 2.0**30 * np.resize([1, -1, 0], (n, 1)))
    discounts = chance.choice([1, -1, 0.5], (n, 2)) if has_discounts else np.ones((n, 2))
    store = ReplayStore(gamma=gamma, max_replay_steps=3000, seed=0)
    (writer := store.writer(2)).reset(np.array([0, n + 1]))
    stream = store.slices(3, 40)
    for t in range(n):
        discount = discounts[t] if has_discounts else None
        writer.step([0, 0], rewards[t], np.array([t + 1, n + t + 2]), discount=discount)
        if t < 40 or chance.random() > 0.1:
            continue
        batch = next(stream)
        if chance.random() > 0.05:
            continue
        for first, returns in zip(batch.observations[:, 0], batch.returns, strict=True):
            env, start = divmod(first, n + 1)
            own = slice(start, t + 1), env
            expected = discounted_returns(rewards[own], gamma, discounts[own])[:40]
            np.testing.assert_allclose(returns, expected, rtol=2e-7, atol=1e-4)
        for is_native in "01":
            monkeypatch.setenv("RLTASK_NATIVE", is_native)
            copy = pickle.loads(pickle.dumps(store))
            again = next(copy.slices(3, 40, sampler=Keys(batch.keys[:, 0])))
            assert_same(again.returns, batch.returns)


def test_a_lanes_next_episode_takes_nothing_from_the_sums_of_the_last(gather):
    writer = (store := ReplayStore(gamma=1, seed=0)).writer()
    for epoch, steps in enumerate([700, 900, 300]):
        writer.reset(0)
        for t in range(steps):
            writer.step(0, epoch + 1, t + 1, epoch=epoch)
        for _ in range(40):  # In the end it pays to write them all.
            batch = next(store.slices(1, 2, epochs=[epoch]))
            assert_same(batch.returns, np.float32((steps - batch.observations) * (epoch + 1)))


def test_the_kernel_refuses_wild_entries_positions_and_sums_or_stays_inside():
    writer = (store := ReplayStore()).writer()
    if (kernel := core_of(store).kernel) is fallback:
        pytest.skip("Only the C checks its arguments.")
    writer.reset(0)
    for t in range(300):
        writer.step(0, 1, t)
    storage, chance = core_of(store).storage, np.random.default_rng(0)
    wild = [-(2**63), -33, -1, 0, 1, 2, 31, 64, 301, 302, 2**40, 2**61, 2**63 - 1]
    for _ in range(2000):
        chosen = np.array([storage.columns.schema.spans[n][0] for n in ("returns", "rewards")])
        table, position = storage.table.array[:1].copy(), np.array([5, 2, 2, 0, 4, 296, 0])
        sums = np.zeros(chance.integers(200), np.int64)
        for array in (table[0], position, chosen, sums[:5]):
            is_spoilt = chance.random(len(array)) < 0.1
            array[is_spoilt] = chance.choice(wild, is_spoilt.sum())
        with contextlib.suppress(ValueError):
            handle = storage.columns.handle(kernel)
            kernel.refresh(handle, table, position, {0: sums}, 0.5, *chosen.tolist())
