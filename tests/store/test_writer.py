import concurrent.futures
import itertools
import time
import tracemalloc

import numpy as np
import pytest

import rltask
from rltask import ReplayStore
from rltask.samplers import Prioritized, Uniform
from rltask.store.tables import lanes
from tests.helpers import (
    assert_same,
    at_every_bytecode,
    contents,
    distinct,
    everything,
    task_of,
    write,
)


def observations(store):
    return [t.to_np().observations.tolist() for t in store.trajectories()]


def whole_episodes(store):
    """The recipe in the docs."""
    return [t for t in store.trajectories() if t.first_step == 0 and (t.terminated or t.truncated)]


@pytest.mark.parametrize(
    ("last", "newest", "episodes"),
    [
        (5, [3, 4, 5], [[0, 1, 2], [3, 4]]),
        (7, [5, 6, 7], [[3, 4], [5, 6, 7]]),
        (10, [8, 9, 10], [[5, 6, 7], [8, 9]]),
    ],
)
def test_the_newest_steps_and_the_episodes_that_are_still_whole(last, newest, episodes):
    store = ReplayStore(max_replay_steps=6)
    writer = store.writer()
    for i in range(last + 1):
        if i in (0, 3, 5, 8, 10):
            writer.reset(i)
        writer.step(i, 0, i + 1, terminated=i in (2, 4, 7, 9))
    assert everything(store).actions.tolist() == list(range(last - 5, last + 1))
    assert everything(store).actions[-3:].tolist() == newest
    assert distinct(next(store.transitions(99, sampler=Uniform(newest=3))).actions) == newest
    assert [t.to_np().actions.tolist() for t in whole_episodes(store)] == episodes


def test_an_episode_that_lost_its_start_or_lacks_its_end_is_not_drawn_as_a_whole_one(gather):
    writer = (task := task_of([], max_replay_steps=4)).store.writer()
    for values, ending in (
        ([1, 2, 3], "terminated"),
        ([11, 12, 13], "terminated"),
        ([21, 22], None),
    ):
        write(task.store, values, ending, writer=writer)
    batch = next(task.trajectory_batch_stream(99, include_final_state=True))
    assert distinct(batch.observations) == [[11, 12, 13]]
    assert observations(task.store) == [[2, 3], [11, 12, 13], [21, 22]]


def test_one_add_that_is_larger_than_the_store_leaves_its_newest_steps():
    store = ReplayStore(max_replay_steps=3)
    store.add(
        [rltask.Trajectory.from_arrays(range(n + 1), range(n), range(n)) for n in (0, 4, 0, 9)]
    )
    assert (observations(store), store.trajectories()[0].first_step) == ([[6, 7, 8, 9]], 6)


def test_a_writer_that_waited_until_all_its_steps_left_goes_on():
    store = ReplayStore(max_replay_steps=2)
    idle = write(store, [1, 2])
    write(store, range(10, 9000))
    idle.step(2, 0, 3)
    assert observations(store) == [[8998, 8999], [2, 3]]


def test_returns_follow_an_open_episode_exactly(gather):
    store, rewards = ReplayStore(gamma=0.5), np.random.default_rng(0).normal(size=300).astype("f4")
    writer = store.writer()
    writer.reset(0)
    for t, reward in enumerate(rewards, 1):
        writer.step(0, reward, t)
        if t % 7 < 2:
            expected = rltask.returns.discounted_returns(rewards[:t], 0.5)
            assert_same(next(store.slices(1, t)).returns[0], expected)


def test_a_load_truncates_the_open_episode_and_never_joins_it_to_the_next(tmp_path):
    task = task_of([])
    writer = write(task.store, [0, 1, 2, 3])
    task.save_to_file(tmp_path / "task.pkl")
    writer.step(3, 0, 4)
    task.init_from_file(tmp_path / "task.pkl")
    with pytest.raises(rltask.Error, match="Call reset"):
        writer.step(4, 0, 5)
    write(task.store, range(8), "truncated", writer=writer)
    assert [(len(t) - 1, t.truncated) for t in task.store.trajectories()] == [(3, True), (7, True)]


