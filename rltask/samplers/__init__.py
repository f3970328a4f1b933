"""Samplers choose which positions to draw. They see integers, and never a step's data."""

from rltask.samplers.listing import Keys, Passes
from rltask.samplers.prioritized import Prioritized
from rltask.samplers.uniform import Uniform

__all__ = ["Keys", "Passes", "Prioritized", "Uniform"]
