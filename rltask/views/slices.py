"""`ReplayStore.slices`: runs of consecutive steps of one trajectory."""

from rltask.episodes import stacks
from rltask.store import Query, Store
from rltask.values import checks
from rltask.views import batches
from rltask.views.batches import SliceBatch
from rltask.views.options import Options
from rltask.views.streams import Stream


def slices(
    store: Store, length: object, min_length: object, options: Options
) -> Stream[SliceBatch]:
    most, least = checks.integer("length", length), checks.integer("min_length", min_length)
    if least > most:
        raise checks.refuse("min_length", least, f"it cannot exceed length={most}.")
    epochs, history = checks.epochs(options.epochs), stacks.history(options.stack)
    query = Query.of_slices(epochs, most, least, 0, history)
    return options.stream(store, query, batches.SLICE, SliceBatch)
