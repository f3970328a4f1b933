"""Writers, eviction, draws, annotations, saves and the queue, on both gathers, against a list."""

import copy
import gc
import os
import pickle
import shutil
import tempfile
import weakref
from contextlib import nullcontext
from pathlib import Path

import jax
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
from rltask.store.columns import blocks
from rltask.store.tables import priorities, table
from tests import replay_model
from tests.helpers import assert_same, each_gather
from tests.replay_model import (
    GAMMA,
    NAMES,
    Model,
    action,
    discount,
    dist_inputs,
    extras,
    observation,
    reward,
)

WRITERS = st.integers(0, 2)
EPOCHS = st.sampled_from([None, None, None, 0, 1, 2, 3])
ENDINGS = st.sampled_from(["live", "live", "live", "terminated", "truncated"])
N_ENVS = 3
MASKS = st.lists(st.booleans(), min_size=N_ENVS, max_size=N_ENVS)
VECTOR_STEPS = st.lists(
    st.tuples(*[st.sampled_from(["live"] * 4 + ["terminated", "truncated", "masked"])] * N_ENVS),
    min_size=1,
    max_size=3,
)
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
# A queue's batch_size, length and max_steps.
QUEUES = st.sampled_from([(2, 3, 99), (1, 1, 99), (3, 2, 6), (1, 4, 9)])
DRAWS = 1500
EVENLY = Weighted(lambda items: np.ones_like(items.counts))


def assert_row(batch, i, wanted):
    """A mark or an extra is missing if no step has ever had one, and then counts as zero."""
    for path, own in wanted.items():
        name, _, key = path.partition("/")
        member = (getattr(batch, name) or {}).get(key) if key else getattr(batch, name)
        found = 0 if member is None else member[i]
        assert np.all(abs(np.subtract(found, own, dtype=float)) < 1e-5), (path, found, own)


def is_zero(batch, i=...):
    return not any(leaf[i].any() for leaf in jax.tree_util.tree_leaves(batch))


