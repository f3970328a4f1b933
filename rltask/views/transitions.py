"""`ReplayStore.transitions`: a step, and what follows n steps later."""

from rltask.episodes import stacks
from rltask.store import Query, Store
from rltask.values import checks
from rltask.views import batches
from rltask.views.batches import TransitionBatch
from rltask.views.options import Options
from rltask.views.streams import Stream


def transitions(
    store: Store, n_step: object, next_step: object, options: Options
) -> Stream[TransitionBatch]:
    """A transition is a slice of n steps, of which the gather reads the two ends."""
    n, has_next = (
        checks.integer("n_step", n_step, most=2**31 - 1),
        checks.flag("next_step", next_step),
    )
    query = Query.of_transitions(
        checks.epochs(options.epochs), n, has_next, stacks.history(options.stack)
    )
    return options.stream(
        store, query, batches.transition(has_next, options.stack), TransitionBatch
    )
