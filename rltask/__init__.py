"""Trajectory collection, replay and checkpoints for RL agents in JAX."""

from rltask import returns, samplers, task
from rltask.collect import play
from rltask.errors import Error, NotEnoughData
from rltask.replay import ReplayStore
from rltask.streams import SliceBatch
from rltask.task import RLTask
from rltask.timestep import TimeStep
from rltask.trajectory import Trajectory, TrajectoryNp

__all__ = [
    "Error",
    "NotEnoughData",
    "RLTask",
    "ReplayStore",
    "SliceBatch",
    "TimeStep",
    "Trajectory",
    "TrajectoryNp",
    "play",
    "returns",
    "samplers",
    "task",
]
