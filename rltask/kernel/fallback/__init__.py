"""The C extension in NumPy: its specification, its oracle, and its fallback."""

from rltask.kernel.fallback.extents import keep, reserve
from rltask.kernel.fallback.gathering import attach, gather, plan, transfer
from rltask.kernel.fallback.interleaving import interleave
from rltask.kernel.fallback.positions import choose, pack, place, weigh
from rltask.kernel.fallback.priorities import enrol, highest, pick, prioritize, reweigh
from rltask.kernel.fallback.returns import discount, refresh
from rltask.kernel.fallback.tables import append, evict, runs
from rltask.kernel.fallback.tree import assign
from rltask.kernel.fallback.values import gaps
from rltask.kernel.fallback.writing import write

__all__ = [
    "append",
    "assign",
    "attach",
    "choose",
    "discount",
    "enrol",
    "evict",
    "gaps",
    "gather",
    "highest",
    "interleave",
    "keep",
    "pack",
    "pick",
    "place",
    "plan",
    "prioritize",
    "refresh",
    "reserve",
    "reweigh",
    "runs",
    "transfer",
    "weigh",
    "write",
]
