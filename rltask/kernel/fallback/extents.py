"""The extents that a store's columns gain for a write, and those that they keep.

Extents are as `attach` takes them. Ranges are int64[n, 2], in order: a first row, and the one after
the last.
"""

import bisect
import collections
import itertools

import numpy as np

from rltask.kernel.layout import LANE_ROWS
from rltask.values.fields import Array


def reserve(
    extents: Array,
    ranges: Array,
    first_block: int,
    usual: int,
    largest: int,
    uncut: int,
    is_ahead: bool,
    /,
) -> tuple[Array, Array] | None:
    """Returns extents that have all of the ranges, and the sizes of the new blocks, or else None.

    A lane's share is `usual` rows, or if that is more a 40th of its own, up to `largest`. If
    `is_ahead`, a gap within half a share after a range is filled too, and no gap gets less than a
    share. New block k has each lane's kth share, or its kth `uncut` rows if those are more.

    The lanes that get room then share what a block lacks of `usual` rows for every lane, if that is
    little, or else of `uncut` rows. None so gains more than it has. The first fills the block's
    last huge page, and the second spares one busy lane among idle ones many tiny blocks.
    """
    given = extents, ranges, first_block, usual, largest, uncut, is_ahead
    new, sizes = _gaps(*given, 0)
    if not new:
        return None
    rows, planned = sum(sizes), usual * len(np.unique(ranges[:, 0] // LANE_ROWS))
    size = planned if planned - rows <= planned // 4 else uncut
    if more := is_ahead * max(size - rows, 0) // len(new):
        new, sizes = _gaps(*given, more)
    both = np.concatenate([extents, np.array(new, np.int64)])
    return both[both[:, 0].argsort(kind="stable")], np.array(sizes, np.int64)


def _gaps(
    extents: Array,
    ranges: Array,
    first_block: int,
    usual: int,
    largest: int,
    uncut: int,
    is_ahead: bool,
    more: int,
) -> tuple[list[tuple[int, int, int, int]], list[int]]:
    """Returns the new extents and their blocks' sizes, or none if the ranges lack no row."""
    firsts, ends = extents[:, 0], extents[:, 0] + extents[:, 1]
    new, sizes, is_lacking = [], collections.Counter[int](), False
    for lane, group in itertools.groupby(ranges.tolist(), lambda own: own[0] // LANE_ROWS):
        own, done = list(group), 0
        e = bisect.bisect_left(firsts, lane * LANE_ROWS)
        held = int(extents[e : bisect.bisect_right(ends, own[0][0]), 1].sum())
        held += sum(b - a for a, b in own)
        share, gain = max(usual, min(held // 40, largest)), min(more, held)
        longest, ahead = max(share + gain, uncut), share * is_ahead
        bounds = [*(start for start, _ in own[1:]), (lane + 1) * LANE_ROWS]
        for (at, stop), bound in zip(own, bounds, strict=True):
            while at < min(stop + ahead // 2, bound):
                if (e := bisect.bisect_right(ends, at, e)) < len(ends) and firsts[e] <= at:
                    at = int(ends[e])
                    continue
                wanted = min(max(min(at, stop) + ahead + gain, stop), bound)
                end, is_lacking = int(min([wanted, *firsts[e : e + 1]])), is_lacking or at < stop
                for first in range(at, end, longest):
                    rows, block = min(end - first, longest), done // longest
                    new.append((first, rows, first_block + block, sizes[block]))
                    sizes[block], done = sizes[block] + rows, done + rows
                at = bound if end == wanted else end
    return (new, [*sizes.values()]) if is_lacking else ([], [])


def keep(
    extents: Array, ranges: Array, n_blocks: int, keeps_room: bool, is_forced: bool, /
) -> tuple[Array | None, Array]:
    """Returns the extents that the ranges touch, and how many rows those have in each block.

    Their blocks are numbered anew, without the unused ones. If there is none of those, and unless
    it `is_forced`, it gives None for the extents. If it `keeps_room`, a lane's last extent stays
    as long as the one before it does.
    """
    firsts, rows, blocks, _ = extents.T
    following = np.append(ranges[:, 0], 2**62)[ranges[:, 1].searchsorted(firsts, "right")]
    is_kept, goes_on = following < firsts + rows, np.diff(firsts // LANE_ROWS, append=-1) == 0
    is_kept[1:] |= keeps_room & is_kept[:-1] & goes_on[:-1] & ~goes_on[1:]
    used = np.bincount(blocks[is_kept], rows[is_kept], n_blocks).astype(np.int64)
    if used.all() and not is_forced:
        return None, used
    kept = extents[is_kept]
    kept[:, 2] = ((used > 0).cumsum() - 1)[kept[:, 2]]
    return kept, used
