"""Trajectory collection, replay and checkpoints for RL agents in JAX."""

import importlib
from types import ModuleType

from rltask import returns, samplers, task
from rltask.batches import SliceBatch, TransitionBatch
from rltask.collect import play
from rltask.errors import Error, NotEnoughData, QueueClosed
from rltask.ragged import Ragged
from rltask.replay import ReplayStore
from rltask.stacks import Stack
from rltask.task import RLTask
from rltask.timestep import TimeStep
from rltask.trajectory import Trajectory, TrajectoryNp

__version__ = "0.2.0"

__all__ = [
    "Error",
    "NotEnoughData",
    "QueueClosed",
    "RLTask",
    "Ragged",
    "ReplayStore",
    "SliceBatch",
    "Stack",
    "TimeStep",
    "Trajectory",
    "TrajectoryNp",
    "TransitionBatch",
    "play",
    "returns",
    "samplers",
    "task",
]


def __getattr__(name: str) -> ModuleType:
    """Imports some packages only when they are used. `rltask.device` loads JAX."""
    if name not in ("compat", "datasets", "device", "distributed"):
        raise AttributeError(f"module 'rltask' has no attribute {name!r}")
    return importlib.import_module(f"rltask.{name}")
