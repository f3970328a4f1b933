"""Writers, eviction, draws, annotations, saves and the queue, on both gathers, against a list."""

import copy
import gc
import itertools
import pickle
import shutil
import tempfile
import weakref
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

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
from rltask.samplers import Draw, Keys, Passes, Prioritized, Sampler, Uniform, Weighted
from rltask.store.columns import blocks, chunks, tier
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
# A queue's batch_size, length, max_steps and packed.
QUEUES = st.sampled_from(
    [
        (2, 3, 99, False),
        (1, 1, 99, False),
        (3, 2, 6, False),
        (1, 4, 9, False),
        (2, 4, 8, True),
        (1, 2, 2, True),
        (1, 6, 6, True),
        (3, 3, 99, True),
    ]
)
DRAWS = 1500
EVENLY = Weighted(lambda items: np.ones_like(items.counts))


class Slicing(NamedTuple):
    length: int
    starts: str
    stride: int | None
    min_length: int = 1
    burn_in: int = 0
    once: tuple = ()
    k: int = 1


SLICINGS = [
    Slicing(4, "inside", 2, burn_in=2, once=("extras",)),
    Slicing(3, "inside", 3, min_length=2, k=3),
    Slicing(2, "inside", 5, burn_in=1),
    Slicing(3, "any", None, burn_in=3, once=("actions", "returns"), k=2),
    Slicing(4, "any", 3, min_length=2),
    Slicing(1, "any", 2),
    Slicing(3, "fair", 1),
    Slicing(4, "fair", 2, burn_in=1, k=2),
    Slicing(5, "fair", 3, min_length=3, once=("observations",)),
]


class Every(Sampler):
    """Goes round all the items in order."""

    def draw(self, items, generator, n):
        pairs = [(i, j) for i, count in enumerate(items.counts) for j in range(count)]
        return Draw(*np.array(pairs)[np.arange(n) % len(pairs)].T)


RANDOM = [Every(), Uniform(), Uniform(newest=7), EVENLY, Prioritized(alpha=0.5, beta=1)]


def stack_of(k, fill="first"):
    return Stack(k, fill, fields=("observations", "actions"))


def assert_row(batch, i, wanted):
    """A mark or an extra is missing if no step has ever had one, and then counts as zero."""
    for path, own in wanted.items():
        name, _, key = path.partition("/")
        member = (getattr(batch, name) or {}).get(key) if key else getattr(batch, name)
        member = batch.mask if member is None and name == "step_discounts" else member
        found = 0 if member is None else member[i]
        assert np.all(abs(np.subtract(found, own, dtype=float)) < 1e-5), (path, found, own)


def is_zero(batch, i=...):
    return not any(leaf[i].any() for leaf in jax.tree_util.tree_leaves(batch))


