import contextlib
import gc
import itertools
import os
import threading
import time
import unittest.mock

import jax
import numpy as np
import pytest

import rltask
from rltask import ReplayStore
from rltask.device import placing, prefetch, shard, staging
from tests.helpers import at_every_bytecode, everything, run_python, write


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_prefetching():
    return any(thread.name == "rltask-prefetch" for thread in threading.enumerate())


def test_batches_keep_their_order_and_nesting_and_text_stays_on_the_host():
    text = np.array(["a"], object)
    staged = prefetch([({"a": 1}, 2), ({"a": 3}, text)])
    first, second = staged
    assert (first, second[0], second[1].tolist() == ["a"]) == (({"a": 1}, 2), {"a": 3}, True)
    assert isinstance(first[1], jax.Array)
    assert next(staged, None) is None


def test_it_draws_just_so_many_ahead():
    drawn = []
    with prefetch((drawn.append(i) or i for i in itertools.count()), size=3) as staged:
        for taken in range(3):
            wait_for(lambda taken=taken: len(drawn) >= taken + 3)
            time.sleep(0.02)
            assert (len(drawn), next(staged)) == (taken + 3, taken)


def test_an_error_reaches_the_consumer_and_a_stream_that_recovers_goes_on():
    store = ReplayStore()
    with prefetch(store.transitions(2)) as staged:
        with pytest.raises(rltask.NotEnoughData):
            next(staged)
        write(store, [5, 6])
        assert next(staged).observations.tolist() == [5, 5]


def test_a_large_integer_is_refused_and_never_wraps():
    store = ReplayStore()
    write(store, [{"id": 2**40 + 5}, {"id": 0}])
    with (
        prefetch(store.transitions(1)) as staged,
        pytest.raises(rltask.Error, match=r"/id has the value 1099511627781"),
    ):
        next(staged)


@pytest.mark.parametrize("how", ["closed", "dropped", "failed"])
def test_its_thread_ends(how):
    staged = prefetch(ReplayStore().transitions(1) if how == "failed" else itertools.count())
    if how == "failed":
        with pytest.raises(rltask.NotEnoughData):
            next(staged)
    assert is_prefetching()
    if how == "closed":
        staged.close()
        assert next(staged, None) is None
    else:
        del staged
        gc.collect()
    wait_for(lambda: not is_prefetching())


@pytest.mark.parametrize("options", [{"stream": 3}, {"size": 0}, {"sharding": "gpu"}], ids=str)
def test_a_bad_argument_is_named(options):
    with pytest.raises(rltask.Error, match=f"{next(iter(options))}="):
        prefetch(**{"stream": []} | options)


def test_a_remainder_is_refused_unless_it_is_to_be_dropped_or_padded():
    batch = {"x": np.arange(10), "y": (jax.numpy.ones((10, 2)), None)}
    with pytest.raises(rltask.Error, match='10 rows.*remainder="drop"'):
        shard(batch, 4)
    dropped, padded = shard(batch, 4, "drop"), shard(batch, 4, "pad")
    assert (dropped["x"].tolist(), dropped["y"][0].shape) == (
        [[0, 1], [2, 3], [4, 5], [6, 7]],
        (4, 2, 2),
    )
    assert (padded["x"][-1].tolist(), padded["y"][0].sum()) == ([9, 0, 0], 20)
    assert shard(np.arange(203), 4, remainder="drop").shape == (4, 50)
    for bad, message in (
        ({"x": np.ones(8), "y": np.ones(4)}, "same first axis"),
        (np.ones(3), "3 rows"),
        (1, "shape"),
    ):
        with pytest.raises(rltask.Error, match=message):
            shard(bad, 4, "drop")


ON_FOUR_DEVICES = """
import jax, numpy as np, rltask
from jax.sharding import Mesh, NamedSharding, PartitionSpec
store = rltask.ReplayStore()
store.add(rltask.Trajectory.from_arrays({"x": np.arange(9)}, np.arange(8), np.ones(8)))
stream = lambda: store.transitions(8, sampler=rltask.samplers.Passes(shuffle=False))
print(jax.pmap(lambda b: b.observations["x"].sum())(rltask.device.shard(next(stream()), 4)))
sharding = NamedSharding(Mesh(np.array(jax.devices()), ("batch",)), PartitionSpec("batch"))
[batch] = rltask.device.prefetch(stream(), sharding=sharding)
print([(s.device.id, s.data.tolist()) for s in batch.actions.addressable_shards])

def homes(batches):  # Of enough batches to go every way: put, copied, and drawn by the consumer.
    arrays = jax.tree_util.tree_leaves([next(batches) for _ in range(30)])
    return {(d.id, x._committed) for x in arrays for d in x.devices()}

with jax.default_device(jax.devices()[2]):
    default = rltask.device.prefetch(store.transitions(8))
    given = rltask.device.prefetch(store.transitions(8), sharding=jax.devices()[3])
print(homes(default), homes(given), homes(rltask.device.prefetch(store.transitions(8))))
unclosed = rltask.device.prefetch(store.transitions(3), size=999)  # It is busy as Python ends.
"""


