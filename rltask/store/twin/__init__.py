"""The C extension in NumPy: its specification, its oracle, and its fallback."""

from rltask.store.twin.books import evict, write
from rltask.store.twin.gathering import attach, gather, join, views
from rltask.store.twin.positions import place, weigh
from rltask.store.twin.priorities import enrol, highest, moved, pick, prioritize, reprice
from rltask.store.twin.returns import discount
from rltask.store.twin.shortcuts import append, step
from rltask.store.twin.tree import assign, descend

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
    "join",
    "moved",
    "pick",
    "place",
    "prioritize",
    "reprice",
    "step",
    "views",
    "weigh",
    "write",
]
