"""The C extension in NumPy: its specification, its oracle, and its fallback."""

from rltask.kernel.fallback.gathering import attach, gather, transfer, views
from rltask.kernel.fallback.positions import place, weigh
from rltask.kernel.fallback.priorities import enrol, highest, moved, pick, prioritize, reprice
from rltask.kernel.fallback.returns import discount, refresh
from rltask.kernel.fallback.tables import append, evict, runs
from rltask.kernel.fallback.tree import assign, descend
from rltask.kernel.fallback.writing import write

__all__ = [
    "append",
    "assign",
    "attach",
    "descend",
    "discount",
    "enrol",
    "evict",
    "gather",
    "highest",
    "moved",
    "pick",
    "place",
    "prioritize",
    "refresh",
    "reprice",
    "runs",
    "transfer",
    "views",
    "weigh",
    "write",
]