def test_on_four_devices():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    assert run_python(ON_FOUR_DEVICES, env=os.environ | flags).splitlines() == [
        "[ 1  5  9 13]",
        "[(0, [0, 1]), (1, [2, 3]), (2, [4, 5]), (3, [6, 7])]",
        "{(2, False)} {(3, True)} {(0, False)}",
    ]


def test_once_closed_it_takes_nothing_more_from_a_queue():
    store = ReplayStore()
    with store.queue(1, 2, max_steps=20) as queue:
        with prefetch(queue):
            time.sleep(0.05)
        assert not is_prefetching()
        write(store, range(5))
    assert [batch.actions.tolist() for batch in queue] == [[[0, 1]], [[2, 3]]]


def test_text_is_padded_with_text():
    assert shard(np.array(["a"], object), 2, "pad").tolist() == [["a"], [""]]


def test_what_it_has_drawn_ahead_from_a_queue_is_still_held_and_saved(tmp_path):
    write(store := ReplayStore(), range(11), "terminated")
    queue = store.queue(1, 2, max_steps=20)
    with prefetch(queue) as batches:
        assert next(batches).actions.tolist() == [[0, 1]]
        wait_for(lambda: batches._stage.ready)
        store.save(tmp_path / "task.pkl")
        assert next(queue).actions.tolist() == [[2, 3]]  # The very batch that it has drawn.
        assert next(batches).actions.tolist() == [[4, 5]]
        wait_for(lambda: batches._stage.ready)
    assert everything(ReplayStore.load(tmp_path / "task.pkl")).actions.tolist() == [*range(2, 10)]
    assert everything(store).actions.tolist() == [6, 7, 8, 9]


def test_it_gives_every_step_of_a_busy_queue_once_however_often_it_is_closed():
    store, found = ReplayStore(), []
    queue = store.queue(2, 3, max_steps=12, timeout=60)

    def act(start):
        writer = store.writer()
        for first in range(start, start + 400, 5):  # Each reset ends a slice after the fact.
            write(store, range(first, first + 6), writer=writer)

    actors = [threading.Thread(target=act, args=[start]) for start in (0, 400)]
    closer = threading.Thread(target=lambda: [*map(threading.Thread.join, actors), queue.close()])
    for thread in [*actors, closer]:
        thread.start()
    while closer.is_alive() or store.n_steps:
        with prefetch(queue) as batches:
            for batch in itertools.islice(batches, 3):
                found += np.asarray(batch.actions)[np.asarray(batch.mask) > 0].tolist()
    assert sorted(found) == list(range(800))


def test_a_queue_behind_another_iterator_is_refused():
    write(store := ReplayStore(), range(9))
    queue = store.queue(1, 2, max_steps=20)
    with (
        prefetch(b.actions for b in queue) as batches,
        pytest.raises(ValueError, match="queue itself"),
    ):
        next(batches)
    assert store.n_steps == 8


def test_it_goes_on_after_a_ctrl_c_at_any_bytecode():
    numbers = itertools.count()

    def failing_at_times():
        if (number := next(numbers)) % 5 == 4:
            raise KeyError(number)
        return np.int32(number)

    gc.collect()  # An earlier test's finalizer would take the interrupt.
    batches, last = prefetch(iter(failing_at_times, None)), -1
    for at in [*range(150)] * 3:
        bytecodes = itertools.count()

        def interrupt(bytecodes=bytecodes, at=at):
            if next(bytecodes) == at:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt, KeyError):
            at_every_bytecode(batches.__next__, interrupt)
        with contextlib.suppress(KeyError):
            assert last < (last := int(next(batches)))
    assert last > 450


