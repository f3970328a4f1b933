"""n-step DQN on gymnax's CartPole, wholly inside one `jit`, with a TrajectoryRing for replay.

pip install gymnax six
python examples/gymnax_dqn.py [PATH to save the replay to]
"""

import sys

import gymnax
import jax
import jax.numpy as jnp
import optax

import rltask
from rltask.device import Rollout, TrajectoryRing

N_ENVS, ITERATIONS, BATCH_SIZE, N_STEP, GAMMA = 16, 20_000, 128, 10, 0.99

env, env_params = gymnax.make("CartPole-v1")
ring = TrajectoryRing(N_ENVS, capacity=ITERATIONS)
optimizer = optax.adam(optax.linear_schedule(1e-3, 0, ITERATIONS))
epsilon = optax.linear_schedule(1, 0.01, ITERATIONS // 5)


def q_values(params, observations):
    for weights, biases in params[:-1]:
        observations = jax.nn.relu(observations @ weights + biases)
    return observations @ params[-1][0] + params[-1][1]


def play(params, key, observations, env_states, exploration):
    """Steps every environment once. gymnax resets at once, so the final observation is in info."""
    choice_key, action_key, step_key = jax.random.split(key, 3)
    actions = jnp.where(
        jax.random.uniform(choice_key, (N_ENVS,)) < exploration,
        jax.random.randint(action_key, (N_ENVS,), 0, 2),
        q_values(params, observations).argmax(axis=1),
    )
    following, env_states, rewards, terminated, truncated, info = jax.vmap(
        env.step, (0, 0, 0, None)
    )(jax.random.split(step_key, N_ENVS), env_states, actions, env_params)
    step = Rollout(observations, actions, rewards, info["final_observation"], terminated, truncated)
    return step, following, env_states


def loss(params, target_params, batch):
    """A slice is an n-step window: it stops at its episode's end, and at the newest step."""
    best = q_values(params, batch.last_observations).argmax(axis=1)
    later = q_values(target_params, batch.last_observations)[jnp.arange(BATCH_SIZE), best]
    discounts = GAMMA ** batch.mask.sum(axis=1) * ~batch.terminated.any(axis=1)
    targets = batch.rewards @ GAMMA ** jnp.arange(N_STEP) + discounts * later
    q = q_values(params, batch.observations[:, 0])[jnp.arange(BATCH_SIZE), batch.actions[:, 0]]
    return jnp.mean(batch.weights * jnp.square(targets - q))


@jax.jit
def train(key):
    """Returns the ring, and the mean length of the episodes in the last tenth of the run."""
    key, reset_key, *layer_keys = jax.random.split(key, 5)
    params = [
        (jax.random.normal(k, (m, n)) / m**0.5, jnp.zeros(n))
        for k, (m, n) in zip(layer_keys, [(4, 64), (64, 64), (64, 2)], strict=True)
    ]
    observations, env_states = jax.vmap(env.reset, (0, None))(
        jax.random.split(reset_key, N_ENVS), env_params
    )

    def iteration(carry, i):
        params, target_params, optimizer_state, replay, observations, env_states = carry
        play_key, sample_key = jax.random.split(jax.random.fold_in(key, i))
        step, observations, env_states = play(
            params, play_key, observations, env_states, epsilon(i)
        )
        replay = ring.insert(replay, jax.tree_util.tree_map(lambda x: x[:, None], step))
        gradients = jax.grad(loss)(
            params, target_params, ring.sample(replay, sample_key, BATCH_SIZE, N_STEP)
        )
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        params = optax.apply_updates(params, updates)
        target_params = optax.incremental_update(params, target_params, 0.02)
        carry = params, target_params, optimizer_state, replay, observations, env_states
        return carry, jnp.mean(step.terminated | step.truncated)

    replay = ring.init(observations[0], jnp.int32(0))
    carry = params, params, optimizer.init(params), replay, observations, env_states
    carry, endings = jax.lax.scan(iteration, carry, jnp.arange(ITERATIONS))
    return carry[3], 1 / endings[-ITERATIONS // 10 :].mean()


if __name__ == "__main__":
    replay, mean_length = train(jax.random.PRNGKey(0))
    print(f"Mean return at the end: {mean_length:.0f}")
    if len(sys.argv) > 1:
        store = rltask.ReplayStore(gamma=GAMMA)
        ring.drain(replay, store)
        store.save(sys.argv[1])
