import concurrent.futures
import contextlib
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rltask
from rltask import ReplayStore, Trajectory
from rltask.device import prefetch
from rltask.store import Oldest, removal
from rltask.store.columns import blocks
from rltask.store.drawing import plan
from tests.helpers import assert_same, each_gather, task_of, write


def values(batch):
    return [
        row[mask > 0].tolist() for row, mask in zip(batch.observations, batch.mask, strict=True)
    ]


def test_it_gives_the_oldest_and_removes_them(gather):
    store = ReplayStore()
    queue = store.queue(2, 1, max_steps=3, timeout=0)
    writer = write(store, [1, 2, 3, 4])
    with pytest.raises(TimeoutError, match="stayed full"):
        writer.step(4, 0, 5)
    assert values(next(queue)) == [[1], [2]]
    writer.step(4, 0, 5)
    assert (store.n_steps, values(next(queue)), store.n_steps) == (2, [[3], [4]], 0)
    with pytest.raises(TimeoutError, match="no whole batch"):
        next(queue)


def test_half_written_slices_do_not_count_toward_a_full_queue():
    store = ReplayStore()
    queue = store.queue(1, 4, max_steps=4, timeout=0)
    writers = [write(store, range(start, start + 4)) for start in range(0, 100, 10)]
    writers[7].step(73, 0, 74)
    assert values(next(queue)) == [[70, 71, 72, 73]]


@settings(max_examples=80)
@given(st.lists(st.tuples(st.sampled_from("sssssecdal"), st.integers(0, 2)), max_size=60))
def test_it_agrees_with_a_list_of_finished_slices(tmp_path_factory, changes):
    def run(native):
        store, path = ReplayStore(stack=3), tmp_path_factory.mktemp("queue") / "s.pkl"
        queue, writers = (
            store.queue(2, 3, max_steps=999, timeout=0),
            [store.writer() for _ in range(3)],
        )
        pending, ready, places, delivered = [[], [], []], [], {}, []

        def finish(i):
            ready.extend([pending[i]] if pending[i] else [])
            pending[i] = []

        def take(batch):
            ready.sort(key=lambda steps: steps[-1][0])
            expected = [[frames for _, frames in steps] for steps in ready[:2]]
            assert values(batch) == [*expected, [], []][:2]
            del ready[:2]
            delivered.append(batch)

        for time_, (kind, i) in enumerate(changes, 1):
            if kind in "sec":
                if i not in places:
                    places[i] = 100 * time_, 0, 0
                    writers[i].reset(100 * time_)
                start, t, epoch = places.pop(i)
                if kind == "c":
                    finish(i)
                writers[i].step(
                    0, 1, start + t + 1, terminated=kind == "e", epoch=epoch + (kind == "c")
                )
                pending[i].append((time_, [start + max(u, 0) for u in range(t - 2, t + 1)]))
                if kind == "e" or len(pending[i]) == 3:
                    finish(i)
                if kind != "e":
                    places[i] = start, t + 1, epoch + (kind == "c")
            elif kind == "a":
                store.add(Trajectory.from_arrays([time_] * (i + 1), [0] * i, [0] * i), 0)
                ready.extend([[(time_, [time_] * 3)] * i] if i else [])
            elif kind == "d" and len(ready) >= 2:
                take(next(queue))
            elif kind == "d":
                with pytest.raises(TimeoutError):
                    next(queue)
            else:
                store.save(path)
                if i == 0:
                    store, places = ReplayStore.load(path), {}
                    queue, writers = (
                        store.queue(2, 3, max_steps=999, timeout=0),
                        [store.writer() for _ in range(3)],
                    )
                    list(map(finish, range(3)))
            assert store.n_steps == sum(map(len, ready + pending))
        queue.close()
        list(map(finish, range(3)))
        list(map(take, queue))
        assert (ready, store.n_steps) == ([], 0)
        return delivered

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "SMALLEST_BLOCK", 50)
        patch.setattr(removal, "_PER_LANE", 0)
        assert_same(*each_gather(run))


