"""Data sets: tables of steps, D4RL's and Minari's, and new stores that are made from one."""

from rltask.datasets.d4rl import from_d4rl
from rltask.datasets.derived import relabel, select, split
from rltask.datasets.minari_in import from_minari
from rltask.datasets.minari_out import to_minari
from rltask.datasets.moments import Statistics, statistics
from rltask.datasets.steps import from_steps

__all__ = [
    "Statistics",
    "from_d4rl",
    "from_minari",
    "from_steps",
    "relabel",
    "select",
    "split",
    "statistics",
    "to_minari",
]
