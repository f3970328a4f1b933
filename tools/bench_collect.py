"""Times `collect_steps` on 16 CartPoles against a bare loop that stores nothing."""

import functools
import time

import gymnasium
import jax
import numpy as np
import report

import rltask

N_ENVS, VECTOR_STEPS, ROUNDS = 16, 250, 60
WEIGHTS = [
    jax.random.normal(jax.random.PRNGKey(0), shape) / 8 for shape in ((4, 64), (64, 64), (64, 2))
]


@jax.jit
def sample(weights, key, observations):
    """A small untrained MLP, so episodes last about 22 steps: nearly every vector step ends one."""
    key, action_key = jax.random.split(key)
    logits = jax.nn.tanh(jax.nn.tanh(observations @ weights[0]) @ weights[1]) @ weights[2]
    return jax.random.categorical(action_key, logits), key


class Policy:
    def __init__(self) -> None:
        self.key = jax.random.PRNGKey(1)

    def __call__(self, observations, context=None):
        actions, self.key = sample(WEIGHTS, self.key, observations)
        return actions, None


def bare_loop(env, policy, state: list) -> None:
    observations = state[0]
    for _ in range(VECTOR_STEPS):
        observations = env.step(np.asarray(policy(observations)[0]))[0]
    state[0] = observations


def main() -> None:
    report.begin(
        "Vector", "Bare loop, µs", "`collect_steps`, µs", "Speed over the loop's", "Quartiles"
    )
    for name, mode in (("sync", "sync"), ("native", "vector_entry_point")):
        make = functools.partial(gymnasium.make_vec, "CartPole-v1", N_ENVS, mode)
        env, task, policy = make(), rltask.RLTask(make(), [], seed=0), Policy()
        state, times = [env.reset(seed=0)[0]], []
        for epoch in range(ROUNDS + 1):
            start = time.perf_counter()
            bare_loop(env, policy, state)
            middle = time.perf_counter()
            task.collect_steps(policy, N_ENVS * VECTOR_STEPS, epoch)
            times.append((middle - start, time.perf_counter() - middle))
            assert task.store.n_steps > 0.9 * N_ENVS * VECTOR_STEPS
        bare, ours = np.array(times[1:]).T / VECTOR_STEPS * 1e6
        low, ratio, high = np.quantile(bare / ours, [0.25, 0.5, 0.75])
        medians = f"{np.median(bare):.0f}", f"{np.median(ours):.0f}"
        report.row(name, *medians, f"{ratio:.2f}", f"{low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
