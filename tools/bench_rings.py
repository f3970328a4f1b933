"""Times the rings inside `jit` against Flashbax's buffers, on JAX's default device.

Each side runs a scan of many calls on a donated state, so that Python's dispatch is not measured.
"""

import functools
import time

import flashbax
import jax
import jax.numpy as jnp
import numpy as np
import report

from rltask.device import RingBuffer, Rollout, TrajectoryRing

N_ENVS, BATCH_SIZE, LENGTH, CALLS, ROUNDS = 16, 256, 8, 200, 25
CAPACITIES = (1024, 1024**2)
STEP = Rollout(jnp.ones(17), jnp.ones(6), jnp.float32(1), jnp.ones(17), jnp.bool_(0), jnp.bool_(0))


def repeated(axes: tuple[int, ...], value: jax.Array) -> Rollout:
    """Returns steps that depend on the loop's counter, so that XLA cannot hoist them out."""
    steps = jax.tree_util.tree_map(lambda x: jnp.broadcast_to(x, axes + x.shape), STEP)
    return steps._replace(rewards=steps.rewards + value % 2)


def ours(kind: str, capacity: int):
    if kind == "rows":
        ring = RingBuffer(capacity)
        return ring.init(STEP), ring.insert, lambda s, k: (s, ring.sample(s, k, BATCH_SIZE))
    ring = TrajectoryRing(N_ENVS, capacity // N_ENVS, 0.6 if kind == "priorities" else None)

    def sample(state, key):
        batch = ring.sample(state, key, BATCH_SIZE, LENGTH)
        if ring.alpha:
            state = ring.update_priorities(state, batch.keys[:, 0], batch.rewards[:, 0])
        return state, batch

    return ring.init(STEP.observations, STEP.actions), ring.insert, sample


def theirs(kind: str, capacity: int):
    if kind == "rows":
        buffer = flashbax.make_item_buffer(capacity, 1, BATCH_SIZE, add_batches=True)
        return buffer.init(STEP), buffer.add, lambda s, k: (s, buffer.sample(s, k).experience)
    sizes = (N_ENVS, BATCH_SIZE, LENGTH, 1, LENGTH)
    if kind == "slices":
        buffer = flashbax.make_trajectory_buffer(*sizes, max_length_time_axis=capacity // N_ENVS)
        return buffer.init(STEP), buffer.add, lambda s, k: (s, buffer.sample(s, k).experience)
    device = jax.default_backend()
    buffer = flashbax.make_prioritised_trajectory_buffer(
        *sizes, max_length_time_axis=capacity // N_ENVS, device=device
    )

    def sample(state, key):
        batch = buffer.sample(state, key)
        return buffer.set_priorities(
            state, batch.indices, batch.experience.rewards[:, 0]
        ), batch.experience

    return buffer.init(STEP), buffer.add, sample


class Contender:
    def __init__(self, make, kind: str, capacity: int) -> None:
        self.state, insert, sample = make(kind, capacity)
        axes = (N_ENVS,) if kind == "rows" else (N_ENVS, 1)

        def inserts(state, calls):
            return jax.lax.fori_loop(0, calls, lambda i, s: insert(s, repeated(axes, i)), state)

        def samples(state, keys):
            first = jax.tree_util.tree_map(
                jnp.zeros_like, jax.eval_shape(sample, state, keys[0])[1]
            )
            # The batch is carried, so that all of it has to be made at every call.
            return jax.lax.scan(
                lambda carry, key: (sample(carry[0], key), None), (state, first), keys
            )[0]

        self._inserts, self._samples = (jax.jit(f, donate_argnums=0) for f in (inserts, samples))
        self.state = self._inserts(self.state, capacity // N_ENVS)
        assert np.isin(self.sample(0).rewards[..., :1], (1, 2)).all()

    def insert(self, _: int) -> None:
        self.state = jax.block_until_ready(self._inserts(self.state, 10 * CALLS))

    def sample(self, seed: int):
        self.state, batch = jax.block_until_ready(self._samples(self.state, keys(seed)))
        return batch


@functools.cache
def keys(seed: int) -> jax.Array:
    return jax.random.split(jax.random.PRNGKey(seed), CALLS)


def main() -> None:
    theirs_too = "Flashbax", "Ratio"
    report.begin("Ring", "Capacity", "Insert, µs", *theirs_too, "Sample, µs", *theirs_too)
    for kind in ("rows", "slices", "priorities"):
        sides = [[Contender(make, kind, size) for make in (ours, theirs)] for size in CAPACITIES]
        times = np.zeros((ROUNDS, 2, len(CAPACITIES), 2))
        for i, action, size, side in np.ndindex(times.shape):
            contender = sides[size][side]
            call, calls = ((contender.insert, 10 * CALLS), (contender.sample, CALLS))[action]
            keys(i)
            start = time.perf_counter()
            call(i)
            times[i, action, size, side] = (time.perf_counter() - start) / calls * 1e6
        for size, capacity in enumerate(CAPACITIES):
            cells = [
                f"{np.median(our):.1f} | {np.median(their):.1f} | {np.median(their / our):.2f}"
                for our, their in times[:, :, size].transpose(1, 2, 0)
            ]
            report.row(kind, f"{capacity:,}", *cells)


if __name__ == "__main__":
    main()