@pytest.mark.parametrize("size", [1024, 2**17])
def test_a_stream_may_refill_one_buffer(size):
    def refilling():
        memory = np.zeros(size + 64, np.uint8)
        buffer = memory[-memory.ctypes.data % 64 :][:size]
        for value in range(4):
            buffer[:] = value
            yield {"x": buffer}

    assert [int(batch["x"][0]) for batch in list(prefetch(refilling()))] == [0, 1, 2, 3]


@pytest.mark.parametrize("wrap", [iter, lambda stream: (batch for batch in stream)])
def test_it_may_be_made_before_the_store_is_filled(wrap):
    store = ReplayStore()
    with prefetch(wrap(store.transitions(2))) as staged:
        time.sleep(0.05)
        write(store, [5, 6])
        assert next(staged).observations.tolist() == [5, 5]


def assert_as_put(batch, drawn):
    for ours, put in zip(
        *map(jax.tree_util.tree_leaves, (batch, jax.device_put(drawn))), strict=True
    ):
        assert isinstance(ours, jax.Array)
        assert (ours.dtype, ours.weak_type, ours.shape) == (put.dtype, put.weak_type, put.shape)
        assert np.asarray(ours).tobytes() == np.asarray(put).tobytes()


@pytest.mark.parametrize("has_x64", [False, True])
def test_every_way_gives_what_device_put_would_in_the_callers_thread(has_x64):
    dtypes = bool, np.uint8, np.int64, jax.numpy.bfloat16, np.float64, np.complex64
    drawn = [
        [
            *(np.arange(i, i + 6).astype(dtype)[::2] for dtype in dtypes),
            *(np.full(2**15, i / 3), np.zeros((0, 2)), np.full(1 + i // 2, i), np.array(i)),
            *(i, np.float32(i), jax.numpy.int8(i), np.float32([np.nan])),
        ]
        for i in range(4)
    ]
    with placing._enable_x64(has_x64):
        for batch, own in zip(prefetch(drawn), drawn, strict=True):
            assert_as_put(batch, own)


def test_shapes_that_keep_changing_are_not_compiled_for_without_end():
    with prefetch(np.ones(n // 2) for n in range(40)) as batches:
        assert [len(batch) for batch in batches] == [n // 2 for n in range(40)]
        assert len(batches._stage._placer._plans) == placing._MAX_PLANS


@pytest.mark.parametrize(
    ("name", "value"),
    [("jax_disable_jit", True), ("jax_debug_nans", True), ("jax_transfer_guard", "disallow")],
)
def test_jaxs_debugging_modes_change_nothing(name, value):
    before, drawn = getattr(jax.config, name), [np.float32([np.nan, i]) for i in range(3)]
    jax.config.update(name, value)
    try:
        batches = list(prefetch(drawn))
    finally:
        jax.config.update(name, before or ("allow" if value == "disallow" else False))
    assert_as_put(batches, drawn)


class Counting(rltask.samplers.Sampler):
    """Draws the steps in order, and notes in which threads."""

    def __init__(self):
        self.threads = []

    def draw(self, items, generator, n):
        self.threads.append(threading.current_thread().name)
        if len(self.threads) > items.counts[0]:
            raise StopIteration
        return rltask.samplers.Draw([0], [len(self.threads) - 1])


def test_a_loop_that_never_pauses_draws_for_itself_and_the_order_holds(monkeypatch):
    write(store := ReplayStore(), range(401))
    sampler, seen = Counting(), []
    with prefetch(store.transitions(1, sampler=sampler, fields=["actions"])) as batches:
        for is_hurried in [True, False] * 10:
            monkeypatch.setattr(staging, "_PAUSE_SECONDS", 1e9 * is_hurried)
            seen += [next(batches).actions for _ in range(20)]
            assert (sampler.threads[len(seen) - 1] != "rltask-prefetch") == is_hurried
        assert next(batches, None) is None
    assert np.ravel(seen).tolist() == list(range(400))


def test_a_ctrl_c_loses_no_batch_that_the_loop_has_drawn_for_itself(monkeypatch):
    monkeypatch.setattr(staging, "_PAUSE_SECONDS", 1e9)
    write(store := ReplayStore(), range(30))
    with prefetch(store.transitions(1, sampler=Counting(), fields=["actions"])) as batches:
        seen = [next(batches).actions for _ in range(20)]
        with monkeypatch.context() as patch:
            patch.setattr(
                placing.Placer, "placed", unittest.mock.Mock(side_effect=KeyboardInterrupt)
            )
            with pytest.raises(KeyboardInterrupt):
                next(batches)
        assert np.ravel(seen + [batch.actions for batch in batches]).tolist() == list(range(29))
