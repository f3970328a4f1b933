"""One small interface to environments, and an adapter for each API."""

from rltask.envs import spaces
from rltask.envs.adapters import Environment, Outcome
from rltask.envs.making import EnvSource, can_make, make, make_vector, name_of

__all__ = [
    "EnvSource",
    "Environment",
    "Outcome",
    "can_make",
    "make",
    "make_vector",
    "name_of",
    "spaces",
]
