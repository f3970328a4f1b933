"""A stream that is given another's state gives the batches that that one gives."""

import itertools
import json
import pickle

import numpy as np
import pytest

import rltask
from rltask import ReplayStore, mix
from rltask.device import prefetch
from rltask.errors import InvalidArgument, InvalidData
from rltask.samplers import Draw, Keys, Passes, Prioritized, Sampler, Uniform, Weighted
from tests.helpers import Counter, assert_same, episode, everything


class InTurn(Sampler):
    def __init__(self):
        self.turn = 0

    def draw(self, items, generator, n):
        self.turn += 1
        trajectories = np.full(n, self.turn % len(items.counts))
        return Draw(trajectories, generator.integers(items.counts[trajectories]))

    def get_state(self):
        return {"turn": self.turn}

    def set_state(self, state):
        self.turn = state["turn"]


GOALS = rltask.Hindsight(lambda achieved, desired, _: achieved - desired)
VIEWS = {
    "transitions": lambda store, **o: store.transitions(3, n_step=2, **o),
    "hindsight": lambda store, **o: store.transitions(3, goals=GOALS, **o),
    "slices": lambda store, **o: store.slices(2, 3, stack=2, **o),
    "strides": lambda store, **o: store.slices(2, 3, stride=2, starts="any", burn_in=1, **o),
    "packed": lambda store, **o: store.packed(1, 4, include_final_state=True, **o),
    "whole": lambda store, **o: store.packed(1, 8, whole=True, **o),
    "mix": lambda store, **o: mix([store.transitions(2), store.transitions(3, **o)]),
}
SAMPLERS = {
    "uniform": lambda _: Uniform(newest=20),
    "prioritized": lambda _: Prioritized(),
    "weighted": lambda _: Weighted(lambda items: items.steps),
    "own": lambda _: InTurn(),
    "passes": lambda _: Passes(2),
    "in order": lambda _: Passes(2, shuffle=False),
    "share": lambda _: Passes(3, shard=(1, 2)),
    "keys": Keys,
}
PAIRS = [
    (view, sampler)
    for view, sampler in itertools.product(VIEWS, SAMPLERS)
    if view != "whole" or sampler not in ("prioritized", "keys")
]


def seen(t):
    return {"achieved_goal": 1000 * np.arange(3) + t, "desired_goal": np.zeros(3, int)}


def play(writer, times):
    """Three environments, whose episodes have 4, 5 and 6 steps."""
    for t in times:
        ends = (t + 1) % np.arange(4, 7) == 0
        writer.step([t] * 3, [t] * 3, seen(t + 1), terminated=ends, reset_observation=seen(-t))


def take(stream, n):
    return list(itertools.islice(stream, n))


@pytest.mark.parametrize(("view", "sampler"), PAIRS)
def test_after_a_load_in_mid_episode_and_mid_pass_of_a_changing_store(view, sampler, tmp_path):
    store = ReplayStore(seed=0, max_replay_steps=36)
    (writer := store.writer(3, name="actors")).reset(seen(0))
    play(writer, range(13))
    keys, seed = everything(store).keys[::-1], [None, 5][PAIRS.index((view, sampler)) % 3 % 2]

    def stream_of(own):
        return VIEWS[view](own, sampler=SAMPLERS[sampler](keys), seed=seed)

    take(stream := stream_of(store), 2)
    store.update_priorities(keys, np.arange(len(keys)))
    play(writer, range(13, 15))  # It evicts the first steps of all three.
    next(stream)
    store.metadata["stream"] = json.loads(json.dumps(stream.get_state()))
    store.save(tmp_path / "store.pkl")
    again = stream_of(loaded := ReplayStore.load(tmp_path / "store.pkl"))
    again.set_state(loaded.metadata["stream"])
    assert again.get_state() == stream.get_state()
    assert_same(ours := take(again, 2), take(stream, 2))
    assert len(ours) == 2
    for each in (writer, loaded.writer(3, name="actors")):
        play(each, range(15, 17))
    assert_same(take(again, 12), take(stream, 12))


@pytest.mark.parametrize(
    ("kind", "single"),
    [(rltask.RLTask, "trajectory_stream"), (rltask.compat.RLTask, "trajectory_slice_stream")],
)
def test_a_tasks_streams_go_back(kind, single):
    task = kind(Counter(9), 3)
    for stream in (
        getattr(task, single)(max_slice_length=2),
        task.trajectory_batch_stream(4, max_slice_length=2),
    ):
        state, drawn = stream.get_state(), take(stream, 5)
        stream.set_state(state)
        for pair in zip(take(stream, 5), drawn, strict=True):
            assert_same(*(b.to_np() if hasattr(b, "to_np") else b for b in pair))


