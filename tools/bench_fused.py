"""Times a tiny update with Flashbax's draw inside its jit, against rltask's draw outside of it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import report
import timing
import workloads
from sides import BATCH, ours, peer_flashbax
from workloads import MUJOCO

SCANNED = 16


def update(weights: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
    """One step of linear regression, which reads every byte that it is given."""

    def loss(weights: jax.Array) -> jax.Array:
        rest = (v.sum(-1) if v.ndim > batch["rewards"].ndim else v for v in batch.values())
        return jnp.mean(jnp.square(batch["observations"] @ weights - sum(rest)))

    return weights - 1e-9 * jax.grad(loss)(weights)


def fused(held: peer_flashbax.Buffer, n: int) -> Callable[[], Any]:
    @jax.jit
    def train(carry: Any, state: Any) -> Any:
        def once(carry: Any, _: None) -> Any:
            key, subkey = jax.random.split(carry[1])
            return (update(carry[0], held.buffer.sample(state, subkey).experience), key), None

        return (once(carry, None) if n == 1 else jax.lax.scan(once, carry, length=n))[0]

    carry = jnp.zeros(MUJOCO.observation_size), held.key

    def call() -> jax.Array:
        nonlocal carry
        carry = train(carry, held.state)
        return carry[0].block_until_ready()

    return call


def handed_over(stream_of: Callable[[int], Any], names: list[str], n: int) -> Callable[[], Any]:
    """For several updates it draws one large batch, whose rows are independent."""

    @jax.jit
    def train(weights: jax.Array, batch: dict[str, jax.Array]) -> jax.Array:
        if n == 1:
            return update(weights, batch)
        parts = {name: rows.reshape(n, -1, *rows.shape[1:]) for name, rows in batch.items()}
        return jax.lax.scan(lambda w, part: (update(w, part), None), weights, parts)[0]

    weights, stream = jnp.zeros(MUJOCO.observation_size), stream_of(n * BATCH)

    def call() -> jax.Array:
        nonlocal weights
        batch = next(stream)
        weights = train(weights, {name: getattr(batch, name) for name in names})
        return weights.block_until_ready()

    return call


def main() -> None:
    store = ours.task_of(MUJOCO).store
    steps, pairs = (
        workloads.table_of(MUJOCO, f) for f in (workloads.steps_of, workloads.transitions_of)
    )
    cases = {
        "256 slices of 32": (
            functools.partial(store.slices, length=MUJOCO.slice_length),
            peer_flashbax.sequences(steps, BATCH, MUJOCO.slice_length),
            list(steps),
        ),
        "256 transitions": (store.transitions, peer_flashbax.items(pairs, BATCH), list(pairs)),
    }
    report.begin("µs per update", "Updates per call", "rltask", "Flashbax", "Lead")
    for name, (stream_of, held, names) in cases.items():
        for n in (1, SCANNED):
            calls = {"ours": handed_over(stream_of, names, n), "theirs": fused(held, n)}
            for call in calls.values():
                weights = call()
                assert np.isfinite(weights).all()
                assert weights.any()
            own, other = (time / n for time in timing.medians(calls, 21, 0.04).values())
            report.row(name, n, timing.shown(own), timing.shown(other), f"{other / own:.1f}")


if __name__ == "__main__":
    main()
