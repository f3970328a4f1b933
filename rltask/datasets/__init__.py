"""Data sets in and out: Minari's, and flat arrays as D4RL has them."""

from rltask.datasets.d4rl import from_d4rl
from rltask.datasets.minari_in import from_minari
from rltask.datasets.minari_out import to_minari

__all__ = ["from_d4rl", "from_minari", "to_minari"]
