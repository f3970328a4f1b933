"""The shortcuts, which may always decline, and here always do: the long way is their twin.

Each does what `write` or `adding.prepare` does, and then evicts as `evict` does, though never an
epoch's last step. It adds those steps to Count.UNRELEASED. If a value does not have just its
column's dtype and shape, or there is no room, or anything would be refused, it changes nothing and
returns None.

limit: max_steps or None, the frames that an eviction keeps, the oldest epoch's Tally, and at
    how many unreleased steps blocks are freed. A shortcut is unfinished if either is passed.
examples: For each column, an array of no rows.
"""

from typing import Any


def step(*arguments: Any) -> tuple[int, list[float], bool] | None:
    """Returns the steps stored, the ended episodes' total returns, and whether it is unfinished.

    It takes `write`'s arguments up to `mode`, (roles, examples, forms), *limit, the five values of
    `sources.NAMES`, reward, terminated and truncated. A form is the nest that one of the five must
    have, with its column's number for each leaf.
    """
    return None


def append(*arguments: Any) -> bool | None:
    """Adds a trajectory to the books' epoch, and returns whether it is unfinished.

    It takes books, tape, lane, roles, *limit, examples, sources, steps, flags, the first step's
    number and gamma. A source of None is zeros, or for the returns, those of this gamma.
    """
    return None
