"""Trajectory collection, replay and checkpoints for RL agents in JAX."""

from rltask import returns, samplers, task
from rltask.batches import SliceBatch, TransitionBatch
from rltask.collect import play
from rltask.errors import Error, NotEnoughData
from rltask.ragged import Ragged
from rltask.replay import ReplayStore
from rltask.stacks import Stack
from rltask.task import RLTask
from rltask.timestep import TimeStep
from rltask.trajectory import Trajectory, TrajectoryNp

__all__ = [
    "Error",
    "NotEnoughData",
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
