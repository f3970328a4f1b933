"""A task on each gather, against a dict of lists, through any sequence of changes."""

import contextlib
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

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
from rltask.store.columns import blocks
from tests.helpers import assert_same, distinct, episode, numbers, task_of

EPOCHS = st.integers(0, 6)
CHOICES = st.sampled_from([None, (-1,), (-1, -2), (-1, -3), (0, 2), (1, 2, 3, -1)])
SPECS = st.lists(
    st.tuples(
        st.integers(0, 6),
        st.sampled_from(["terminated", "truncated", None]),
        st.sampled_from([None, None, 1, 0.5]),  # A field that appears, and then widens.
    ),
    max_size=3,
)


class Episode(NamedTuple):
    number: int
    steps: int
    ending: str | None
    dist_input: float | None

    def build(self):
        dist_inputs = self.dist_input and np.full(self.steps, self.dist_input)
        ending = {self.ending: True} if self.ending else {}
        return episode(self.number, self.steps, dist_inputs=dist_inputs, **ending)

    def starts(self, length, final, least):
        usable = self.steps + final
        return range(max(1, usable - (length or usable) + 1) if usable >= least else 0)

    def row(self, start, length, final, width):
        """Returns one slice's observations, actions, dist_inputs, rewards, returns and mask."""
        times = range(start, min(self.steps + final, start + (length or 99)))
        steps = [t for t in times if t < self.steps]
        fields = [
            [100 * self.number + t for t in times],
            [100 * self.number + t for t in steps],
            [self.dist_input or 0 for _ in steps],
            [1 for _ in steps],
            [sum(0.5**k for k in range(self.steps - t)) for t in steps],
            [1 for _ in steps],
        ]
        return [field + [0] * (width - len(field)) for field in fields]


