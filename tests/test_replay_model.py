"""Writers, eviction, draws, priorities and saves, on both gathers, against a list of steps."""

import contextlib
import copy
import gc
import pickle
import shutil
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import rltask
from rltask import ReplayStore, Stack
from rltask.samplers import Keys, Passes, Prioritized, Uniform, Weighted
from rltask.store.columns import blocks, columns
from rltask.store.tables import priorities, table
from tests import replay_model
from tests.helpers import assert_same, each_gather
from tests.replay_model import GAMMA, Model, action, discount, dist_inputs, observation, reward

WRITERS = st.integers(0, 2)
EPOCHS = st.sampled_from([None, None, None, 0, 1, 2, 3])
ENDINGS = st.sampled_from(["live", "live", "live", "terminated", "truncated"])
# The view, its n_step or length, the frames in its stack, their fill, and the epochs.
VIEWS = st.sampled_from(
    [
        ("transitions", 1, 1, "first", None),
        ("transitions", 3, 3, "zeros", None),
        ("transitions", 2, 2, "first", (-1, 0)),
        ("slices", 1, 4, "zeros", None),
        ("slices", 3, 1, "first", None),
        ("slices", 2, 3, "first", (-1, -2)),
    ]
)
DRAWS = 1500
EVENLY = Weighted(lambda items: np.ones_like(items.counts))