class Writing(RuleBasedStateMachine):
    """The rules that write, annotate, save and load. Each acts on the model and on two stores."""

    def begin(self, model, **options):
        self.folder, self.saves, self.episodes = Path(tempfile.mkdtemp()), {}, 0
        self.model, self.keys = model, {}
        self.use(each_gather(lambda _: ReplayStore(gamma=GAMMA, seed=0, **options)))

    def use(self, stores):
        self.stores, self.streams, self.places = stores, {}, {}
        self.writers = [[store.writer() for store in stores] for _ in range(3)]
        # Each environment's (episode, t), or None once it has ended. Empty before a reset.
        self.vectors, self.envs = [store.writer(N_ENVS) for store in stores], []
        self.model.truncate()

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    def new_episode(self, is_of_a_vector=False):
        self.episodes += 1
        return 2 * self.episodes + is_of_a_vector

    def refusal(self, epoch):
        """Returns the error that a write must raise, and its words, or None."""
        return (rltask.Error, "keeps none that old") if self.model.has_passed(epoch) else None

    def write(self, epoch, methods, *values, **options):
        """Calls each store's method. Returns the epoch written, or None if that is refused."""
        target = max(self.model.epochs, default=0) if epoch is None else epoch
        refusal = self.refusal(target)
        for method in methods:
            with pytest.raises(refusal[0], match=refusal[1]) if refusal else nullcontext():
                method(*values, **options, epoch=epoch)
        return None if refusal else target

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
        self.places[writer] = self.new_episode(), 0
        for each in self.writers[writer]:
            each.reset(observation(*self.places[writer]))

    @rule(writers=st.lists(WRITERS, min_size=1, max_size=6), epoch=EPOCHS, ending=ENDINGS)
    def step(self, writers, epoch, ending):
        for writer, end in zip(writers, ["live"] * (len(writers) - 1) + [ending], strict=True):
            if writer not in self.places:
                self.reset(writer)
            episode, t = self.places.pop(writer)
            values = action(episode, t), reward(episode, t), observation(episode, t + 1)
            options = {} if end == "live" else {end: True}
            options |= {
                field.__name__: field(episode, t) for field in (dist_inputs, extras, discount)
            }
            target = self.write(epoch, [w.step for w in self.writers[writer]], *values, **options)
            if target is None:
                self.places[writer] = episode, t
                continue
            self.model.append(episode, t, target, end)
            self.model.prune(target)
            if end == "live":
                self.places[writer] = episode, t + 1

    @rule(mask=st.none() | MASKS)
    def reset_vector(self, mask):
        if not self.envs and not all(mask or ()):
            for vector in self.vectors:
                with pytest.raises(rltask.Error, match="Reset every environment first"):
                    vector.reset([-1] * N_ENVS, mask)
            return
        self.envs, observations = self.envs or [None] * N_ENVS, np.full(N_ENVS, -1)
        for i in np.flatnonzero(mask or [True] * N_ENVS):
            if self.envs[i]:
                self.model.truncate(self.envs[i][0])
            self.envs[i] = self.new_episode(True), 0
            observations[i] = observation(*self.envs[i])
        for vector in self.vectors:
            vector.reset(observations, mask)

    @rule(steps=VECTOR_STEPS, epoch=EPOCHS, resets=st.booleans(), is_rollout=st.booleans())
    def step_vector(self, steps, epoch, resets, is_rollout):
        if not self.envs:
            self.reset_vector(None)
        for part in [steps] if is_rollout else [[endings] for endings in steps]:
            envs, taken = list(self.envs), []
            times = [self.play(envs, endings, resets, taken) for endings in part]
            given = {name: np.array([time[name] for time in times]) for name in times[0]}
            given = {name: own if is_rollout else own[0] for name, own in given.items()}
            given["extras"] = {"state": given["extras"]}
            for name, default in ("discount", 1), ("mask", True), ("reset_observation", 0):
                if (given[name] == default).all():
                    del given[name]
            methods = [vector.rollout if is_rollout else vector.step for vector in self.vectors]
            if not given.get("mask", np.True_).any():  # It need not be refused.
                continue
            if (target := self.write(epoch, methods, **given)) is None:
                return
            self.envs = envs
            for episode, t, ending in taken:
                self.model.append(episode, t, target, ending)
            if taken:
                self.model.prune(target)

    def play(self, envs, endings, resets, taken):
        """Returns one time's values. A step that is spent on a reset is step -1 here."""
        places, endings = [own or (self.new_episode(True), -1) for own in envs], np.array(endings)
        mask, firsts = endings != "masked", np.zeros(N_ENVS, int)
        is_step = np.array([t >= 0 for _, t in places])
        for i in np.flatnonzero(mask):
            (episode, t), ending = places[i], str(endings[i])
            taken += [(episode, t, ending)] * (t >= 0)
            envs[i] = (episode, t + 1) if t < 0 or ending == "live" else None
            if resets and not envs[i]:
                envs[i] = self.new_episode(True), 0
                firsts[i] = observation(*envs[i])
        return {
            "action": [action(*place) for place in places],
            "reward": np.where(mask, is_step * [reward(*place) for place in places], np.nan),
            "new_observation": [observation(episode, t + 1) for episode, t in places],
            "terminated": ~mask | is_step & (endings == "terminated"),
            "truncated": is_step & (endings == "truncated"),
            "dist_inputs": [dist_inputs(*place) for place in places],
            "extras": [extras(*place)["state"] for place in places],
            "discount": [1 if (own := discount(*place)) is None else own for place in places],
            "reset_observation": firsts,
            "mask": mask,
        }

    @precondition(lambda self: self.envs)
    @rule()
    def close_vector(self):
        for episode, _ in filter(None, self.envs):
            self.model.truncate(episode)
        self.envs = []
        for vector in self.vectors:
            vector.close()

    @rule(steps=st.integers(1, 9), epoch=st.integers(0, 3), ending=ENDINGS)
    def add(self, steps, epoch, ending):
        trajectory = rltask.Trajectory(observation(episode := self.new_episode(), 0))
        for t in range(steps):
            options = {ending: True} if ending != "live" and t == steps - 1 else {}
            options |= {"extras": extras(episode, t), "discount": discount(episode, t)}
            values = action(episode, t), dist_inputs(episode, t), reward(episode, t)
            trajectory.extend(*values, observation(episode, t + 1), **options)
        if self.write(epoch, [store.add for store in self.stores], trajectory) is None:
            return
        for t in range(steps):
            self.model.append(episode, t, epoch, "cut" if ending == "live" else ending)
        self.model.prune(epoch)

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
        held = self.model.by_observation()
        for value, i in zip(*np.unique(values, return_index=True), strict=True):
            if not value:
                assert is_zero(batch, i)
                continue
            made = replay_model.slice_of if kind == "slices" else replay_model.transition
            assert_row(batch, i, made(self.model, held[value], n, k, fill))
            assert self.keys.setdefault(int(value), keys[i].tolist()) == keys[i].tolist()
        return [held.get(value) for value in values.tolist()]

    def check_every_step(self, kind="transitions"):
        """It also notes the key of each."""
        if self.model.steps:
            view = (kind, 2, 1, "first", None)
            size = len(self.model.steps)
            native, fallback = (
                next(self.make(s, view, Passes(shuffle=False), size)) for s in self.stores
            )
            assert_same(native, fallback)
            self.check(view, fallback)

    @precondition(lambda self: self.model.steps)
    @rule(data=st.data(), names=st.sets(st.sampled_from(NAMES), min_size=1), is_read=st.booleans())
    def annotate(self, data, names, is_read):
        """The keys may repeat, be padding, or name steps that have left."""
        self.check_every_step()
        names = sorted(names if self.model.has_had_extras else names - {"state"} | {"value"})
        held = self.model.by_observation()
        targets = st.sampled_from(sorted(held)) | st.sampled_from([0, *sorted(self.keys)])
        pair = st.tuples(targets, st.sampled_from([-2, 0, 3, 0.5]))
        values, new = zip(*data.draw(st.lists(pair, min_size=1, max_size=6)), strict=True)
        keys = np.uint32([self.keys.get(value, [0, 0]) for value in values])
        for store in self.stores:
            read = store.trajectories() if is_read else ()
            before = copy.deepcopy([t.extras for t in read])
            store.annotate(keys, **{name: np.add(new, len(name)) for name in names})
            assert_same([t.extras for t in read], before)
        for value, own in zip(values, new, strict=True):
            if value in held:
                held[value].annotations |= {name: own + len(name) for name in names}
        self.check_every_step("slices")

    def next_batches(self):
        """Returns what a loaded store must give next, as this one does now."""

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
        self.check_annotations()

    @rule()
    def copy_by_pickle(self):
        self.use(each_gather(lambda native: pickle.loads(pickle.dumps(self.stores[native == "0"]))))
        self.check_annotations()

    def check_annotations(self):
        if any(step.annotations for step in self.model.steps):
            self.check_every_step()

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


