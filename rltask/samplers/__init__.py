"""Samplers choose which positions to draw. They see integers, and never a step's data."""

from rltask.samplers.uniform import Uniform

__all__ = ["Uniform"]
