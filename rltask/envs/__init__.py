"""One small interface to environments, and an adapter for each API."""

# All that it imports, it exports.
# mypy: implicit-reexport
# ruff: noqa: F401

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
