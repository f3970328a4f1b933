"""Each limit in docs/limits.md that no other file tests. Input past one is refused at once."""

import gzip
import re
import shutil
from pathlib import Path

from tests.helpers import refusals_under_caps

SETUP = """
import itertools, functools, rltask.compat
from rltask import ReplayStore, RLTask, Stack, Trajectory
from rltask.samplers import Keys
store = ReplayStore()
store.add(Trajectory.from_arrays([rltask.Ragged([1])] * 3, [0, 0], [1, 1]))
task, old = RLTask("CartPole-v1"), rltask.compat.RLTask("CartPole-v1")
nested = lambda make, n: functools.reduce(lambda inner, _: make(inner), range(n), 0)
"""


def assert_refused(cases, setup=SETUP, **options):
    messages = refusals_under_caps(*cases, setup=setup, **options)
    for (statement, pattern), message in zip(cases.items(), messages, strict=True):
        assert re.search(pattern, message), statement


def test_counts_and_batches():
    assert_refused(
        {
            "store.slices(2, 2, epochs=range(10**10))": "at most 1,048,576 ids",
            "task.trajectory_stream(itertools.count())": "at most 1,048,576 ids",
            "store.slices(2, 10**18)": "GiB of memory",
            "store.slices(10**18, 10**18)": "GiB of memory",
            "store.transitions(10**18)": "GiB of memory",
            "store.transitions(10**7, stack=256)": "GiB of memory",
            "store.transitions(2, ragged_size=10**18)": "GiB of memory",
            "store.queue(2, 10**18, max_steps=2 * 10**18)": "GiB of memory",
            "task.trajectory_batch_stream(2, pad_to=10**18)": "GiB of memory",
            "next(old.trajectory_batch_stream(2, min_slice_length=10**18))": "GiB of memory",
            "old.trajectories[0][0].to_np(margin=2**31 - 1)": "GiB",
            "old.trajectory_batch_stream(2, margin=2**31)": "at most 2147483647",
            "store.slices(2, 10**400)": "at most 4611686018427387904",
            "store.slices(2, 10**5000)": "at most 4611686018427387904",
            "store.slices(2, 1e300)": "at most 4611686018427387904",
            "ReplayStore(gamma=10**400)": "finite number",
            "store.transitions(2, n_step=2**31)": "at most 2147483647",
            "Stack(257)": "at most 256",
            "store.writer(65_537)": "at most 65536",
            "RLTask('CartPole-v1', n_envs=10**9)": "at most 65536",
        }
    )


def test_values():
    assert_refused(
        {
            "Trajectory(nested(lambda x: {'a': x}, 5000))": "more than 32 deep",
            "Trajectory(nested(lambda x: (x, x), 31))": "more than 65,536 parts",
            "Trajectory(nested(lambda x: [x], 5000))": "not an array",
            "Trajectory(nested(lambda x: [x, x], 31))": "more than 268,435,456 values",
            "loop = []; loop.append(loop); Trajectory(loop)": "not an array",
            "Trajectory(range(10**10))": "more than 268,435,456 values",
            "rltask.Ragged(range(10**10))": "more than 268,435,456 values",
            "Keys(range(10**10))": "more than 268,435,456 values",
            "store.metadata['x'] = nested(lambda x: [x], 33); store.save('unwritten')": "32 deep",
        }
    )


def test_networks_and_rings():
    setup = SETUP + "from rltask import device, learners; import jax; key = jax.random.PRNGKey(0)"
    setup += "; ring = device.RingBuffer(2); state = ring.init(0); task.play(lambda _: (0, None))"
    assert_refused(
        {
            "learners.DQN(task, hidden_sizes=[16_385])": "at most 16384",
            "learners.PPO(task, hidden_sizes=[16_384] * 1000)": "1,073,741,824 weights",
            "device.RingBuffer(2**30 + 1)": "at most 1073741824",
            "device.TrajectoryRing(2**20, 2**20)": "at most 1024",
            "ring.sample(state, key, 10**18)": "at most 1073741824",
            "device.shard(np.ones(2), 10**18, 'pad')": "at most 65536",
            "device.prefetch([], size=10**9)": "at most 1048576",
        },
        setup,
    )


SAVES = """
import functools, pickle
import rltask
from rltask.checkpoint.format import unpickling
def load(data, size=None):
    with open("task.pkl", "wb") as file:
        file.write(data)
        file.truncate(size)
    rltask.ReplayStore.load("task.pkl")
head = pickle.dumps("rltask")[:-1]
doubled = functools.reduce(lambda x, _: [x, x], range(60), 0)
"""


def test_saves(tmp_path):
    trax = shutil.copytree(
        Path(__file__).parent / "data/trax/t2020_cartpole_jax", tmp_path / "trax"
    )
    for epoch in trax.glob("*_epoch*.pkl"):
        epoch.write_bytes(gzip.compress(b"\x80\x05\x8e" + (2**40).to_bytes(8, "little")))
    cases = {
        "load(head, 3 * 2**30)": "is damaged",
        "load(head + b')' + pickle.TUPLE1 * 1000 + b'.')": "128 deep",
        "load(head + pickle.dumps(doubled, 5))": "32 times",
        "load(head + pickle.BINBYTES8 + (2**60).to_bytes(8, 'little'))": "past its end",
        "rltask.ReplayStore.load('trax/trajectories.pkl')": "limit of 4,294,967,296 bytes",
        "unpickling.MAX_OPCODES = 1000; load(head + b'N' * 1000)": "more than 1,000",
        "rltask.distributed.ShardedStore(257)": "at most 256",
    }
    assert_refused(cases, SAVES, cwd=tmp_path)
