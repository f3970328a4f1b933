import jax
import numpy as np

from rltask import compat


def plain(batch):
    """Returns a TimeStepBatch in the types of JSON."""
    lists = jax.tree_util.tree_map(lambda leaf: np.asarray(leaf).tolist(), batch)
    return lists._asdict() | {"env_info": lists.env_info and lists.env_info._asdict()}


def episode(number, steps, done=True, **more):
    """Observation and action t are 100 * number + t, and every reward is 1."""
    made = compat.Trajectory(100 * number)
    for t in range(steps):
        step = {"action": 100 * number + t, "reward": 1, "dist_inputs": None} | more
        made.extend(100 * number + t + 1, done=done and t == steps - 1, **step)
    return made


def passing(trajectories):
    yield from trajectories
