"""Trajectory collection, replay and checkpoints for RL agents in JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from rltask import migration, returns, samplers, task
from rltask.collection.collect import play
from rltask.collection.stepper import Context
from rltask.episodes.stacks import Stack
from rltask.episodes.timestep import TimeStep
from rltask.episodes.trajectory import Trajectory, TrajectoryNp
from rltask.errors import Error, NotEnoughData, QueueClosed
from rltask.replay import ReplayStore
from rltask.store import Writer
from rltask.task import RLTask
from rltask.values import pickling
from rltask.values.nest import stand_in
from rltask.values.ragged import PaddedRagged, Ragged, RaggedBatch
from rltask.views.batches import PackedBatch, PositionBatch, SliceBatch, TransitionBatch
from rltask.views.hindsight import Hindsight
from rltask.views.mixing import mix
from rltask.views.streams import Stream

__version__ = "0.2.0"

__all__ = [
    "Context",
    "Error",
    "Hindsight",
    "NotEnoughData",
    "PackedBatch",
    "PaddedRagged",
    "PositionBatch",
    "QueueClosed",
    "RLTask",
    "Ragged",
    "RaggedBatch",
    "ReplayStore",
    "SliceBatch",
    "Stack",
    "Stream",
    "TimeStep",
    "Trajectory",
    "TrajectoryNp",
    "TransitionBatch",
    "Writer",
    "mix",
    "play",
    "returns",
    "samplers",
    "stand_in",
    "task",
]
pickling.publish(globals())
migration.install()

_LAZY = ("compat", "datasets", "device", "distributed", "learners")  # Two of them load JAX.

if TYPE_CHECKING:
    from rltask import compat as compat
    from rltask import datasets as datasets
    from rltask import device as device
    from rltask import distributed as distributed
    from rltask import learners as learners
    from rltask import orbax as orbax
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in (*_LAZY, "orbax"):  # Not in `dir`: without its extra, `help` would fail.
            raise AttributeError(f"module 'rltask' has no attribute {name!r}")
        return importlib.import_module(f"rltask.{name}")

    def __dir__() -> list[str]:
        return [*__all__, *_LAZY, "__version__"]
