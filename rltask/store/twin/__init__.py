"""The C extension in NumPy: its specification, its oracle, and its fallback."""

from rltask.store.twin.books import evict, write
from rltask.store.twin.gathering import attach, gather
from rltask.store.twin.positions import place, weigh
from rltask.store.twin.returns import discount
from rltask.store.twin.tree import assign, descend

__all__ = ["assign", "attach", "descend", "discount", "evict", "gather", "place", "weigh", "write"]
