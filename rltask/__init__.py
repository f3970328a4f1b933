"""Trajectory collection, replay and checkpoints for RL agents in JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from rltask import returns, samplers, task
from rltask.batches import PositionBatch, SliceBatch, TransitionBatch
from rltask.collect import play
from rltask.errors import Error, NotEnoughData, QueueClosed
from rltask.ragged import Ragged
from rltask.replay import ReplayStore
from rltask.stacks import Stack
from rltask.store.writer import Writer
from rltask.streams import Stream
from rltask.task import RLTask
from rltask.timestep import TimeStep
from rltask.trajectory import Trajectory, TrajectoryNp

__version__ = "0.2.0"

__all__ = [
    "Error",
    "NotEnoughData",
    "PositionBatch",
    "QueueClosed",
    "RLTask",
    "Ragged",
    "ReplayStore",
    "SliceBatch",
    "Stack",
    "Stream",
    "TimeStep",
    "Trajectory",
    "TrajectoryNp",
    "TransitionBatch",
    "Writer",
    "play",
    "returns",
    "samplers",
    "task",
]

_LAZY = ("compat", "datasets", "device", "distributed", "learners")  # Two of them load JAX.

if TYPE_CHECKING:
    from rltask import compat as compat
    from rltask import datasets as datasets
    from rltask import device as device
    from rltask import distributed as distributed
    from rltask import learners as learners
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in _LAZY:
            raise AttributeError(f"module 'rltask' has no attribute {name!r}")
        return importlib.import_module(f"rltask.{name}")

    def __dir__() -> list[str]:
        return [*__all__, *_LAZY, "__version__"]
