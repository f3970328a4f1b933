"""`ReplayStore.slices`: runs of consecutive steps of one trajectory."""

from rltask.episodes import stacks
from rltask.samplers import Passes
from rltask.samplers.sampler import goes_by_key
from rltask.store import Query, Store
from rltask.values import checks, selection
from rltask.views import batches
from rltask.views.batches import SliceBatch
from rltask.views.options import Options
from rltask.views.streams import Stream

_COLUMNS = "observations", "actions", "dist_inputs", "rewards", "returns", "extras"
_LONGEST = 2**31 - 1


def slices(
    store: Store,
    length: object,
    min_length: object,
    options: Options,
    *,
    starts: object,
    stride: object,
    burn_in: object,
    once: object,
) -> Stream[SliceBatch]:
    most, least = checks.integer("length", length), checks.integer("min_length", min_length)
    if least > most:
        raise checks.refuse("min_length", least, f"it cannot exceed length={most}.")
    kind = checks.choice("starts", starts, ("inside", "any", "fair"))
    sampler = options.checked_sampler()
    if kind == "fair" and goes_by_key(sampler):
        remedy = f'{sampler!r} knows a slice by its first step, which these share. Use "any".'
        raise checks.refuse("starts", starts, remedy)
    every = 0 if stride is None else checks.integer("stride", stride, most=_LONGEST)
    if isinstance(sampler, Passes) and not every:
        kind = "inside"  # Its tiles are the same under every rule.
    epochs, history = checks.epochs(options.epochs), stacks.history(options.stack)
    query = Query.of_slices(epochs, most, least, 0, history)
    rule = query.rule._replace(
        length=query.length if kind == "inside" else least,
        stride=every,
        lead=min(most - least, _LONGEST) * (kind == "fair"),
        burn_in=checks.integer("burn_in", burn_in, 0, _LONGEST),
    )
    paths = selection.checked(once, _COLUMNS, "once") or ()
    return options.stream(store, query._replace(rule=rule), batches.SLICE, SliceBatch, paths)
