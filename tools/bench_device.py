"""Times the ways between a store and a CPU device, in microseconds.

python tools/bench_device.py [prefetch] [sharded] [hidden]
"""

import os
import sys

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


def megabytes(batch):
    return f"{sum(x.nbytes for x in jax.tree_util.tree_leaves(batch)) / 1e6:.3g} MB"


def prefetch(sharding=None):
    """A loop that does nothing but take batches, which is the worst case for a thread."""
    report.begin("Transitions", "Batch", "Draw and `device_put`", "`prefetch`", "Ratio")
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
        report.row(n, megabytes(next(stream)), shown(plain), shown(ours), f"{ours / plain:.2f}")


def sharded():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("batch",))
    prefetch(jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch")))


def hidden():
    """A loop that waits for each update, as one that sets priorities does."""
    report.begin("Batch", "Update alone", "With a draw", "With `prefetch`")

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
    report.row(megabytes(batch), *map(shown, times.values()))


if __name__ == "__main__":
    for name in sys.argv[1:] or ["prefetch", "sharded", "hidden"]:
        globals()[name]()