class Writing(RuleBasedStateMachine):
    """The rules that write, annotate, save and load. Each acts on the model and on two stores."""

    TIERS = {"1": {}, "0": {}}  # noqa: RUF012  The further options of the store on each gather.

    def begin(self, model, **options):
        self.folder, self.saves, self.episodes = Path(tempfile.mkdtemp()), {}, 0
        self.model, self.keys = model, {}
        options |= {"gamma": GAMMA, "seed": 0}
        self.use(each_gather(lambda native: ReplayStore(**options, **self.TIERS[native])))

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
        options = {"epochs": epochs, "sampler": sampler, "stack": stack_of(k, fill)}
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

    def check_keys(self, batch, rows):
        """Each step has the key that it has always had, and nothing else has one."""
        for keys, steps in zip(batch.keys.tolist(), rows, strict=True):
            for key, step in zip(keys, steps, strict=True):
                if step and not step.is_final:
                    assert self.keys.setdefault(observation(step.episode, step.t), key) == key
                assert any(key) == bool(step and not step.is_final)

    def check_packed(self, batch, k):
        """Compares a packed batch with the model. Returns each row's segments, as their steps."""
        held, result, rows = self.model.by_observation(), [], []
        for values, mask, numbers in zip(
            batch.observations[..., -1].tolist(), batch.mask, batch.segments.tolist(), strict=True
        ):
            steps = [
                None if not number else held[value] if real else replay_model.after(held[value - 1])
                for value, real, number in zip(values, mask, numbers, strict=True)
            ]
            own = [
                steps[numbers.index(n) :][: numbers.count(n)] for n in range(1, max(numbers) + 1)
            ]
            assert [s for segment in own for s in segment] + [None] * numbers.count(0) == steps
            for a, b in (pair for segment in own for pair in itertools.pairwise(segment)):
                assert (b.piece, b.t, a.is_final) == (a.piece, a.t + 1, False)
            result.append(own)
            rows.append(steps)
        wanted = [replay_model.row_of(self.model, steps, k, "first") for steps in rows]
        assert_row(batch, ..., {path: [row[path] for row in wanted] for path in wanted[0]})
        assert (batch.first == (np.diff(batch.segments, prepend=0) > 0)).all()
        assert ((batch.weights > 0) == batch.first[:, 0]).all()
        self.check_keys(batch, rows)
        return result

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
        paths = {native: self.folder / f"{name}{native}.pkl" for native in "10"}
        self.use(each_gather(lambda native: ReplayStore.load(paths[native], **self.TIERS[native])))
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

    def next_of(self, key, make, has_items):
        """Returns the batch that both stores give, from streams that live on from earlier rules."""
        streams = self.streams[key] = self.streams.get(key) or list(map(make, self.stores))
        for stream in () if has_items else streams:
            with pytest.raises(rltask.NotEnoughData):
                next(stream)
        assert_same(*(batches := [next(s) if has_items else None for s in streams]))
        return batches[0]

    def check_sequences(self, slicing, batch, items):
        """Compares every row with the model's item that it is. Returns the numbers of those."""
        length, *_, burn_in, once, k = slicing
        number_of = {(own[0].episode, own[0].t, len(own)): i for i, own in enumerate(items)}
        real = np.flatnonzero(batch.weights)
        assert is_zero(batch, batch.weights == 0)
        episodes = batch.last_observations[real, -1] // 1000
        names = episodes, batch.step_numbers[real, burn_in], batch.mask[real, burn_in:].sum(1)
        drawn = [number_of[name] for name in zip(*(own.tolist() for own in names), strict=True)]
        wanted = [
            replay_model.sequence(self.model, own, length, k, "first", burn_in, once)
            for own in items
        ]
        assert_row(batch, real, {p: np.array([w[p] for w in wanted])[drawn] for p in wanted[0]})
        for i, row in dict(zip(drawn, real, strict=True)).items():
            keys = batch.keys[row : row + 1, burn_in:][:, : len(items[i])]
            self.check_keys(batch._replace(keys=keys), [items[i]])
        assert (batch.keys.any(axis=-1) == batch.mask).all()
        return [items[i] for i in drawn]

    @rule(slicing=st.sampled_from(SLICINGS), sampler=st.sampled_from([*RANDOM, Passes()]))
    def draw_sequences(self, slicing, sampler, draws=DRAWS):
        length, starts, stride, least, *_, k = slicing
        is_pass, by_priority = isinstance(sampler, Passes), isinstance(sampler, Prioritized)
        pieces = self.model.usable(k, None, getattr(sampler, "newest", None))
        if pieces is None or (by_priority and starts == "fair") or (is_pass and not stride):
            return
        items = []
        for steps in filter(None, pieces):
            is_open = self.model.endings[steps[0].piece] == "live" and not is_pass
            items += replay_model.windows(steps, is_open, length, starts, stride or 1, least)
        if by_priority:
            self.model.catch_up()
            items = [own for own in items if own[0].priority]
        options = slicing._asdict() | {"sampler": sampler, "stack": stack_of(k)}
        del options["k"]
        key, size = (
            (slicing, object() if is_pass else sampler),
            len(items) + 2 if is_pass else draws,
        )
        if not (batch := self.next_of(key, lambda s: s.slices(size, **options), items)):
            return
        drawn, named = self.check_sequences(slicing, batch, items), lambda s: (id(s[0]), len(s))
        if isinstance(sampler, Every | Passes):
            assert sorted(map(named, drawn[: len(items)])) == sorted(map(named, items))
        assert set(map(named, drawn)) == set(map(named, items))
        assert len(drawn) == (len(items) if is_pass else size)
        priorities = np.array([own[0].priority if by_priority else 1 for own in drawn])
        weights = (priorities.min() / priorities) ** 0.5
        np.testing.assert_allclose(batch.weights[: len(drawn)], weights, 1e-6)

    @rule(
        shape=st.sampled_from([(1, 1), (3, 2), (7, 1), (11, 3)]),
        whole=st.booleans(),
        final=st.booleans(),
        sampler=st.sampled_from([Uniform(), EVENLY, RANDOM[-1], Passes(), Passes(shuffle=False)]),
    )
    def draw_packed(self, shape, whole, final, sampler):
        (length, k), is_pass = shape, isinstance(sampler, Passes)
        pieces, by_priority = self.model.positions(k, final), isinstance(sampler, Prioritized)
        if pieces is None or (whole and by_priority):
            return
        if whole:
            ended = [own for own in pieces if self.model.endings[own[0].piece] != "live"]
            pieces = [own for own in ended if own[0].t == own[0].piece[1]]
        options = {"whole": whole, "include_final_state": final, "sampler": sampler}
        make = lambda s: s.packed(40 if is_pass else 8, length, stack=stack_of(k), **options)  # noqa: E731
        if whole and any(len(own) > length for own in pieces):
            for store in self.stores:
                with pytest.raises(rltask.Error, match="whole=True splits none"):
                    next(make(store))
            return
        if by_priority:
            self.model.catch_up()
        heads = [s for own in pieces for s in own if s.priority or not by_priority]
        key = shape, whole, final, object() if is_pass else sampler
        if not (batch := self.next_of(key, make, heads)):
            return
        rows = self.check_packed(batch, k)
        if is_pass:
            rows += [row for more in self.streams[key][0] for row in self.check_packed(more, k)]
            given = [s for row in rows for segment in row for s in segment]
            assert (len(given), [s for s in heads if s not in given]) == (len(heads), [])
            assert whole or len(list(filter(None, rows))) == -(-len(heads) // length)
        for row in filter(None, rows):
            assert row[0][0] in heads
            assert whole or is_pass or sum(map(len, row)) == length
            for i, own in enumerate(row):
                [piece] = (steps for steps in pieces if steps[0].piece == own[0].piece)
                assert own[0] == piece[0] or (i == 0 and not whole)
                assert own[-1] == piece[-1] or (i == len(row) - 1 and not whole)
        assert is_pass or all(rows)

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
        self.begin(Model(None, None, k - 1), stack=stack_of(k))

    def use(self, stores):
        super().use(stores)
        self.open(self.shape)

    @precondition(lambda self: self.is_closed)
    @rule(shape=QUEUES)
    def open(self, shape):
        self.shape, self.is_closed = shape, False
        n, length, most, packed = shape
        self.queues = [
            store.queue(n, length, max_steps=most, timeout=0, packed=packed)
            for store in self.stores
        ]

    def refusal(self, epoch):
        _, length, most, packed = self.shape
        if self.is_closed:
            return rltask.QueueClosed, "closed"
        is_full = sum(map(len, self.model.ready(length - packed))) >= most
        return (TimeoutError, "stayed full") if is_full else None

    @rule(times=st.integers(1, 4))
    def take(self, times):
        n, length, _, packed = self.shape
        for _ in range(times):
            if packed:
                self.take_packed(n, length)
                continue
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

    def take_packed(self, n, length):
        """It may wait only while all that is ready fits in a batch, so never while it is full."""
        slices = self.model.ready(length - 1, self.is_closed)
        native, refusal = None, StopIteration if self.is_closed else TimeoutError
        with suppress(refusal):
            native = next(self.queues[0])
        if native is None:
            assert sum(len(own) + 1 for own in slices) <= (not self.is_closed) * (n * length - 2)
            with pytest.raises(refusal):
                next(self.queues[1])
            return
        assert_same(native, next(self.queues[1]))
        rows = self.check_packed(native, self.k)
        assert all(len(own) > 1 and own[-1].is_final for row in rows for own in row)
        given = [step for row in rows for own in row for step in own[:-1]]
        taken = slices[: np.cumsum(list(map(len, slices))).searchsorted(len(given)) + 1]
        assert sorted(map(id, given)) == sorted(id(step) for own in taken for step in own)
        assert all(rows) or (self.is_closed and taken == slices)
        self.model.deliver(taken)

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
def test_the_store_agrees_with_a_list_of_steps(monkeypatch, machine, examples, tiny):
    if tiny:  # Then a few steps reach every boundary: of blocks, pages and journals.
        monkeypatch.setattr(blocks, "SMALLEST_BLOCK", 50)
        monkeypatch.setattr(priorities, "PAGE_BITS", 1)
        monkeypatch.setattr(table, "_SHORTEST_JOURNAL", 0)
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=50)
    )