def test_a_step_needs_a_reset_at_the_start_and_after_an_end():
    store = ReplayStore()
    for writer in (
        store.writer(),
        write(store, [0, 1], "terminated"),
        write(store, [0, 1], "truncated"),
    ):
        with pytest.raises(rltask.Error, match="Call reset"):
            writer.step(0, 0, 0)
    assert store.n_steps == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"new_observation": [1, 2]}, r"observations has shape \(2,\)"),
        ({"reward": np.nan}, "NaN"),
        ({"action": None}, "actions is None"),
        ({"extras": {"y": 1}}, "same structure"),
        ({"extras": {"x": 1, "y": 1}}, "same structure"),
        ({"extras": {"x": "one"}}, "given text"),
        ({"extras": [1]}, "must be a dict"),
        ({"epoch": -1}, "epoch=-1"),
        ({"terminated": [1, 0]}, "one True or False"),
    ],
)
@pytest.mark.parametrize("start", [[5], [5, 6]])
def test_a_bad_step_changes_nothing_and_the_episode_goes_on(change, message, start):
    store = ReplayStore()
    write(store, [0, 1], "terminated", extras={"x": 1})
    writer, before = write(store, start, extras={"x": 1}), contents(store)
    with pytest.raises(rltask.Error, match=message):
        writer.step(**{"action": 0.5, "reward": 1, "new_observation": 0.5} | change)
    assert_same(contents(store), before)
    writer.step(1, 1, 7)
    assert observations(store) == [[0, 1], [*start, 7]]


def test_a_bad_reset_leaves_the_episode_open():
    store = ReplayStore()
    writer = write(store, [0, 1])
    with pytest.raises(rltask.Error, match="shape"):
        writer.reset([1, 2])
    writer.step(1, 1, 2)
    assert observations(store) == [[0, 1, 2]]


def test_dtypes_and_values_survive_and_columns_widen_without_loss(gather, tmp_path):
    store, seen = ReplayStore(), {"image": np.uint8([1, 2]), "id": 2**40 + 5, "flag": True}
    writer = store.writer()
    writer.reset(seen)
    writer.step(1, 0, seen)
    store.save(tmp_path / "s.pkl")
    writer.step(0.5, 0.5, seen, terminated=2, extras={"p": np.float64(0.1)})
    store.save(tmp_path / "s.pkl")
    batch = next(ReplayStore.load(tmp_path / "s.pkl").slices(1, 3))
    assert_same(
        batch.observations, {k: np.array([[v, v, np.zeros_like(v)]]) for k, v in seen.items()}
    )
    assert (batch.rewards.tolist(), batch.actions.tolist()) == ([[0, 0.5, 0]], [[1, 0.5, 0]])
    assert (batch.extras["p"].tolist(), batch.terminated.tolist()) == ([[0, 0.1, 0]], [[0, 1, 0]])


def test_an_array_that_is_reused_or_a_batch_that_is_overwritten_changes_nothing():
    store, state = ReplayStore(), np.zeros(1)
    writer = store.writer()
    writer.reset(state)
    for _ in range(3):
        state += 1
        writer.step(0, 0, state)
    next(store.transitions(9)).observations[:] = 7
    assert observations(store) == [[[0], [1], [2], [3]]]


def test_container_actions_keep_their_log_probabilities_by_key(gather, tmp_path):
    action = {"move": np.int32(2), "arm": {"grip": True, "gear": np.uint8(0)}}
    logs = {"arm": {"gear": np.log(0.8), "grip": np.log(0.25)}, "move": np.log(0.5)}
    store = ReplayStore()
    write(store, [0]).step(action, 0, 1, extras={"log_probs": logs})
    store.save(tmp_path / "s.pkl")
    batch = everything(ReplayStore.load(tmp_path / "s.pkl"))
    assert_same(
        batch.actions,
        {"move": np.int32([2]), "arm": {"grip": np.array([True]), "gear": np.uint8([0])}},
    )
    kept = batch.extras["log_probs"]
    assert kept["move"] + sum(kept["arm"].values()) == pytest.approx([-2.302585])


def test_a_converter_follows_writers_across_a_cut():
    def convert(step):
        return step.observation * 10, step.action, None, step.reward, step.discounted_return

    task = task_of([], gamma=0.5, timestep_to_np=convert)
    stream, writer = task.trajectory_batch_stream(99, max_slice_length=1), write(task.store, [1, 2])
    assert distinct(next(stream).returns) == [[1]]
    writer.step(2, 1, 3)
    writer.step(3, 1, 4, epoch=1)
    batch = next(stream)
    rows = np.hstack([batch.observations, batch.actions, batch.returns])
    assert distinct(rows) == [[10, 1, 1.5], [20, 2, 1], [30, 3, 1]]