def numbered(n=5):
    (store := ReplayStore(seed=0)).add([episode(i, 8) for i in range(n)])
    return store


def test_a_state_is_small_and_an_ended_stream_stays_so():
    store = ReplayStore()
    lengths = np.random.default_rng(0).integers(100, 900, 200)
    store.add([episode(i, length) for i, length in enumerate(lengths)])
    assert len(pickle.dumps(store.transitions(8).get_state())) < 500
    stream, again = (store.transitions(2**16, sampler=Passes()) for _ in range(2))
    assert len(list(stream)) == 2
    assert len(pickle.dumps(stream.get_state())) < 3000
    again.set_state(stream.get_state())
    assert not list(again)


def test_a_state_that_is_damaged_or_of_another_kind_is_refused_and_changes_nothing():
    def stream_of(store, n=4, **options):
        return store.transitions(n, **{"sampler": Passes()} | options)

    store, larger = numbered(), stream_of(numbered(6))
    stream, twin, keys = stream_of(store), stream_of(numbered()), everything(store).keys
    for each in (stream, twin, larger):
        next(each)
    good = stream.get_state()
    for state, message in [
        (None, "a dict that a stream's get_state returned"),
        (good | {"version": 2}, "Upgrade"),
        (good | {"stream": good["stream"].replace("4]]]", "5]]]")}, "damaged"),
        ({"version": 1}, "damaged"),
        (store.slices(4, 1).get_state(), "view='SliceBatch', but this one has view='Trans"),
        (stream_of(store, 5).get_state(), r"batch_size=\[5\]"),
        (stream_of(store, n_step=2).get_state(), "n_step=2"),
        (stream_of(store, seed=0).get_state(), "seed='its own'"),
        (stream_of(store, sampler=Passes(2)).get_state(), r"sampler='Passes\(n=2"),
        (mix([stream_of(store)]).get_state(), "This state is from a stream with"),
        (larger.get_state(), "never held"),
    ]:
        with pytest.raises((InvalidArgument, InvalidData), match=message):
            stream.set_state(state)
    assert_same(list(stream), list(twin))
    first, second = (stream_of(store, sampler=Keys(own)) for own in (keys, keys[::-1]))
    with pytest.raises(InvalidData, match="40 Keys with the checksum"):
        first.set_state(second.get_state())
    first, second, third = (
        stream_of(store, sampler=Prioritized(*own)) for own in [(1, 0), (1.0, 1), (0.5, 0)]
    )
    first.set_state(second.get_state())
    with pytest.raises(InvalidData, match=r"alpha=0\.5"):
        first.set_state(third.get_state())
    with pytest.raises(InvalidArgument, match="A queue has no state"):
        store.queue(1, 1, max_steps=99).get_state()


def test_a_samplers_state_must_be_plain():
    (sampler := InTurn()).turn = np.int64(0)
    with pytest.raises(InvalidData, match="InTurn.get_state returned"):
        numbered().transitions(1, sampler=sampler).get_state()


class Own:
    """An iterator with the two methods, as Grain's have."""

    def __init__(self, stream):
        self.stream, self.get_state, self.set_state = stream, stream.get_state, stream.set_state

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.stream)


@pytest.mark.parametrize("wrap", [iter, Own, lambda stream: mix([stream])])
def test_prefetch_has_the_state_of_what_was_taken_not_of_what_was_drawn(wrap):
    def stream():
        return wrap(numbered().transitions(16, sampler=Passes(3), fields=()))

    expected, plain = list(stream()), stream()
    with prefetch(stream(), size=4) as ahead:
        states = []
        for _ in expected:
            states.append(ahead.get_state())
            assert states[-1] == plain.get_state()
            assert_same(next(ahead), next(plain))
        assert not list(ahead)
        for at in (4, 0, 7):
            ahead.set_state(states[at])
            assert_same(next(ahead), expected[at])
            with pytest.raises(InvalidArgument, match="state=3"):
                ahead.set_state(3)
            assert_same(next(ahead), expected[at + 1])


def test_prefetch_of_a_generator_says_that_it_has_no_state():
    with prefetch(x for x in [1]) as ahead:
        for call in (ahead.get_state, lambda: ahead.set_state({})):
            with pytest.raises(InvalidArgument, match="no get_state"):
                call()
        assert next(ahead) == 1