@pytest.mark.parametrize(
    ("machine", "native", "examples"), [(Replay, "1", 6), (Replay, "0", 3), (Queueing, "1", 3)]
)
def test_so_does_a_compressed_store_on_disk(monkeypatch, tmp_path, machine, native, examples):
    """Its batches are also the other store's, bit for bit. Even single numbers are compressed."""
    fields = "observations", "actions", "dist_inputs", "extras"
    monkeypatch.setattr(tier.Tier, "compresses", lambda _, column: column.field in fields)
    monkeypatch.setattr(tier, "_PAYS", 0)
    monkeypatch.setattr(tier, "HOT_BYTES", 50)
    monkeypatch.setattr(chunks, "MOST_ROWS", 2)
    options = {"compression": "zstd", "directory": tmp_path}
    monkeypatch.setitem(Writing.TIERS, native, options)
    monkeypatch.setattr(blocks, "SMALLEST_BLOCK", 50)
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=50)
    )


@pytest.mark.parametrize("slicing", SLICINGS, ids=lambda own: "-".join(map(str, own[:3])))
def test_every_rule_has_the_items_of_its_definition_while_steps_come_and_go(slicing):
    """Each stream lives on, and eviction moves the first rows of open and of cut episodes."""
    machine, rng = Replay(), np.random.default_rng(SLICINGS.index(slicing))
    machine.start(keep=None, max_steps=13, stack=None)
    for turn in range(6):
        ending = ["live", "live", "terminated", "live", "truncated"][turn % 5]
        machine.step([0] * rng.integers(1, 7) + [1, turn % 2], turn // 4, ending)
        for sampler in [*RANDOM[turn % 2 : -1 : 2], RANDOM[-1], Passes()]:
            machine.draw_sequences(slicing, sampler, 350)
        machine.check_every_step()
        machine.model.catch_up()
        for value, step in machine.model.by_observation().items():
            if rng.random() < 0.5:
                step.priority = rng.choice([0, 0.5, 2, 4])
                for store in machine.stores:
                    store.update_priorities(np.uint32(machine.keys[value]), step.priority)
    machine.teardown()


@pytest.mark.parametrize("sampler", [Uniform(), EVENLY, RANDOM[-1], Passes()], ids=repr)
def test_packed_rows_are_trajectories_end_to_end_while_steps_come_and_go(sampler):
    machine, rng = Replay(), np.random.default_rng(0)
    machine.start(keep=None, max_steps=17, stack=None)
    for turn in range(5):
        machine.step([0] * rng.integers(1, 5) + [1, 1], turn // 4, ["live", "terminated"][turn % 2])
        machine.add(rng.integers(1, 4), turn // 4, "truncated")
        for whole, final in itertools.product([False, True], repeat=2):
            machine.draw_packed([(11, 3), (7, 1)][whole == final], whole, final, sampler)
    machine.teardown()
