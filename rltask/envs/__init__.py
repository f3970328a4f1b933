"""One small interface to environments, and an adapter for each API."""

from rltask.envs import spaces
from rltask.envs.adapters import Environment, Outcome
from rltask.envs.making import EnvSource, Options, can_make, make, make_vector, name_of

__all__ = [
    "EnvSource",
    "Environment",
    "Options",
    "Outcome",
    "can_make",
    "make",
    "make_vector",
    "name_of",
    "spaces",
]
