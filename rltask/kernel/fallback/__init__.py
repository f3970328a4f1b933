"""The C extension in NumPy: its specification, its oracle, and its fallback."""

from rltask.kernel.fallback.drawing import choose, draw, odds, reweigh
from rltask.kernel.fallback.extents import keep, reserve
from rltask.kernel.fallback.gathering import attach, gather, plan, transfer
from rltask.kernel.fallback.interleaving import interleave
from rltask.kernel.fallback.positions import pack, place, weigh
from rltask.kernel.fallback.priorities import are_plain, enrol, highest, prioritize
from rltask.kernel.fallback.returns import discount, refresh
from rltask.kernel.fallback.tables import append, evict, runs
from rltask.kernel.fallback.values import gaps
from rltask.kernel.fallback.writing import write

__all__ = [
    "append",
    "are_plain",
    "attach",
    "choose",
    "discount",
    "draw",
    "enrol",
    "evict",
    "gaps",
    "gather",
    "highest",
    "interleave",
    "keep",
    "odds",
    "pack",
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
