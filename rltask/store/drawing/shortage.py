"""Saying why a query has nothing to draw."""

from rltask.kernel.layout import FLAGS, LIVE, START, STEPS
from rltask.store.drawing.index import WHOLE, Query
from rltask.store.store import Store


def explain_shortage(store: Store, query: Query, min_length_name: str = "min_length") -> str:
    """Returns the message of a NotEnoughData."""
    storage = store.storage
    if not storage.epochs:
        return "The store is empty. Collect or add trajectories first."
    chosen, rule = storage.epochs.choose(query.epochs), query.rule
    if not query.epochs and not chosen:
        return "epochs=[] chooses no epoch. List some, or pass None for all."
    if query.epochs and not chosen:
        return (
            f"epochs={_listed(list(query.epochs))}, but the store holds epochs "
            f"{_listed(storage.epochs.ids)}. Choose among those, or raise n_replay_epochs."
        )
    where = f"epochs {_listed([epoch.id for epoch in chosen])}"
    if not any(epoch.n_steps for epoch in chosen):
        return f"There is no step in {where}: they are empty. Collect or add steps first."
    entries = storage.copied_entries(None if query.epochs is None else chosen)
    if (longest := entries[:, STEPS].max()) + rule.margin < rule.min_length:
        return (
            f"{min_length_name}={rule.min_length}, but the longest trajectory in {where} has "
            f"{longest} steps. Lower {min_length_name}, or collect longer episodes."
        )
    needs = []
    if (entries[:, FLAGS] & LIVE).any():
        needs.append(
            "its episode to have ended"
            if rule.whole
            else f"{rule.live_length} steps to be written, in an open episode"
        )
    if rule.whole and entries[:, START].any():
        needs.append("none of its trajectory's steps to have been evicted")
    if rule.history and entries[:, START].any():
        needs.append(f"the {rule.history} frames before it to be held, for its stack")
    if query.newest:
        needs.append(f"to lie within the newest {query.newest} steps")
    shorter = "set max_slice_length" if query.length == WHOLE else "ask for shorter items"
    return (
        f"No item in {where} is complete. An item needs {'; and '.join(needs) or 'more steps'}. "
        f"Write more steps, keep more of them, or {shorter}."
    )


def _listed(ids: list[int]) -> str:
    return str(ids) if len(ids) <= 20 else f"{str(ids[:10])[:-1]}, ..., {str(ids[-10:])[1:]}"
