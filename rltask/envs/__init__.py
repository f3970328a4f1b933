"""One small interface to environments, and an adapter for each API."""

from rltask.envs import spaces
from rltask.envs.adapters import Environment, Outcome
from rltask.envs.dtypes import Observer
from rltask.envs.making import (
    EnvSource,
    Options,
    can_make,
    id_of,
    make,
    make_vector,
    name_of,
    spec_of,
    time_limit_of,
    unadapted,
)

__all__ = [
    "EnvSource",
    "Environment",
    "Observer",
    "Options",
    "Outcome",
    "can_make",
    "id_of",
    "make",
    "make_vector",
    "name_of",
    "spaces",
    "spec_of",
    "time_limit_of",
    "unadapted",
]