def test_what_it_remembers_of_the_log_survives_truncations_cuts_and_removed_epochs(monkeypatch):
    def run():
        store, chance, n, delivered = ReplayStore(stack=2), np.random.default_rng(0), 9, []
        queue, writer = store.queue(2, 3, max_steps=999, timeout=0), store.writer(n)
        writer.reset(np.arange(n))
        for t in range(1, 150):
            ends, seen = chance.random(n) < 0.1, 2 * n * t + np.arange(n)
            writer.step(seen, seen, seen, terminated=ends, epoch=t // 7)
            with contextlib.suppress(TimeoutError):
                delivered.extend(values(next(queue)) for _ in range(chance.integers(6)))
            writer.reset(seen + n, ends | (chance.random(n) < 0.1))
            if t % 21 == 8:
                store.remove_epoch(t // 7 - 1)
        queue.close()
        return delivered + list(map(values, queue))

    remembered = run()
    monkeypatch.setattr(Oldest, "_state_of", lambda *_: object())  # It reads all of it each time.
    assert (remembered, len(remembered) > 200) == (run(), True)


def test_closing_wakes_a_waiting_learner_and_a_waiting_writer():
    empty, full = ReplayStore(), ReplayStore()
    queues = [store.queue(1, 1, max_steps=1) for store in (empty, full)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        learner, actor = pool.submit(list, queues[0]), pool.submit(write, full, [1, 2, 3])
        while not full.n_steps:
            time.sleep(0.01)
        assert not concurrent.futures.wait([learner, actor], 0.05).done
        for queue in queues:
            queue.close()
        assert (learner.result(10), type(actor.exception(10))) == ([], rltask.QueueClosed)
    assert list(map(values, queues[1])) == [[[1]]]


def test_a_queue_that_is_dropped_closes_and_a_new_one_opens_the_store_again():
    store = ReplayStore()
    store.queue(1, 1, max_steps=1)
    with pytest.raises(rltask.QueueClosed):
        write(store, [1, 2])
    with store.queue(1, 1, max_steps=1) as queue:
        write(store, [3, 4])
        assert values(next(queue)) == [[3]]
        with pytest.raises(rltask.Error, match="has a queue already"):
            store.queue(1, 1, max_steps=1)


def test_it_is_refused_where_steps_could_be_evicted_or_no_batch_could_fit():
    for options in ({"max_replay_steps": 9}, {"n_replay_epochs": 1}):
        with pytest.raises(rltask.Error, match=f"{next(iter(options))}=None"):
            ReplayStore(**options).queue(1, 1, max_steps=1)
    task = task_of([])
    with pytest.raises(rltask.Error, match="max_steps=5, but one batch can take 6"):
        task.store.queue(2, 3, max_steps=5)
    with task.store.queue(1, 1, max_steps=1), pytest.raises(rltask.Error, match="has a queue"):
        task.set_n_replay_epochs(1)


def test_four_actors_a_learner_and_a_saver_lose_double_and_tear_none_of_a_million_steps(tmp_path):
    n_envs, n_steps, store = 25, 10_000, ReplayStore()
    queue, done = store.queue(64, 16, max_steps=5000, timeout=120), threading.Event()

    def act(actor):
        """Environment e's observation is (e, steps so far, episode), and its action their sum."""
        seen = np.zeros((n_envs, 3), np.int32)
        seen[:, 0], rng, writer = (
            actor * n_envs + np.arange(n_envs),
            np.random.default_rng(actor),
            store.writer(n_envs),
        )
        writer.reset(seen)
        for _ in range(n_steps):
            actions, ended = seen.sum(axis=1), rng.random(n_envs) < 0.02
            seen[:, 1] += 1
            writer.step(actions, seen[:, 1], seen, terminated=ended)
            seen[:, 2] += ended
            writer.reset(seen, mask=ended)

    def assert_whole(batch):
        real, seen = batch.mask > 0, batch.observations
        assert (batch.actions == seen.sum(axis=2)).all()
        assert (batch.rewards == (seen[..., 1] + 1) * real).all()
        assert (np.diff(seen, axis=1)[real[:, 1:]] == [0, 1, 0]).all()

    def save():
        saves = 0
        while not done.wait(0.1):
            store.save(tmp_path / "s.pkl")
            loaded, saves = ReplayStore.load(tmp_path / "s.pkl"), saves + 1
            assert loaded.n_steps < 5000 + 100 * 16 + n_envs
            for batch in (
                loaded.slices(64, 16, sampler=rltask.samplers.Passes()) if loaded.n_steps else ()
            ):
                assert_whole(batch)
        return saves

    def learn():
        counts = np.zeros(4 * n_envs, int)
        with queue:
            for batch in queue:
                assert_whole(batch)
                for (env, t, _), n in zip(
                    batch.observations[:, 0], batch.mask.sum(axis=1), strict=True
                ):
                    assert t == counts[env] or not n
                    counts[env] += n
        return counts

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        learner, saver = pool.submit(learn), pool.submit(save)
        actors = concurrent.futures.wait([pool.submit(act, actor) for actor in range(4)]).done
        queue.close()
        done.set()
        assert learner.result().tolist() == [n_steps] * 4 * n_envs
        assert ([actor.result() for actor in actors], saver.result() > 0) == ([None] * 4, True)
    assert (store.n_steps, len(store._core.storage.columns.blocks) <= 200) == (0, True)


@pytest.mark.parametrize("ahead", [iter, prefetch])
@pytest.mark.parametrize(("n", "length"), [(1, 2), (3, 5), (2, 16)])
def test_a_packed_queue_of_the_least_size_gives_every_step_once(ahead, n, length):
    store = ReplayStore(stack=2)
    queue = store.queue(n, length, max_steps=n * length, timeout=60, packed=True)

    def act(actor):
        """An episode's observations count on from the one after the last episode's final one."""
        sizes, writer = np.random.default_rng(actor).geometric(0.2, 8), store.writer()
        ends = 1000 * actor + (sizes + 1).cumsum()
        episodes = [range(end - size, end + 1) for end, size in zip(ends, sizes, strict=True)]
        for own in episodes:
            write(store, own, "terminated" if own is not episodes[-1] else None, writer=writer)
        return [step for own in episodes for step in own[:-1]], writer

    def learn():
        given = []
        for batch in ahead(queue):
            seen, real = np.asarray(batch.observations)[..., -1], np.asarray(batch.mask) > 0
            assert not real[:, -1].any()
            assert (np.diff(seen)[real[:, :-1]] == 1).all()
            assert not np.diff(batch.segments)[real[:, :-1]].any()
            given += seen[real].tolist()
        return given

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        learner = pool.submit(learn)
        with queue:
            written = list(pool.map(act, range(3)))
        assert sorted(learner.result()) == [step for steps, _ in written for step in steps]
    assert store.n_steps == 0


def test_a_packed_queue_splits_a_slice_to_fill_a_row_and_keeps_its_steps_if_a_draw_fails(
    gather, monkeypatch
):
    store = ReplayStore()
    queue = store.queue(2, 5, max_steps=99, timeout=0, packed=True)
    for first, steps in (10, 2), (20, 3), (30, 1):
        write(store, range(first, first + steps + 1), "terminated")
    with monkeypatch.context() as patch:
        patch.setattr(plan.Plan, "gather", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            next(queue)
    batch = next(queue)
    assert batch.observations.tolist() == [[10, 11, 12, 20, 21], [21, 22, 23, 30, 31]]
    assert batch.terminated.tolist() == [[0, 1, 0, 0, 0], [0, 1, 0, 1, 0]]
    assert (batch.mask.sum(), store.n_steps, "segments" in repr(queue)) == (6, 0, True)
