"""Pieces of episodes join into what one writer would have stored."""

import contextlib
import itertools
import pickle

import numpy as np
import pytest

import rltask
from rltask import Ragged, ReplayStore
from rltask.distributed.parcels import compressed
from rltask.replay import core_of
from rltask.store import Joiner, ShardWriter, pieces_of
from rltask.values.keys import rows_of
from tests.helpers import assert_same, everything
from tests.test_interrupts import trace


def played(writers, rounds, seed=0, observe=np.float32):
    """Has the writers play the same episodes. Yields each round's pieces, as the first has them."""
    chance, clock = np.random.default_rng(seed), itertools.count()
    for number, (n_steps, epoch) in enumerate(rounds):
        for t in itertools.islice(clock, n_steps):
            ending, more = chance.integers(12), {"discount": chance.choice([1, 0.5])}
            more |= {"dist_inputs": 0.5 * t} if t % 5 else {"extras": {"t": t}}
            more |= {"terminated": ending == 0, "truncated": ending == 1}
            for writer, at in zip(writers, (number, epoch), strict=False):
                if not writer.is_open:
                    writer.reset(observe(1000 + t))
                writer.step(t, t % 3, observe(t), epoch=at, **more)
        records = core_of(writers[0]._owner).trajectories([number]).records()
        yield [piece for record in records for piece in pieces_of(record, None)], epoch


def nested(t):
    seen = {"frame": np.full(300, t % 256, np.uint8), "say": f"s{t}", "ids": Ragged(range(t % 3))}
    return seen | {"goal": None if t % 4 == 1 else np.float32(t)}


@pytest.mark.parametrize(
    "options", [{}, {"max_replay_steps": 17, "compression": "zstd"}, {"n_replay_epochs": 2}]
)
@pytest.mark.parametrize("observe", [np.float32, nested])
def test_pieces_join_into_what_a_writer_stores(options, observe):
    stores = [ReplayStore(gamma=0.5, stack=3, **options) for _ in range(2)]
    writers, joiner = (
        [ReplayStore(gamma=0.5).writer(), stores[0].writer()],
        Joiner(core_of(stores[1])),
    )
    rounds = [(n, at // 4) for at, n in enumerate([6, 1, 3, 9, 2] * 3)]
    for pieces, epoch in played(writers, rounds, observe=observe):
        joiner.write(epoch, pickle.loads(pickle.dumps([compressed(own) for own in pieces])))
        for n_step in (1, 3):
            assert_same(*(everything(s, n_step=n_step)._replace(keys=None) for s in stores))
    writers[1].close()
    joiner.leave([""])
    held = [[(t.to_np(), t.first_step, t.truncated) for t in s.trajectories()] for s in stores]
    assert_same(*held)


def walk(start, stop, **ending):
    """Returns some steps of an episode whose observation t is t."""
    steps = np.arange(start, stop + 1)
    made = rltask.Trajectory.from_arrays(steps, steps[:-1], np.ones(stop - start), **ending)
    (store := ReplayStore()).add(made)
    [record] = core_of(store).trajectories().records()
    return next(pieces_of(record._replace(first_step=start), 4))


def spans(store):
    return [(t.first_step, len(t) - 1, t.terminated, t.truncated) for t in store.trajectories()]


def test_a_gap_or_another_source_never_joins_and_a_cut_stays_one():
    joiner = Joiner(core_of(store := ReplayStore(stack=2)))
    pieces = [walk(0, 2), walk(2, 3)._replace(source="other"), walk(3, 4), walk(4, 5), walk(5, 7)]
    joiner.write(0, pieces)
    joiner.leave(["other"])
    joiner.write(0, [walk(7, 8, terminated=True)])
    assert spans(store) == [(0, 2, 0, 1), (2, 1, 0, 1), (3, 1, 0, 0), (4, 4, 1, 0)]
    # The first step after a gap lacks the frame before it.
    assert everything(store).actions.tolist() == [0, 1, 4, 5, 6, 7]


def test_a_refused_round_stores_nothing_and_an_interrupted_one_all_or_nothing():
    pieces = [walk(2, 3), walk(0, 1, terminated=True), walk(3, 4, truncated=True)]

    def begun():
        (joiner := Joiner(core_of(store := ReplayStore()))).write(0, [walk(0, 2)])
        return store, joiner

    store, joiner = begun()
    wide = pieces[0].record.fields | {"actions": pieces[0].record.fields["actions"].as_row()}
    with pytest.raises(rltask.Error, match="actions has shape"):
        joiner.write(
            0, [*pieces, pieces[0]._replace(record=pieces[0].record._replace(fields=wide))]
        )
    before, seen = spans(store), []
    assert store.n_steps == 2
    trace(lambda: joiner.write(0, pieces), seen.append)
    own = [b for b in seen if b.code.co_filename.endswith("pieces.py") and not b.is_unguardable]
    for chosen in own[::7]:

        def interrupt(bytecode, chosen=chosen):
            if bytecode.turn == chosen.turn:
                raise KeyboardInterrupt

        store, joiner = begun()
        with contextlib.suppress(KeyboardInterrupt):
            trace(lambda joiner=joiner: joiner.write(0, pieces), interrupt, chosen.call)
        assert spans(store) in (before, [(0, 4, 0, 1), (0, 1, 1, 0)]), chosen


def test_a_shard_lists_its_pieces_by_number_as_they_are_evicted():
    writer = ShardWriter(core_of(ReplayStore()), {})
    other = walk(0, 3)._replace(source="other")
    writer.write(0, [walk(0, 2), other, walk(2, 3), walk(3, 4)], [10, 11, 15, 16])
    writer.write(1, [walk(3, 4)._replace(source="other")], [20])
    lines = [[10, 10, 0, 2], [15, 10, 0, 1], [16, 10, 0, 1], [11, 11, 0, 3], [20, 20, 1, 1]]
    assert writer.lines().tolist() == lines
    writer.trim([], 4)
    assert writer.lines().tolist() == [*lines[1:3], [11, 11, 0, 1], lines[4]]
    writer.trim([1], 1)
    assert ShardWriter(writer.store, writer.saved()).lines().tolist() == [lines[2]]
    assert writer.saved()["joins"].tolist() == [[16, 10, 3]]


def test_skipped_rows_are_skipped_in_lanes_that_are_made_later_also_after_a_load():
    (writer := ShardWriter(core_of(store := ReplayStore()), {})).skip_rows(500)
    store = pickle.loads(pickle.dumps(store))
    writer = ShardWriter(core_of(store), writer.saved())
    writer.write(0, [walk(0, 2)._replace(source=name) for name in "abc"])
    assert divmod(rows_of(everything(store).keys), 2**40)[1].tolist() == [500, 501] * 3
