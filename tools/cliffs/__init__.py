"""What users do that could cost far more than the plain case. Each module has a list, TABLES."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from workloads import Workload

CAP = 1_000_000
Step = dict[str, Any]  # The arguments of `writer.step`.


class Table(NamedTuple):
    head: tuple[str, ...]
    rows: Mapping[str, Callable[[], Iterable[float | str | None]]]  # Each measures its cells.


def vector_steps(workload: Workload, *lead: int, length: int = 200) -> Step:
    """Returns steps with these leading axes, whose episodes have that mean length."""
    rng = np.random.default_rng(0)

    def values(size: int | None) -> np.ndarray:
        return rng.random((*lead, size), np.float32) if size else np.ones(lead, np.int32)

    steps = {
        "action": values(workload.action_size),
        "reward": rng.random(lead, np.float32),
        "new_observation": values(workload.observation_size),
        "terminated": rng.random(lead) < 1 / length,
        "reset_observation": values(workload.observation_size),
    }
    size = workload.dist_inputs_size
    return steps | ({"dist_inputs": values(size)} if size else {})


def endless_steps(workload: Workload, n_envs: int, length: int = 200) -> Iterator[Step]:
    """Yields the same few arrays, which stay in the cache, with other endings each time."""
    step = vector_steps(workload, n_envs)
    ends = np.random.default_rng(0).random(2**18 + n_envs) < 1 / length
    starts = np.random.default_rng(1).integers(2**18, size=997)
    return itertools.cycle([step | {"terminated": ends[at : at + n_envs]} for at in starts])


def row_bytes(step: Step) -> int:
    """Returns the bytes of one environment's observation, action, `dist_inputs` and reward."""
    names = step.keys() - {"terminated", "reset_observation"}
    return sum(step[name].nbytes for name in names) // step["reward"].size