class Machine(RuleBasedStateMachine):
    @initialize(
        keep=st.sampled_from([None, None, 1, 2]),
        max_steps=st.sampled_from([None, 3, 8, 20]),
        stack=st.sampled_from([None, 3]),
    )
    def start(self, keep, max_steps, stack):
        self.folder, self.saves, self.episodes = Path(tempfile.mkdtemp()), {}, 0
        self.model, self.keys = Model(keep, max_steps, (stack or 1) - 1), {}
        options = {"n_replay_epochs": keep, "max_replay_steps": max_steps, "stack": stack}
        self.use(each_gather(lambda _: ReplayStore(gamma=GAMMA, seed=0, **options)))

    def use(self, stores):
        self.stores, self.streams, self.places = stores, {}, {}
        self.writers = [[store.writer() for store in stores] for _ in range(3)]
        self.model.truncate()

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    def writing(self, epoch):
        refusal = pytest.raises(rltask.Error, match="keeps none that old")
        return refusal if self.model.has_passed(epoch) else contextlib.nullcontext()

    @rule(writer=WRITERS)
    def drop_writer(self, writer):
        if writer in self.places:
            self.model.truncate(self.places.pop(writer)[0])
        gone, self.writers[writer] = self.writers[writer], [s.writer() for s in self.stores]
        if any(map(weakref.ref.__call__, [weakref.ref(gone.pop()) for _ in self.stores])):
            gc.collect()  # A refusal's traceback has kept it.

    @rule(writer=WRITERS)
    def reset(self, writer):
        if writer in self.places:
            self.model.truncate(self.places[writer][0])
        self.episodes += 1
        self.places[writer] = self.episodes, 0
        for each in self.writers[writer]:
            each.reset(observation(self.episodes, 0))

    @rule(writers=st.lists(WRITERS, min_size=1, max_size=6), epoch=EPOCHS, ending=ENDINGS)
    def step(self, writers, epoch, ending):
        for writer, end in zip(writers, ["live"] * (len(writers) - 1) + [ending], strict=True):
            if writer not in self.places:
                self.reset(writer)
            episode, t = self.places.pop(writer)
            values = action(episode, t), reward(episode, t), observation(episode, t + 1)
            options = {
                "epoch": epoch,
                "dist_inputs": dist_inputs(episode, t),
                "discount": discount(episode, t),
            }
            target = max(self.model.epochs, default=0) if epoch is None else epoch
            for each in self.writers[writer]:
                with self.writing(target):
                    each.step(*values, **options, **{} if end == "live" else {end: True})
            if self.model.has_passed(target):
                self.places[writer] = episode, t
                continue
            self.model.append(episode, t, target, end)
            self.model.prune(target)
            if end == "live":
                self.places[writer] = episode, t + 1

    @rule(steps=st.integers(1, 9), epoch=st.integers(0, 3), ending=ENDINGS)
    def add(self, steps, epoch, ending):
        self.episodes += 1
        episode, trajectory = self.episodes, rltask.Trajectory(observation(self.episodes, 0))
        for t in range(steps):
            flags = {ending: True} if ending != "live" and t == steps - 1 else {}
            values = action(episode, t), dist_inputs(episode, t), reward(episode, t)
            trajectory.extend(
                *values, observation(episode, t + 1), discount=discount(episode, t), **flags
            )
        for store in self.stores:
            with self.writing(epoch):
                store.add(trajectory, epoch)
        if self.model.has_passed(epoch):
            return
        for t in range(steps):
            self.model.append(episode, t, epoch, "cut" if ending == "live" else ending)
        self.model.prune(epoch)

    @rule(epoch=st.integers(0, 3))
    def remove(self, epoch):
        self.model.drop(lambda e: e == epoch)
        for store in self.stores:
            store.remove_epoch(epoch)

    def make(self, store, view, sampler, batch_size):
        kind, n, k, fill, epochs = view
        stack = Stack(k, fill, fields=("observations", "actions"))
        options = {"epochs": epochs, "sampler": sampler, "stack": stack}
        if kind == "slices":
            return store.slices(batch_size, n, **options)
        return store.transitions(batch_size, n_step=n, next_step=True, **options)

    def check(self, view, batch):
        """Compares each distinct row with the model. Returns every row's step, or None."""
        kind, n, k, fill, _ = view
        keys = batch.keys.reshape(len(batch.keys), -1, 2)[:, 0]
        values = batch.observations.reshape(len(keys), -1, k)[:, 0, -1]
        held = {observation(step.episode, step.t): step for step in self.model.steps}
        for value, i in zip(*np.unique(values, return_index=True), strict=True):
            if not value:
                assert not any(np.any(member[i]) for member in batch if member is not None)
                continue
            made = replay_model.slice_of if kind == "slices" else replay_model.transition
            for name, wanted in made(self.model, held[value], n, k, fill).items():
                member = getattr(batch, name)  # A mark is None if no step has ever had one.
                np.testing.assert_allclose(
                    0 if member is None else member[i], wanted, 1e-6, err_msg=name
                )
            assert self.keys.setdefault(int(value), keys[i].tolist()) == keys[i].tolist()
        return [held.get(value) for value in values.tolist()]

    def starts(self, view, newest=None):
        """Returns the steps that a random sampler may draw, or None if that is moot."""
        kind, n, k, _, epochs = view
        if (pieces := self.model.usable(k, epochs, newest)) is None:
            return None
        result = []
        for steps in filter(None, pieces):
            is_live = self.model.endings[steps[0].piece] == "live"
            if kind == "slices":
                result += steps[: max(len(steps) - n + 1, not is_live)]
            else:
                result += steps[: max(len(steps) - n, 0)] if is_live else steps
        return result

    def draw(self, view, sampler, expected):
        """Draws from streams that live on from earlier rules."""
        if expected is None:
            return None
        key = (view, repr(sampler))
        streams = self.streams.get(key) or [self.make(s, view, sampler, DRAWS) for s in self.stores]
        self.streams[key] = streams
        if not expected:
            for stream in streams:
                with pytest.raises(rltask.NotEnoughData):
                    next(stream)
            return None
        native, fallback = map(next, streams)
        assert_same(native, fallback)
        drawn = self.check(view, fallback)
        assert set(map(id, drawn)) == set(map(id, expected))
        return drawn, fallback

    @rule(
        view=VIEWS,
        sampler=st.sampled_from([Uniform(), Uniform("trajectory", 4), Uniform(newest=7)]),
    )
    def draw_uniformly(self, view, sampler):
        self.draw(view, sampler, self.starts(view, sampler.newest))

    @rule(view=VIEWS)
    def draw_by_priority(self, view):
        expected = self.starts(view)
        if expected is not None:
            self.model.catch_up()
        expected = expected and [step for step in expected if step.priority]
        if result := self.draw(view, Prioritized(alpha=0.5, beta=1), expected):
            least = min(step.priority for step in expected)
            weights = [(least / step.priority) ** 0.5 for step in result[0]]
            np.testing.assert_allclose(result[1].weights, weights, 1e-6)

    @rule(view=VIEWS, shuffle=st.booleans())
    def make_a_pass(self, view, shuffle):
        kind, n, k, _, epochs = view
        if pieces := list(filter(None, self.model.usable(k, epochs, None) or [])):
            tiles = [step for steps in pieces for step in steps[:: n if kind == "slices" else 1]]
            native, fallback = (
                list(self.make(s, view, Passes(1, shuffle), 5)) for s in self.stores
            )
            assert_same(native, fallback)
            drawn = [step for batch in fallback for step in self.check(view, batch)]
            assert drawn[len(tiles) :] == [None] * (-len(tiles) % 5)
            order = [self.model.steps.index(step) for step in drawn[: len(tiles)]]
            assert (sorted(order) if shuffle else order) == sorted(
                map(self.model.steps.index, tiles)
            )

    @precondition(lambda self: self.keys and self.model.steps)
    @rule(data=st.data(), kind=st.sampled_from(["slices", "transitions"]))
    def read_and_prioritize_by_key(self, data, kind):
        pair = st.tuples(st.sampled_from(sorted(self.keys)), st.sampled_from([0, 0.5, 2, 4]))
        values, new = zip(*data.draw(st.lists(pair, min_size=1, max_size=5)), strict=True)
        keys = np.array([self.keys[value] for value in values], np.uint32)
        held = {observation(step.episode, step.t): step for step in self.model.steps}
        view = (kind, 2, 1, "first", None)
        for store in self.stores:
            [batch] = self.make(store, view, Keys(keys), len(keys))
            assert self.check(view, batch) == [held.get(value) for value in values]
            store.update_priorities(keys, new)
        self.model.catch_up()
        for value, priority in dict(zip(values, new, strict=True)).items():
            if value in held:
                held[value].priority = priority

    @precondition(lambda self: self.keys)
    @rule(data=st.data(), fill=st.sampled_from(["zeros", "edge"]))
    def read(self, data, fill):
        value, offsets = data.draw(st.sampled_from(sorted(self.keys))), range(-4, 6)
        held = {observation(step.episode, step.t): step for step in self.model.steps}
        options = {"fill": fill, "stack": Stack(1, fields=())}
        native, fallback = (
            s.read(np.uint32(self.keys[value]), offsets, **options) for s in self.stores
        )
        assert_same(native, fallback)
        if value not in held:
            assert not any(np.any(member) for member in fallback)
        for i, offset in enumerate(offsets if value in held else ()):
            wanted = replay_model.position(self.model, held[value], offset, fill == "edge")
            for name, own in wanted.items():
                np.testing.assert_allclose(getattr(fallback, name)[i], own, 1e-6, err_msg=name)

    @rule(view=VIEWS)
    def draw_by_a_sampler_of_ones_own(self, view):
        self.draw(view, EVENLY, self.starts(view))

    def next_batches(self):
        batches = []
        self.model.catch_up()
        for store in self.stores:
            for sampler in (Uniform(), Prioritized()):
                try:
                    batches.append(next(store.slices(6, 2, sampler=sampler)))
                except rltask.NotEnoughData:
                    batches.append(None)
        return batches

    @rule(name=st.sampled_from("ab"))
    def save(self, name):
        for native, store in zip("10", self.stores, strict=True):
            store.save(self.folder / f"{name}{native}.pkl")
        is_open = any(self.model.endings[step.piece] == "live" for step in self.model.steps)
        self.saves[name] = copy.deepcopy((self.model, self.keys)), is_open or self.next_batches()

    @precondition(lambda self: self.saves)
    @rule(data=st.data())
    def load(self, data):
        name = data.draw(st.sampled_from(sorted(self.saves)))
        state, following = self.saves[name]
        self.model, self.keys = copy.deepcopy(state)
        self.use(each_gather(lambda native: ReplayStore.load(self.folder / f"{name}{native}.pkl")))
        if following is not True:
            assert_same(self.next_batches(), following)

    @rule()
    def copy_by_pickle(self):
        self.use(each_gather(lambda native: pickle.loads(pickle.dumps(self.stores[native == "0"]))))

    @invariant()
    def holds_what_the_model_holds(self):
        expected = [
            (
                [observation(steps[0].episode, t) for t in range(steps[0].t, steps[-1].t + 2)],
                steps[0].t,
                self.model.endings[steps[0].piece] == "terminated",
                self.model.endings[steps[0].piece] == "truncated",
            )
            for steps in sorted(self.model.pieces(), key=lambda steps: steps[0].epoch)
        ]
        for store in self.stores:
            assert (store.n_steps, store.epochs) == (len(self.model.steps), self.model.epochs)
            assert expected == [
                (t.to_np().observations.tolist(), t.first_step, t.terminated, t.truncated)
                for t in store.trajectories()
            ]


@pytest.mark.parametrize("tiny", [True, False])
def test_the_store_agrees_with_a_list_of_steps(monkeypatch, tiny):
    if tiny:  # Then a few steps reach every boundary: of blocks, pages and journals.
        monkeypatch.setattr(blocks, "SMALLEST_BLOCK", 50)
        monkeypatch.setattr(columns, "_LARGEST_GAP", 0)
        monkeypatch.setattr(priorities, "PAGE_BITS", 1)
        monkeypatch.setattr(table, "_SHORTEST_JOURNAL", 0)
    run_state_machine_as_test(Machine, settings=settings(max_examples=60, stateful_step_count=50))
