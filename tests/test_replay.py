import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import rltask
from rltask import ReplayStore, Trajectory
from tests.helpers import assert_same, contents, episode, numbers


def test_a_slice_batch_tells_how_each_episode_ended(gather):
    store = ReplayStore(gamma=0.5, seed=0)
    store.add([episode(1, 2, terminated=True), episode(2, 1, truncated=True, extras={"x": [9]})])
    batch = next(store.slices(20, 3))
    rows = {
        int(batch.observations[i, 0]): jax.tree_util.tree_map(lambda x, i=i: x[i].tolist(), batch)
        for i in range(20)
    }
    first, second = rows[100], rows[200]
    assert (first.terminated, first.truncated) == ([False, True, False], [False] * 3)
    assert (second.terminated, second.truncated) == ([False] * 3, [True, False, False])
    assert (first.last_observations, second.last_observations) == (102, 201)
    assert (first.extras, second.extras) == ({"x": [0, 0, 0]}, {"x": [9, 0, 0]})
    assert (first.returns, first.weights, first.dist_inputs) == ([1.5, 1, 0], 1, None)
    assert (batch.keys.dtype, batch.keys.shape, first.keys[2]) == (np.uint32, (20, 3, 2), [0, 0])


def test_slices_have_one_shape_so_jit_traces_once():
    store, traces = ReplayStore(seed=0), []
    store.add([episode(0, n) for n in (2, 3, 5)])
    sums = jax.jit(lambda batch: traces.append(1) or batch.mask.sum(axis=1))
    stream = store.slices(2, 4)
    assert {int(n) for _ in range(50) for n in sums(next(stream))} == {2, 3, 4}
    assert len(traces) == 1


def test_add_goes_to_the_newest_epoch_by_default():
    store = ReplayStore()
    store.add(episode(0, 1))
    store.add(episode(1, 2), epoch=4)
    store.add(iter([episode(2, 3)]), epoch=2)
    store.add(episode(3, 4))
    store.add([], epoch=9)
    assert (store.epochs, numbers(store.trajectories())) == ([0, 2, 4], [0, 2, 1, 3])
    assert (store.n_steps, store.nbytes) == (10, (10 + 4) * (4 + 8 + 4 + 4))


def test_a_refused_add_neither_stores_nor_widens_nor_prunes():
    store = ReplayStore(n_replay_epochs=1)
    store.add(episode(0, 2))
    before = contents(store)
    widening = Trajectory.from_arrays([0.1, 0.2], [0.5], [1], dist_inputs=[1])
    with pytest.raises(rltask.Error, match=r"observations has shape \(3,\).*shape \(\)"):
        store.add([widening, Trajectory(np.zeros(3))], epoch=1)
    assert_same(contents(store), before)


def test_returns_follow_the_gamma_of_the_store_that_they_move_to():
    source, target = ReplayStore(gamma=1), ReplayStore(gamma=0.5)
    source.add(episode(0, 2))
    target.add(source.trajectories())
    assert target.trajectories()[0].to_np().returns.tolist() == [1.5, 1]


def test_a_slice_is_stored_with_the_observation_after_it():
    store = ReplayStore()
    store.add(episode(0, 5, terminated=True)[1:3])
    [stored] = store.trajectories()
    assert (stored.to_np().observations.tolist(), stored.terminated) == ([1, 2, 3], False)


def test_a_stream_with_a_seed_leaves_the_stores_generator_alone():
    stores = [ReplayStore(seed=seed) for seed in (1, 1, 2)]
    for store in stores:
        store.add(episode(0, 50))
    assert_same(*(next(stores[i].slices(8, 2, seed=7)) for i in (0, 2)))
    assert_same(*(next(stores[i].slices(8, 2)) for i in (0, 1)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: store.slices(0, 1), "batch_size=0"),
        (lambda store: store.slices(1, None), "length=None"),
        (lambda store: store.slices(1, 2, min_length=3), "min_length=3"),
        (lambda store: store.slices(1, 2, sampler="uniform"), "sampler='uniform'"),
        (lambda store: rltask.samplers.Uniform(by="trajectories"), "Did you mean 'trajectory'"),
        (lambda store: store.add(episode(0, 1), epoch=-1), "epoch=-1"),
        (lambda store: store.add(3), "3 is not a Trajectory"),
        (lambda store: store.add(episode(0, 1)[:0]), "empty slice"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(rltask.Error, match=message):
        call(ReplayStore())


def test_stored_steps_and_trajectories_cost_no_python_objects():
    store, one = ReplayStore(), episode(0, 10)
    store.add(one)
    gc.collect()
    before = sys.getallocatedblocks()
    store.add([one] * 10_000)
    gc.collect()
    assert sys.getallocatedblocks() - before < 2000


def test_threads_add_draw_and_save_at_once(gather, tmp_path):
    store = ReplayStore(n_replay_epochs=3, seed=0)
    store.add(episode(1, 4))

    turn = threading.Barrier(2, timeout=60)

    def write():
        for epoch in range(200):
            turn.wait()  # Or one would fall behind the epochs that are kept.
            store.add(episode(epoch + 1, 4), epoch)

    def draw():
        for _, batch in zip(range(200), store.slices(16, 3), strict=False):
            assert (np.diff(batch.observations) == 1).all()
            assert (batch.actions == batch.observations).all()

    def save():
        for _ in range(10):
            store.save(tmp_path / "task.pkl")

    with ThreadPoolExecutor(5) as pool:
        for job in [pool.submit(work) for work in (write, write, draw, save, save)]:
            job.result()
    assert numbers(store.trajectories()) == [198, 198, 199, 199, 200, 200]
    assert all(len(t) == 5 for t in ReplayStore.load(tmp_path / "task.pkl").trajectories())
