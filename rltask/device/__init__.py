"""Feeding JAX devices, and replay inside `jit`. Importing this imports JAX."""

from rltask.device.ring import RingBuffer
from rltask.device.staging import prefetch, shard
from rltask.device.trajectory_ring import Rollout, TrajectoryRing
from rltask.values import pickling

__all__ = ["RingBuffer", "Rollout", "TrajectoryRing", "prefetch", "shard"]
pickling.publish(globals())