class Replay(Writing):
    @initialize(
        keep=st.sampled_from([None, None, 1, 2]),
        max_steps=st.sampled_from([None, 3, 8, 20]),
        stack=st.sampled_from([None, 3]),
    )
    def start(self, keep, max_steps, stack):
        options = {"n_replay_epochs": keep, "max_replay_steps": max_steps, "stack": stack}
        self.begin(Model(keep, max_steps, (stack or 1) - 1), **options)

    @rule(epoch=st.integers(0, 3))
    def remove(self, epoch):
        self.model.drop(lambda e: e == epoch)
        for store in self.stores:
            store.remove_epoch(epoch)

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
        held = self.model.by_observation()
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
        held = self.model.by_observation()
        options = {"fill": fill, "stack": Stack(1, fields=())}
        native, fallback = (
            s.read(np.uint32(self.keys[value]), offsets, **options) for s in self.stores
        )
        assert_same(native, fallback)
        if value not in held:
            assert is_zero(fallback)
        for i, offset in enumerate(offsets if value in held else ()):
            wanted = replay_model.position(self.model, held[value], offset, fill == "edge")
            assert_row(fallback, i, wanted)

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


class Queueing(Writing):
    """With a timeout of 0, whoever would wait raises."""

    @initialize(k=st.sampled_from([1, 3]), shape=QUEUES)
    def start(self, k, shape):
        self.k, self.shape = k, shape
        stack = Stack(k, fields=("observations", "actions"))
        self.begin(Model(None, None, k - 1), stack=stack)

    def use(self, stores):
        super().use(stores)
        self.open(self.shape)

    @precondition(lambda self: self.is_closed)
    @rule(shape=QUEUES)
    def open(self, shape):
        self.shape, self.is_closed = shape, False
        n, length, most = shape
        self.queues = [store.queue(n, length, max_steps=most, timeout=0) for store in self.stores]

    def refusal(self, epoch):
        _, length, most = self.shape
        if self.is_closed:
            return rltask.QueueClosed, "closed"
        is_full = sum(map(len, self.model.ready(length))) >= most
        return (TimeoutError, "stayed full") if is_full else None

    @rule(times=st.integers(1, 4))
    def take(self, times):
        n, length, _ = self.shape
        for _ in range(times):
            slices = self.model.ready(length, self.is_closed)[:n]
            if len(slices) < (1 if self.is_closed else n):
                for queue in self.queues:
                    with pytest.raises(StopIteration if self.is_closed else TimeoutError):
                        next(queue)
                return
            native, fallback = map(next, self.queues)
            assert_same(native, fallback)
            drawn = self.check(("slices", length, self.k, "first", None), fallback)
            assert drawn == [steps[0] for steps in slices] + [None] * (n - len(slices))
            self.model.deliver(slices)

    @rule(writers=st.lists(WRITERS, min_size=3, max_size=9), epoch=EPOCHS, ending=ENDINGS)
    def step_and_take(self, writers, epoch, ending):
        """Hypothesis leaves rules out at random, and `take` alone would seldom find a batch."""
        self.step(writers, epoch, ending)
        self.take(2)

    @rule(steps=VECTOR_STEPS, epoch=EPOCHS, resets=st.booleans(), is_rollout=st.booleans())
    def step_vector_and_take(self, **options):
        self.step_vector(**options)
        self.take(2)

    @precondition(lambda self: self.model.steps and not self.is_closed)
    @rule(is_drained=st.booleans(), then=st.none() | QUEUES)
    def close(self, is_drained, then):
        self.is_closed = True
        for queue in self.queues:
            queue.close()
        if is_drained:
            self.take(len(self.model.steps) + 1)
            assert [store.n_steps for store in self.stores] == [0, 0]
        if then:
            self.open(then)


@pytest.mark.parametrize(
    ("machine", "tiny", "examples"),
    [(Replay, True, 45), (Replay, False, 25), (Queueing, True, 15), (Queueing, False, 8)],
)
def test_the_store_agrees_with_a_list_of_steps(monkeypatch, request, machine, examples, tiny):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    gc.freeze()  # Or each collection goes through all that has been imported.
    request.addfinalizer(gc.unfreeze)
    if tiny:  # Then a few steps reach every boundary: of blocks, pages and journals.
        monkeypatch.setattr(blocks, "SMALLEST_BLOCK", 50)
        monkeypatch.setattr(priorities, "PAGE_BITS", 1)
        monkeypatch.setattr(table, "_SHORTEST_JOURNAL", 0)
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=50)
    )
