"""n-step DQN on gymnax's CartPole, with a ReplayStore on the host.

One `lax.scan` plays, and another learns from UPDATES batches. The store lies between them, so it
may outgrow the device's memory, and can be saved at any time.

pip install gymnax six
python examples/gymnax_host_replay.py [PATH to save the replay to]
"""

import sys

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax

import rltask

N_ENVS, TIME, ROUNDS, UPDATES, BATCH_SIZE = 16, 32, 600, 32, 128

env, env_params = gymnax.make("CartPole-v1")
optimizer = optax.adam(optax.linear_schedule(1e-3, 0, ROUNDS * UPDATES))


def q_values(params, observations):
    for weights, biases in params[:-1]:
        observations = jax.nn.relu(observations @ weights + biases)
    return observations @ params[-1][0] + params[-1][1]


@jax.jit
def play(params, envs, key, epsilon):
    """Returns the environments after TIME steps, and `rollout`'s arguments: [TIME, N_ENVS, ...]."""

    def step(envs, key):
        (observations, states), (choice_key, action_key, step_key) = envs, jax.random.split(key, 3)
        actions = jnp.where(
            jax.random.uniform(choice_key, (N_ENVS,)) < epsilon,
            jax.random.randint(action_key, (N_ENVS,), 0, 2),
            q_values(params, observations).argmax(axis=1),
        )
        observations, states, rewards, terminated, truncated, info = jax.vmap(
            env.step, (0, 0, 0, None)
        )(jax.random.split(step_key, N_ENVS), states, actions, env_params)
        # Where an episode ends, gymnax has reset already, and `observations` begins the next one.
        return (observations, states), {
            "action": actions,
            "reward": rewards,
            "new_observation": info["final_observation"],  # From before any reset.
            "reset_observation": observations,
            "terminated": terminated,
            "truncated": truncated,  # At the time limit, where the target still bootstraps.
        }

    return jax.lax.scan(step, envs, jax.random.split(key, TIME))


def loss(params, target_params, batch):
    rows = jnp.arange(BATCH_SIZE)
    best = q_values(params, batch.next_observations).argmax(axis=1)
    later = q_values(target_params, batch.next_observations)[rows, best]
    q = q_values(params, batch.observations)[rows, batch.actions]
    return jnp.mean(jnp.square(batch.rewards + batch.discounts * later - q))


@jax.jit
def learn(learner, batches):
    """Makes one update from each of the batches, which are [UPDATES, BATCH_SIZE, ...]."""

    def update(learner, batch):
        params, target_params, optimizer_state = learner
        gradients = jax.grad(loss)(params, target_params, batch)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        params = optax.apply_updates(params, updates)
        target_params = optax.incremental_update(params, target_params, 0.02)
        return (params, target_params, optimizer_state), None

    return jax.lax.scan(update, learner, batches)[0]


def train(seed):
    """Returns the store, and the mean return of the last episodes that ended."""
    key, reset_key, *layer_keys = jax.random.split(jax.random.PRNGKey(seed), 5)
    params = [
        (jax.random.normal(k, (m, n)) / m**0.5, jnp.zeros(n))
        for k, (m, n) in zip(layer_keys, [(4, 64), (64, 64), (64, 2)], strict=True)
    ]
    learner = params, params, optimizer.init(params)
    envs = jax.vmap(env.reset, (0, None))(jax.random.split(reset_key, N_ENVS), env_params)

    store = rltask.ReplayStore(gamma=0.99, seed=seed)
    batches = store.transitions((UPDATES, BATCH_SIZE), n_step=10)
    writer = store.writer(N_ENVS)
    writer.reset(envs[0])
    for i, play_key in enumerate(jax.random.split(key, ROUNDS)):
        envs, steps = play(learner[0], envs, play_key, max(1 - 5 * i / ROUNDS, 0.01))
        writer.rollout(**steps)
        learner = learn(learner, next(batches))
    ended = [t for t in store.trajectories() if t.terminated or t.truncated]
    return store, np.mean([t.total_return for t in ended[-2 * N_ENVS :]])


if __name__ == "__main__":
    store, mean_return = train(seed=0)
    print(f"Mean return at the end: {mean_return:.0f}")
    if len(sys.argv) > 1:
        store.save(sys.argv[1])
