"""Moving trajectories between stores with all that they have, for a change in the shards."""

import heapq
import itertools
from collections.abc import Sequence

import numpy as np

from rltask.episodes.trajectory import TRUNCATED
from rltask.kernel.layout import EPOCH, FLAGS, ID, LIVE, ROW, STEPS
from rltask.store.columns.columns import Columns
from rltask.store.store import Store
from rltask.store.writing import adding
from rltask.system.atomic import at_once
from rltask.values import keys
from rltask.values.fields import Array, expand

_STEPS_AT_ONCE = 2**16


def merge(target: Store, sources: Sequence[Store], at: int, of: int) -> None:
    """Gives an empty store its share of some others' trajectories, whose IDs must all differ.

    Each keeps its ID, and so its place in the order of arrival. Its steps get new keys.
    """
    counts = target.balance.saved()
    tables = [source.storage.table.held() for source in sources]
    homes = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    order = np.argsort((entries := np.concatenate(tables))[:, ID], kind="stable")
    if (np.diff(entries[order, ID]) == 0).any():
        raise ValueError("its shards overlap")
    order = order[_shared_out(entries[order, STEPS], of) == at]
    entries, homes = entries[order], homes[order]
    entries[entries[:, FLAGS] & LIVE > 0, FLAGS] ^= LIVE | TRUNCATED  # No writer comes along.
    next_id = max(store.storage.next_id for store in [target, *sources])
    schema, tier = sources[0].schema, target.storage.columns.tier
    target.storage.columns = Columns(schema, tier=tier)  # Even with no share.
    turns = entries[:, STEPS].cumsum() // _STEPS_AT_ONCE
    for (epoch, _), group in itertools.groupby(
        range(len(entries)), lambda i: (int(entries[i, EPOCH]), turns[i])
    ):
        chosen = list(group)
        records = [sources[homes[i]].storage.view(entries[i : i + 1]).records()[0] for i in chosen]
        adding.prepare(
            target.kernel, target.storage, {epoch: records}, (), entries[chosen, ID].tolist()
        ).commit()
    empty = {epoch for source in sources for epoch in source.storage.epochs} - {*entries[:, EPOCH]}
    adding.prepare(
        target.kernel, target.storage, {epoch: [] for epoch in sorted(empty)}, ()
    ).commit()
    target.storage.next_id = next_id
    at_once(target.balance.resuming(counts))  # These steps were counted when they were written.
    if any(source.priorities for source in sources):
        added = target.storage.table.held()
        highest = max(e.priorities.highest(e.kernel, e.storage) for e in sources if e.priorities)
        for home, source in enumerate(sources):
            elsewhere = highest if source.priorities else 0  # Its steps came before any update.
            source.ensure_priorities().catch_up(source.kernel, source.storage, elsewhere)
            is_own = homes == home
            _copy_priorities(source, entries[is_own], target, added[is_own])


def _shared_out(steps: Array, n: int) -> Array:
    """Returns a shard for each trajectory in turn: the one that has the fewest steps by then."""
    loads, shards = [(0, at) for at in range(n)], np.zeros(len(steps), np.int64)
    for number, own in enumerate(steps.tolist()):
        load, at = loads[0]
        heapq.heapreplace(loads, (load + own, at))
        shards[number] = at
    return shards


def _copy_priorities(source: Store, old: Array, target: Store, new: Array) -> None:
    theirs, ours = source.ensure_priorities(), target.ensure_priorities()
    values = theirs.values[theirs.slots_of(expand(old[:, ROW], old[:, STEPS]))]
    rows = expand(new[:, ROW], new[:, STEPS])
    ours.update(target.kernel, target.storage, rows.view(keys.DTYPE), values)
