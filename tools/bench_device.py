"""Times the ways between a store and a CPU device, in microseconds.

python tools/bench_device.py [prefetch] [sharded] [hidden] [drain]
"""

import os
import sys
import time

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=2")

import jax
import jax.numpy as jnp
import numpy as np
import report
from timing import medians, shown

import rltask
from rltask import device

ROUNDS = 11
# The floats of an observation, and the transitions of a batch.
SIZES = [(4, 8), (17, 256), (17, 4096), (376, 256), (376, 4096), (7056, 256), (7056, 1024)]


def filled(width):
    store, n = rltask.ReplayStore(seed=0), min(100_000, 20_000_000 // width)
    observations = np.ones((n + 1, width), np.float32)
    store.add(rltask.Trajectory.from_arrays(observations, np.zeros(n, np.int32), np.ones(n)))
    return store


def row(*cells):
    print(report.line(cells), flush=True)


def head(*cells):
    print("\n" + report.head(*cells))


def megabytes(batch):
    return f"{sum(x.nbytes for x in jax.tree_util.tree_leaves(batch)) / 1e6:.3g} MB"


def prefetch(sharding=None):
    """A loop that does nothing but take batches, which is the worst case for a thread."""
    head("Transitions", "Batch", "Draw and `device_put`", "`prefetch`", "Ratio")
    for width, n in SIZES:
        store = filled(width)
        stream = store.transitions(n)
        with device.prefetch(store.transitions(n), sharding=sharding) as batches:
            for _ in range(10):
                next(batches)
            calls = {
                "plain": lambda s=stream: jax.device_put(next(s), sharding),
                "ours": batches.__next__,
            }
            plain, ours = medians(calls, ROUNDS, 0.04).values()
        row(n, megabytes(next(stream)), shown(plain), shown(ours), f"{ours / plain:.2f}")


def sharded():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("batch",))
    prefetch(jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch")))


def hidden():
    """A loop that waits for each update, as one that sets priorities does."""
    head("Batch", "Update alone", "With a draw", "With `prefetch`")

    @jax.jit
    def update(batch):
        return jax.lax.fori_loop(0, 400_000, lambda _, x: jnp.sin(x), batch.observations[0, 0])

    store = filled(7056)
    stream = store.transitions(256)
    batch = jax.device_put(next(stream))
    with device.prefetch(store.transitions(256)) as batches:
        times = medians(
            {
                "alone": lambda: update(batch).block_until_ready(),
                "drawn": lambda: update(next(stream)).block_until_ready(),
                "ahead": lambda: update(next(batches)).block_until_ready(),
            },
            ROUNDS,
            turn=0.1,
        )
    row(megabytes(batch), *map(shown, times.values()))


def drain():
    """Steps of [128, 2048], into a store that is at its cap."""
    head("Floats observed", "Transposing copy", "`drain`", "Ratio")
    length, n_envs = 128, 2048
    for width in (4, 17, 64):
        generator, ring = np.random.default_rng(0), device.TrajectoryRing(n_envs, length)
        seen = generator.random((n_envs, length + 1, width), np.float32)
        seen[:, -1] = seen[:, 0]  # So that each drain goes on from the last.
        ended = generator.random((n_envs, length)) < 0.01
        actions, rewards = np.zeros(ended.shape, np.int32), np.ones(ended.shape, np.float32)
        steps = device.Rollout(seen[:, :-1], actions, rewards, seen[:, 1:], ended, ended & False)
        arrays = [np.ascontiguousarray(x) for x in steps[1:6]]
        copies = [np.empty_like(x.swapaxes(0, 1), order="C") for x in arrays]
        state, insert = ring.init(seen[0, 0], actions[0, 0]), jax.jit(ring.insert, donate_argnums=0)
        store, times = rltask.ReplayStore(max_replay_steps=1_000_000), []
        for _ in range(ROUNDS):
            state = jax.block_until_ready(insert(state, steps))
            start = time.perf_counter()
            for array, copy in zip(arrays, copies, strict=True):
                copy[...] = array.swapaxes(0, 1)
            middle = time.perf_counter()
            state = ring.drain(state, store)
            times.append([middle - start, time.perf_counter() - middle])
        plain, ours = np.median(times[ROUNDS // 2 :], axis=0) * 1e6
        row(width, shown(plain), shown(ours), f"{ours / plain:.1f}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["prefetch", "sharded", "hidden", "drain"]:
        globals()[name]()
