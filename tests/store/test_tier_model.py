"""Stores with `compression` or a `directory`, on wide rows, against a store with neither."""

import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import rltask
from rltask import ReplayStore, Stack, Trajectory
from rltask.checkpoint import mapping
from rltask.samplers import Passes, Prioritized
from rltask.store.columns import tier, unpacking
from tests.helpers import assert_same

EPOCHS = st.sampled_from([None, None, 0, 1, 2])
VIEWS = [
    lambda s: s.transitions(24, n_step=3, next_step=True, stack=Stack(4, "zeros")),
    lambda s: s.transitions(8, n_step=40, sampler=Prioritized()),
    lambda s: s.transitions(8, fields=["rewards", "observations/number"]),
    lambda s: s.slices(6, 20, burn_in=3, starts="fair", once=["extras"]),
    lambda s: s.slices(6, 35, once=["observations"], fields=["observations", "returns"]),
    lambda s: s.slices(50, 9, sampler=Passes(), stack=1),
    lambda s: s.packed(3, 50, include_final_state=True),
]


class Twins(RuleBasedStateMachine):
    """Each rule acts on both. A frame spells out its number, and episodes last about 25 steps."""

    n = 1  # Environments.

    @initialize(
        options=st.sampled_from([("zstd", False), ("zstd", False), (None, True), ("zstd", True)]),
        cap=st.sampled_from([None, 40]),
        keep=st.sampled_from([None, None, 2]),
    )
    def start(self, options, cap, keep):
        self.folder, self.rng = Path(tempfile.mkdtemp()), np.random.default_rng(0)
        self.options = {"compression": options[0], "directory": self.folder if options[1] else None}
        self.count, self.is_wider, self.has_goal = 0, False, True
        limits = {"max_replay_steps": cap and cap * max(self.n, 4), "n_replay_epochs": keep}
        self.use([ReplayStore(seed=0, stack=2, **limits, **own) for own in ({}, self.options)])
        self.roll_out(30, None)

    def use(self, stores):
        self.stores, self.writers = stores, [s.writer(self.n, name="actors") for s in stores]
        self.read = []
        if not getattr(self, "is_reset", False):
            self.is_reset, first = True, self.observations(self.n)
            self.both(lambda w: w.reset(first), self.writers)

    def teardown(self):
        if hasattr(self, "folder"):
            self.compare_all(*(store.trajectories() for store in self.stores))
            for lists in self.read:
                self.compare_all(*lists)
            shutil.rmtree(self.folder)

    def compare_all(self, plain, other):
        step = len(plain) // 5 + 1
        assert_same(*([t.to_np() for t in own[::step]] for own in (plain, other)))

    def both(self, call, owners=None):
        results = []
        for owner in owners or self.stores:
            try:
                results.append(call(owner))
            except (rltask.NotEnoughData, rltask.errors.InvalidArgument) as error:
                results.append(type(error).__name__)
        assert_same(*results)
        return results[0]

    def observations(self, *lead):
        numbers = self.count + np.arange(np.prod(lead)).reshape(lead)
        self.count += numbers.size
        frames = (numbers[..., None] >> np.arange(10)).astype(np.int8).repeat(30, -1)
        return {
            "frame": frames * np.int16(3) if self.is_wider else frames,
            "goal": frames[..., ::-1] if self.has_goal else None,
            "noise": self.rng.integers(256, size=(*lead, 256), dtype=np.uint8),
            "number": numbers,
            "text": (numbers % 7).astype(str),
        }

    def step_of(self, *lead):
        state = self.rng.integers(3, size=(*lead, 1)).repeat(64, -1).astype(np.float32)
        actions = self.rng.integers(999 if self.is_wider else 9, size=lead)
        return actions.astype(np.int16 if self.is_wider else np.int8), {"state": state}

    def write(self, method, lead, epoch):
        (actions, extras), rewards = self.step_of(*lead), self.rng.normal(size=lead)
        values = actions, rewards, self.observations(*lead)
        given = {"terminated": self.rng.random(lead) < 0.04, "mask": self.rng.random(lead) < 0.95}
        given |= {"reset_observation": self.observations(*lead), "extras": extras, "epoch": epoch}
        self.both(lambda w: getattr(w, method)(*values, **given), self.writers)

    @rule(times=st.sampled_from([3, 17, 40]), epoch=EPOCHS)
    def roll_out(self, times, epoch):
        self.write("rollout", (times, self.n), epoch)

    @rule(times=st.sampled_from([2, 18]), epoch=EPOCHS)
    def step(self, times, epoch):
        for _ in range(times):
            self.write("step", (self.n,), epoch)

    @rule(steps=st.sampled_from([1, 30, 150]), epoch=EPOCHS)
    def add(self, steps, epoch):
        (actions, extras), seen = self.step_of(steps), self.observations(steps + 1)
        episode = Trajectory.from_arrays(seen, actions, np.ones(steps), extras=extras)
        self.both(lambda s: s.add(episode, epoch))

    @rule(change=st.sampled_from(["is_wider", "has_goal"]))
    def change_the_schema(self, change):
        setattr(self, change, not getattr(self, change))
        self.step(2, None)

    @rule(epoch=st.integers(0, 2))
    def remove(self, epoch):
        self.both(lambda s: s.remove_epoch(epoch))

    @rule()
    def draw(self):
        for view in VIEWS:
            self.both(lambda s, view=view: next(view(s), None))

    @precondition(lambda self: self.stores[0].n_steps > 50)
    @rule(name=st.sampled_from(["state", "value"]), is_read=st.booleans())
    def read_and_annotate(self, name, is_read):
        keys = self.both(lambda s: next(s.slices(9, 1, fields=["mask"])).keys)
        self.read += [[store.trajectories() for store in self.stores]] * is_read
        values = self.rng.normal(size=(9, 1, 64)).astype(np.float32)
        self.both(lambda s: s.annotate(keys, **{name: values}))
        self.both(lambda s: s.read(keys, np.arange(-20, 20, 5), fill="edge"))

    @rule(then=st.sampled_from(["go on", "load", "map", "swap", "pickle"]))
    def save(self, then):
        paths = [self.folder / "plain.pkl", self.folder / "other.pkl"]
        for store, path in zip(self.stores, paths, strict=True):
            store.save(path, overwrite=True)
        if then == "pickle":
            self.use([pickle.loads(pickle.dumps(store)) for store in self.stores])
        elif then == "swap":
            plain = ReplayStore.load(paths[1], compression=False)
            self.use([plain, ReplayStore.load(paths[0], **self.options)])
        elif then != "go on":
            options = {"mmap": then == "map", "directory": self.options["directory"]}
            self.use([ReplayStore.load(paths[0]), ReplayStore.load(paths[1], **options)])
        assert self.stores[1].compression == self.options["compression"]
        self.draw()


@pytest.mark.parametrize(("n_envs", "hot_bytes"), [(1, 4 << 10), (3, 8 << 10), (64, 256 << 10)])
def test_batches_are_those_of_a_plain_store_bit_for_bit(monkeypatch, n_envs, hot_bytes):
    monkeypatch.setattr(Twins, "n", n_envs)
    monkeypatch.setattr(tier, "HOT_BYTES", hot_bytes)
    monkeypatch.setattr(unpacking, "_SHARED_FROM", hot_bytes)
    monkeypatch.setattr(unpacking, "_AT_ONCE", 8 * hot_bytes)
    monkeypatch.setattr(mapping, "MAPPED_FROM", hot_bytes)
    options = settings(max_examples=3, stateful_step_count=14)
    run_state_machine_as_test(Twins, settings=options)
