"""Samplers choose which items to draw. They see integers, and never a step's data."""

from rltask.samplers.keys import Keys
from rltask.samplers.passes import Passes
from rltask.samplers.prioritized import Prioritized
from rltask.samplers.sampler import Draw, Sampler
from rltask.samplers.uniform import Uniform
from rltask.samplers.weighted import Weighted
from rltask.store import Items
from rltask.values import pickling

__all__ = ["Draw", "Items", "Keys", "Passes", "Prioritized", "Sampler", "Uniform", "Weighted"]
pickling.publish(globals())
