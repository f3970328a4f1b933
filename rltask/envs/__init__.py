"""One small interface to environments, and an adapter for each API."""

from rltask.envs.adapters import Environment, adapt
from rltask.envs.making import EnvSource, can_make, make, name_of

__all__ = ["EnvSource", "Environment", "adapt", "can_make", "make", "name_of"]
