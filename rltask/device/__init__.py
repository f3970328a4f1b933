"""Feeding JAX devices, and replay inside `jit`. Importing this imports JAX."""

from rltask.device.ring import RingBuffer
from rltask.device.sharding import shard
from rltask.device.staging import prefetch
from rltask.device.trajectory_ring import Rollout, TrajectoryRing
from rltask.values import pickling

__all__ = ["RingBuffer", "Rollout", "TrajectoryRing", "prefetch", "shard"]
pickling.publish(globals())
