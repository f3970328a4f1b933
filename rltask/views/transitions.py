"""`ReplayStore.transitions`: a step, and what follows n steps later."""

from rltask.episodes import stacks
from rltask.samplers.sampler import source_of
from rltask.store import Query, Store
from rltask.values import checks
from rltask.views import batches
from rltask.views.batches import TransitionBatch
from rltask.views.hindsight import Hindsight, Relabelled, Relabelling
from rltask.views.options import Options
from rltask.views.streams import Stream


def transitions(
    store: Store, n_step: object, next_step: object, goals: object, options: Options
) -> Stream[TransitionBatch]:
    """Returns a stream of transitions: slices of n steps, of which the gather reads both ends."""
    n = checks.integer("n_step", n_step, most=2**31 - 1)
    has_next = checks.flag("next_step", next_step)
    query = Query.of_transitions(
        checks.epochs(options.epochs), n, has_next, stacks.history(options.stack)
    )
    members = batches.transition(has_next, options.stack)
    if goals is None:
        return options.stream(store, query, members, TransitionBatch)
    if not isinstance(goals, Hindsight):
        raise checks.refuse("goals", goals, "it must be a rltask.Hindsight(reward), or None.")
    source = source_of(options.checked_sampler(), store, query)
    source = Relabelling(store, source, goals, options.stack)
    return options.stream(store, query, members, TransitionBatch, source=source, kind=Relabelled)