class Machine(RuleBasedStateMachine):
    @initialize(keep=st.sampled_from([None, 2, 4]), convert=st.booleans())
    def start(self, keep, convert):
        self.folder = Path(tempfile.mkdtemp())
        self.keep, self.model, self.saves, self.made = keep, {}, {}, {}
        self.tasks, self.streams, self.keys = [], {}, {}
        for native in "10":
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("RLTASK_NATIVE", native)
                self.tasks.append(task_of([], gamma=0.5, n_replay_epochs=keep))
        if convert:  # On one side only, and to no effect, so the batches must still agree.
            self.tasks[0].timestep_to_np = lambda s: (s[0], s[1], s[3], s[2], s[4])

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    @rule(epoch=EPOCHS, specs=SPECS, replace=st.sampled_from([False, False, True]))
    def write(self, epoch, specs, replace):
        new = [Episode(len(self.made) + i + 1, *spec) for i, spec in enumerate(specs)]
        self.made |= {e.number: e for e in new}
        has_passed = self.keep and epoch <= max(self.model, default=0) - self.keep
        is_refused = has_passed and epoch not in self.model and (new or replace)
        for task in self.tasks:
            with pytest.raises(rltask.Error) if is_refused else contextlib.nullcontext():
                if replace:
                    task.trajectories[epoch] = [e.build() for e in new]
                else:
                    task.store.add([e.build() for e in new], epoch)
        if (new or replace) and not is_refused:
            self.model[epoch] = new if replace else self.model.get(epoch, []) + new
            oldest = epoch - self.keep + 1 if self.keep else 0
            self.model = {e: held for e, held in self.model.items() if e >= oldest}

    @rule(epoch=EPOCHS)
    def remove(self, epoch):
        self.model.pop(epoch, None)
        for task in self.tasks:
            task.remove_epoch(epoch)

    def chosen(self, epochs):
        ids = {
            e if e >= 0 else max(self.model, default=0) + 1 + e for e in epochs or ()
        } or self.model
        return [e for epoch in ids for e in self.model.get(epoch, [])]

    def draw(self, key, make, expected):
        """Draws from streams that live on from earlier rules. Returns None if nothing fits."""
        streams = self.streams.setdefault(key, [make(task) for task in self.tasks])
        if not expected:
            for stream in streams:
                with pytest.raises(rltask.NotEnoughData):
                    next(stream)
            return None
        native, fallback = map(next, streams)
        if self.tasks[0].timestep_to_np:  # Its cache knows only the steps held since a load.
            for name in ("actions", "dist_inputs", "rewards", "returns"):
                ours, theirs = getattr(native, name), getattr(fallback, name)
                assert np.all((0 if ours is None else ours) == (0 if theirs is None else theirs))
                native = native._replace(**{name: theirs})
        assert_same(native, fallback)
        return fallback

    @rule(
        epochs=CHOICES,
        shape=st.sampled_from([(None, False, 1), (None, True, 3), (1, True, 1), (3, False, 2)]),
        by_trajectory=st.booleans(),
    )
    def draw_batch(self, epochs, shape, by_trajectory):
        length, final, least = shape
        expected = {(e.number, t) for e in self.chosen(epochs) for t in e.starts(*shape)}
        options = (epochs, length, least, final, by_trajectory)
        batch = self.draw(options, lambda t: t.trajectory_batch_stream(3000, *options), expected)
        if batch is None:
            return
        zeros = np.zeros(batch.mask.shape)
        rows = np.stack([zeros if field is None else field for field in batch], axis=1)
        width = rows.shape[2]
        wanted = sorted(self.made[n].row(t, length, final, width) for n, t in expected)
        assert distinct(rows) == wanted

    @rule(epochs=CHOICES)
    def draw_slices(self, epochs):
        expected = [e for e in self.chosen(epochs) if e.steps]
        batch = self.draw(epochs, lambda t: t.store.slices(12, 2, epochs=epochs), expected)
        for i in range(0 if batch is None else 12):
            number, start = divmod(int(batch.observations[i, 0]), 100)
            made, steps = self.made[number], int(batch.mask[i].sum())
            assert made in expected
            assert batch.last_observations[i] == 100 * number + start + steps
            for ending in ("terminated", "truncated"):
                flags = [made.ending == ending and start + t + 1 == made.steps for t in range(2)]
                assert getattr(batch, ending)[i].tolist() == flags
            for t in range(steps):  # A key names one step, and a step has one key.
                key, step = tuple(batch.keys[i, t].tolist()), (number, start + t, "step")
                assert (self.keys.setdefault(key, step), self.keys.setdefault(step, key)) == (
                    step,
                    key,
                )

    @rule(name=st.sampled_from("ab"))
    def save(self, name):
        for i, task in enumerate(self.tasks):
            task.save_to_file(self.folder / f"{name}{i}.pkl")
        following = next(self.tasks[1].store.slices(8, 2)) if self.tasks[1].store.n_steps else None
        if following is not None:
            next(self.tasks[0].store.slices(8, 2))
        self.saves[name] = dict(self.model), dict(self.keys), following

    @precondition(lambda self: self.saves)
    @rule(data=st.data())
    def load(self, data):
        name = data.draw(st.sampled_from(sorted(self.saves)))
        model, keys, following = self.saves[name]
        self.model, self.keys = dict(model), dict(keys)
        for i, task in enumerate(self.tasks):
            task.init_from_file(self.folder / f"{name}{i}.pkl")
            if following is not None:
                assert_same(next(task.store.slices(8, 2)), following)

    @invariant()
    def holds_what_the_model_holds(self):
        for task in self.tasks:
            held = {epoch: numbers(view) for epoch, view in task.trajectories.items()}
            assert held == {epoch: [e.number for e in es] for epoch, es in self.model.items()}
            assert task.store.n_steps == sum(e.steps for e in self.chosen(()))


@pytest.mark.parametrize("block_bytes", [70, 64 << 10])  # The first splits most trajectories.
def test_the_store_agrees_with_a_dict_of_lists(monkeypatch, block_bytes):
    monkeypatch.setattr(blocks, "SMALLEST_BLOCK", block_bytes)
    run_state_machine_as_test(Machine, settings=settings(max_examples=60, stateful_step_count=40))