def test_writers_that_are_dropped_give_their_lane_back(monkeypatch):
    monkeypatch.setattr(lanes, "MAX_LANES", 2)
    store = ReplayStore()
    for start in (0, 10, 20):
        write(store, [start, start + 1])
    kept = [write(store, [start, start + 1]) for start in (30, 40)]
    with pytest.raises(rltask.Error, match="2 episodes are open"):
        write(store, [50, 51])
    kept[0].step(31, 0, 32)
    assert observations(store) == [[0, 1], [10, 11], [20, 21], [30, 31, 32], [40, 41]]


@pytest.mark.parametrize("length", [7, None])
@pytest.mark.parametrize("n_writers", [1, 3])
def test_nothing_grows_once_eviction_has_begun(length, n_writers):
    store, sizes = ReplayStore(max_replay_steps=500, stack=2), []
    writers = [write(store, [np.zeros(256)]) for _ in range(n_writers)]
    stream, columns = store.transitions(4, sampler=Prioritized()), store._core.storage
    tracemalloc.start()
    for t, writer in zip(range(10_000), itertools.cycle(writers), strict=False):
        writer.step(0, 0, np.zeros(256), epoch=t // 1000)
        if length and t % length == 0:
            writer.reset(np.zeros(256))
        if t % 100 == 99:
            next(stream)
            blocks = sum(c.nbytes for block in columns.columns.blocks for c in block.columns)
            sizes.append(tracemalloc.get_traced_memory()[0] + blocks)
    tracemalloc.stop()
    assert max(sizes[60:]) < 1.1 * max(sizes[10:40])


def test_threads_write_while_others_draw_and_save(gather, tmp_path):
    store = ReplayStore(max_replay_steps=700, gamma=1)

    def act(number):
        for start in range(10_000 * number, 10_000 * number + 1500, 50):
            write(store, range(start, start + 40), "terminated")

    def check(each):
        batch = next(each.slices(32, 4, min_length=4, sampler=Prioritized()))
        assert (np.diff(batch.observations) == 1).all()
        assert (np.diff(batch.returns) == -1).all()
        assert_same(batch.actions, batch.observations)
        each.update_priorities(batch.keys, batch.returns)

    act(0)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        running = [pool.submit(act, number) for number in (1, 2, 3)]
        while not all(future.done() for future in running):
            check(store)
            store.save(tmp_path / "s.pkl")
            check(ReplayStore.load(tmp_path / "s.pkl"))
    assert ([future.result() for future in running], store.n_steps) == ([None] * 3, 700)


@pytest.mark.parametrize("n_envs", [None, 1])
def test_a_reward_that_would_overflow_a_return_is_refused(gather, n_envs):
    store, row = ReplayStore(gamma=0.5), np.atleast_1d if n_envs else np.float64
    (writer := store.writer(n_envs)).reset(row(0.0))
    for reward in [1e38] * 9 + [2.5e38]:
        writer.step(row(0.0), row(reward), row(0.0))
    with pytest.raises(rltask.Error, match=r"reward is 2.5e\+38.*beyond float32"):
        writer.step(row(0.0), row(2.5e38), row(0.0))
    writer.step(row(0.0), row(2.5e38), row(0.0), epoch=1)  # Returns stop at a cut.
    assert np.isfinite(next(store.slices(9, 10)).returns).all()


def test_dropping_a_writer_or_closing_a_task_truncates_its_episodes(gather):
    store, task = ReplayStore(), rltask.RLTask("CartPole-v1", [], n_envs=2)
    write(store, [0, 1, 2])
    task.collect_steps(lambda *_: ([0, 0], None), 2)
    task.close()
    assert [t.truncated for t in [*store.trajectories(), *task.store.trajectories()]] == [True] * 3


def test_a_writer_may_be_collected_at_any_moment_of_anothers_write(gather):
    store = ReplayStore()
    doomed = [write(store, [0, 1]) for _ in range(40)]
    writer, turns = write(store, [5, 6]), itertools.count()

    def drop():
        if doomed and next(turns) % 9 == 0:
            doomed.pop()

    while doomed:
        at_every_bytecode(lambda: writer.step(6, 0, 6), drop)
    for _ in range(2000):
        if sum(t.truncated for t in store.trajectories()) == 40:
            break
        time.sleep(0.01)
    assert [t.truncated for t in store.trajectories()] == [True] * 40 + [False]
