"""Learners in JAX, and the run loop that they share. Importing this registers them with gin."""

from rltask import datasets  # noqa: F401  Configs name its functions.
from rltask.learners import scripted  # noqa: F401  Likewise.
from rltask.learners.agent import Agent
from rltask.learners.awr import AWR
from rltask.learners.dqn import DQN
from rltask.learners.loading import load
from rltask.learners.ppo import PPO
from rltask.learners.run import train
from rltask.learners.sac import SAC

__all__ = ["AWR", "DQN", "PPO", "SAC", "Agent", "load", "train"]
