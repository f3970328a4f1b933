"""One ratio over runners and shards. The rule itself is tested in tests/store/test_ratio.py."""

import threading

import numpy as np
import pytest

from rltask import ReplayStore, RLTask
from rltask.distributed import RayCollector, ShardedStore
from rltask.errors import Deadlock
from rltask.replay import core_of
from tests.real_ray.helpers import Walk, kill, obeying
from tests.store.test_ratio import WAIT, attempt, started, steps, until, waiting

GO = {"action": 1}


@pytest.fixture(scope="module")
def team():
    task = RLTask(Walk, [], seed=0, n_replay_epochs=None)
    with (
        ShardedStore(2, seed=0, draw_ahead=2) as store,
        RayCollector(task, obeying, 2, max_staleness=1, store=store) as collector,
    ):
        yield store, collector


def test_fast_runners_and_slow_ones_keep_within_the_slack(team):
    """The slow side goes on only once the other is held."""
    (store, collector), stop, is_slow, sizes = team, threading.Event(), threading.Event(), []

    def collect():
        while not stop.is_set():
            before = store.n_steps
            collector.collect(GO, 10)
            sizes.append(store.n_steps - before)
            until(lambda: stop.is_set() or not (is_slow.is_set() and limit.may_draw))

    def note(n_batches):
        seen.append(8 * n_batches - 2 * (store.n_steps - 30))
        assert limit.excess == seen[-1]

    stream, seen = store.transitions(8), []
    with store.limit_ratio(2, min_steps=30, slack=12, timeout=WAIT) as limit:
        actor = started(collect)
        try:
            for n in range(30):
                until(lambda: is_slow.is_set() or not limit.may_write)
                with core_of(store).transaction():
                    note(n)
                    next(stream)
                    note(n + 1)
                if n == 10:
                    is_slow.set()
        finally:
            stop.set()
    actor.result(WAIT)
    assert -12 - 2 * max(sizes) < min(seen) <= -12
    assert 12 <= max(seen) < 12 + 8


@pytest.mark.filterwarnings("ignore::rltask.distributed.ShardLost")
def test_one_thread_takes_turns_through_a_loss_and_a_load(team, tmp_path):
    store, collector = team
    with store.limit_ratio(2, min_steps=0, slack=12, timeout=0) as limit:
        stream = store.slices(8, 2)
        while not limit.may_write:
            next(stream)
        while limit.may_write:
            collector.collect(GO, 10)
        before = store.n_steps, collector.version, limit.excess
        with pytest.raises((Deadlock, TimeoutError), match="behind"):
            collector.collect(GO, 10)
        assert not attempt(lambda: store.add(steps(1)))
        assert (store.n_steps, collector.version, limit.excess) == before
        store.save(tmp_path / "s.pkl")
        kill(store._shards.actors[0])
        drawn = 0
        while attempt(stream.__next__):
            drawn += 8
        assert 12 <= limit.excess == before[2] + drawn < 12 + 8
    merged = ReplayStore.load(tmp_path / "s.pkl")
    with merged.limit_ratio(1, min_steps=before[0] + 1, slack=1) as limit:
        assert (limit.excess, limit.may_draw) == (before[2], False)


def test_a_load_keeps_the_counts_a_stream_with_nothing_lets_writers_on_and_close_ends_a_wait(
    tmp_path,
):
    local = ReplayStore(max_replay_steps=4)
    local.limit_ratio(1, min_steps=6, slack=1)
    local.add(steps(8))
    local.remove_epoch(0)
    local.save(tmp_path / "s.pkl")
    with ShardedStore.load(tmp_path / "s.pkl", 1) as store:
        limit = store.limit_ratio(1, min_steps=6, slack=1, timeout=WAIT)
        assert (limit.excess, limit.may_draw) == (-2, True)
        writer = waiting(lambda: [store.add(steps(n)) for n in (1, 2, 3, 4)])
        assert np.all(next(store.slices(2, 3, min_length=3)).mask)
        assert (limit.excess, writer.done()) == (-2 - 6 + 2, False)
    assert "closed" in str(writer.exception(WAIT))
