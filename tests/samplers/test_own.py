"""Samplers that users write, `Weighted`, and the shares of a pass."""

import multiprocessing

import numpy as np
import pytest
from scipy import stats

import rltask
from rltask import ReplayStore
from rltask.samplers import Draw, Passes, Sampler, Uniform, Weighted
from tests.helpers import episode, write


class Calling(Sampler):
    def __init__(self, function):
        self.draw = function


def three(**options):
    store = ReplayStore(seed=0, **options)
    store.add(episode(1, 4, terminated=True), 3)
    store.add([episode(2, 1), episode(3, 2, truncated=True)], 1)
    return store


def test_items_tell_of_each_trajectory_that_has_any_oldest_first(gather):
    store, seen = three(max_replay_steps=9), []
    sampler = Calling(lambda items, _, n: seen.append(items) or Draw([1], [0], [0.5]))
    stream = store.slices(1, 2, min_length=2, sampler=sampler)
    assert [(b.actions.tolist(), b.weights.tolist()) for b in (next(stream), next(stream))] == [
        ([[300, 301]], [0.5])
    ] * 2
    writer = write(store, [400, 401, 402, 403], rewards=[1, 2, 4])
    next(stream)
    writer.step(403, 8, 404)
    next(stream)
    assert [len({items.version for items in seen[:n]}) for n in (2, 3, 4)] == [1, 2, 3]
    names = ("counts", "steps", "epochs", "episode_ids", "total_returns", "terminated")
    assert [[getattr(items, name).tolist() for name in names] for items in seen[1:]] == [
        [[3, 1], [4, 2], [3, 1], [1, 3], [4, 2], [True, False]],
        [[2, 1, 2], [3, 2, 3], [3, 1, 3], [1, 3, 4], [3, 2, 7], [True, False, False]],
        [[1, 1, 3], [2, 2, 4], [3, 1, 3], [1, 3, 4], [2, 2, 15], [True, False, False]],
    ]
    assert not any(getattr(seen[0], name).flags.writeable for name in names)


@pytest.mark.parametrize(
    ("drawn", "message"),
    [
        (Draw([3], [0]), r"trajectories\[0\] = 3.*below 3"),
        (Draw([-1], [0]), r"trajectories\[0\] = -1"),
        (Draw([1], [1]), r"offsets\[0\] = 1.*below 1"),
        (Draw([0, 0], [0, 0]), "must be 1 integers"),
        (Draw([0], [0.5]), "must be 1 integers"),
        (Draw([0], [0], [np.nan]), r"weights\[0\] = nan"),
        (None, "Return a samplers.Draw"),
    ],
)
def test_a_wrong_draw_names_the_sampler_and_changes_nothing(drawn, message):
    store = three()
    with pytest.raises(rltask.Error, match=f"Calling.draw.*{message}"):
        next(
            store.transitions(
                1, sampler=Calling(lambda _, generator, n: generator.random() and drawn)
            )
        )
    assert (
        next(store.transitions(9)).actions.tolist() == next(three().transitions(9)).actions.tolist()
    )


def test_it_is_not_asked_while_there_is_nothing_and_may_end_the_stream():
    store, turns = ReplayStore(), iter([Draw([0], [0])] * 2)
    stream = store.transitions(1, sampler=Calling(lambda *_: next(turns)))
    with pytest.raises(rltask.NotEnoughData):
        next(stream)
    store.add(episode(1, 1))
    assert len(list(stream)) == 2


def test_a_subclass_of_a_built_in_sampler_may_replace_its_draw():
    class First(Uniform):
        def draw(self, items, generator, n):
            return super().draw(items, generator, n)._replace(offsets=np.zeros(n, int))

    batch = next(three().transitions(99, sampler=First(newest=3)))
    assert set(batch.actions.tolist()) == {200, 300}


def test_a_weight_multiplies_the_odds_of_each_item_and_the_draws_resume(tmp_path):
    store, sampler = three(), Weighted(lambda items: [1, 0, 3])
    store.save(tmp_path / "s.pkl")
    drawn, again = (
        next(s.transitions(5000, sampler=sampler)).actions
        for s in (store, ReplayStore.load(tmp_path / "s.pkl"))
    )
    values, counts = np.unique(drawn, return_counts=True)
    assert (values.tolist(), drawn.tolist()) == ([100, 101, 102, 103, 300, 301], again.tolist())
    assert stats.chisquare(counts, [500] * 4 + [1500] * 2).pvalue > 0.01


@pytest.mark.parametrize("weights", [[1, 1], [1, -1, 1], [np.nan, 1, 1], [0, 0, 0], "abc"], ids=str)
def test_weights_that_cannot_be_odds_are_refused(weights):
    with pytest.raises(rltask.Error, match=r"Weighted\(<lambda>\)"):
        next(three().transitions(1, sampler=Weighted(lambda _: weights)))


def share(store, i, seed=None):
    next(store.transitions(1 + i))  # A random batch of its own.
    stream = store.transitions(7, sampler=Passes(2, shard=(i, 3)), seed=seed)
    return [batch.actions[batch.mask > 0].tolist() for batch in stream]


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize("where", ["here", "fork", "pickled"])
def test_the_shares_of_each_pass_are_disjoint_and_cover_it(where):
    store = three()
    if where == "fork":
        results = (context := multiprocessing.get_context("fork")).SimpleQueue()
        for i in range(3):
            (worker := context.Process(target=lambda i=i: results.put(share(store, i)))).start()
            worker.join()
        shares = [results.get() for _ in range(3)]
    else:
        pickler = multiprocessing.reduction.ForkingPickler
        shares = [
            share(store if where == "here" else pickler.loads(pickler.dumps(store)), i)
            for i in range(3)
        ]
    passes = [np.concatenate(own).tolist() for own in zip(*shares, strict=True)]
    assert [sorted(own) for own in passes] == [[100, 101, 102, 103, 200, 300, 301]] * 2
    assert passes[0] != passes[1]
    assert share(store, 0) == shares[0] != share(store, 0, seed=5)


def test_a_share_may_be_empty_but_not_beyond_the_last():
    assert list(three().transitions(2, sampler=Passes(3, shard=(8, 9)))) == []
    for bad in ((2, 2), (-1, 2), 2):
        with pytest.raises(rltask.Error, match="shard"):
            Passes(shard=bad)
