"""Each operation is interrupted before each of its bytecodes in turn, by raising and by saving.

The bytecodes are all those that the calling thread runs in rltask's modules, as often as it runs
them. One is left out if it follows a bytecode of its line that has changed nothing but the frame,
since an interrupt there comes to the same as the one before.

No signal is handled in another thread. Whole means as just before or just after.
"""

import collections
import dis
import functools
import gc
import itertools
import linecache
import os
import pickle
import sys
import time
from types import CodeType
from typing import NamedTuple

import numpy as np
import pytest

from rltask import ReplayStore, Trajectory
from rltask.device import prefetch
from rltask.samplers import Passes, Prioritized

NUMBERS = np.arange(100, dtype=np.float32)
_IDLE = "LOAD_", "BUILD_", "POP_JUMP", "JUMP_", "PRECALL", "PUSH_NULL", "KW_NAMES", "EXTENDED_ARG"
IDLE = {code for name, code in dis.opmap.items() if name.startswith(_IDLE)}


class Bytecode(NamedTuple):
    call: int  # Which of the operation's calls it is in, counting from the first.
    turn: int  # How many of that call's bytecodes were visited before it.
    code: CodeType
    offset: int
    line: int

    def __repr__(self):
        return f"{self.code.co_qualname}, line {self.line}, offset {self.offset}"

    @property
    def is_unguardable(self):
        """No handler covers a `try` itself or a with block's exit, and no signal is taken there."""
        text = linecache.getline(self.code.co_filename, self.line or 0)
        return text.lstrip().startswith(("with ", "try:")) or not self.line


def trace(action, visit, only_call=None):
    """Runs an action, and visits each bytecode of all its calls, or of one, which is far faster."""
    calls = itertools.count()

    def enter(frame, *_):
        if not frame.f_globals["__name__"].startswith("rltask."):
            return None
        call, turns, idle_line = next(calls), itertools.count(), -1
        frame.f_trace_lines, frame.f_trace_opcodes = False, only_call in (None, call)

        def run(frame, event, _):
            nonlocal idle_line
            if event == "opcode":
                code, offset, line = frame.f_code, frame.f_lasti, frame.f_lineno
                if line != idle_line:
                    visit(Bytecode(call, next(turns), code, offset, line))
                idle_line = line if code.co_code[offset] in IDLE else -1
            return run

        return run if frame.f_trace_opcodes else None

    before = sys.gettrace()
    gc.disable()  # Or a finalizer's bytecodes could come among them.
    sys.settrace(enter)
    try:
        action()
    finally:
        sys.settrace(before)
        gc.enable()


def interrupt(action, bytecode, handler):
    """Calls the handler before one bytecode. Returns whether the action came that way."""
    came = []

    def visit(own):
        if own == bytecode:
            came.append(True)
            handler()

    try:
        trace(action, visit, bytecode.call)
    except KeyboardInterrupt:
        assert came
    return bool(came)


def ctrl_c():
    raise KeyboardInterrupt


def plain(batch):
    """Returns a batch as nested tuples, which can be compared and hashed."""
    if isinstance(batch, tuple | list | dict):
        return tuple(map(plain, batch.items() if isinstance(batch, dict) else batch))
    return (batch.shape, batch.tobytes()) if hasattr(batch, "shape") else batch


def described(copy):
    """Returns a store's steps, annotations, priorities and next draw. It uses up that draw."""
    if not copy.n_steps:
        return copy.epochs, plain(copy.metadata)
    slices = list(copy.slices(8, 4, sampler=Passes(shuffle=False), seed=0))
    drawn = next(copy.transitions(64, sampler=Prioritized(alpha=1, beta=1)))
    return plain((copy.epochs, copy.metadata, slices, drawn))


@functools.lru_cache(16)
def unpickled(data):
    return described(pickle.loads(data))


@functools.lru_cache(16)
def loaded(files, path):
    return described(ReplayStore.load(path))


def held(store):
    return unpickled(pickle.dumps(store))


def saved(path):
    """Equal files load alike, and reading them costs a tenth of a load."""
    names = sorted(name for name in os.listdir(path.parent) if name.endswith(".pkl"))
    return loaded(tuple((path.parent / name).read_bytes() for name in names), path)


def episode(first):
    values = NUMBERS[first : first + 3]
    return Trajectory.from_arrays(values, values[:2], values[:2], extras={"state": values[:2]})


@functools.cache
def pickled_start(**limits):
    """Returns two episodes in epochs 0 and 1, with priorities and annotations, and their keys."""
    store = ReplayStore(seed=0, **limits)
    store.add(episode(10), 0)
    store.add(episode(20), 1)
    [batch] = store.transitions(4, sampler=Passes(shuffle=False))
    store.update_priorities(batch.keys, [1, 2, 4, 3])
    store.annotate(batch.keys, value=NUMBERS[40:44])
    return pickle.dumps(store), batch.keys


class Scene:
    """A store in mid-run, on which a subclass's `act` is about to be called."""

    limits = (("max_replay_steps", 5), ("n_replay_epochs", 2))
    is_reusable = True  # Whether `state` shows all that `act` uses up.

    def __init__(self, folder):
        data, self.keys = pickled_start(**dict(self.limits))
        self.store, self.path = pickle.loads(data), folder / "store.pkl"
        self.stream = self.store.slices(6, 2, sampler=Prioritized(alpha=1, beta=1))
        self.prepare()

    def prepare(self):
        next(self.stream)

    def state(self):
        """A copy finishes a write that is half done, so it also asks the store itself."""
        return held(self.store), self.store.n_steps, tuple(self.store.epochs)

    def go_on(self):
        """Uses what was interrupted, and returns all that comes of that."""
        self.store.add(episode(60))
        return plain(next(self.stream))

    def close(self):
        pass


class Step(Scene):
    """The usual step, which evicts one."""

    epoch = None

    def prepare(self):
        self.writer = self.store.writer()
        self.writer.reset(NUMBERS[30])
        self.step(31, None)
        super().prepare()

    def step(self, t, epoch):
        self.writer.step(NUMBERS[t], 1.0, NUMBERS[t], extras={"state": NUMBERS[t]}, epoch=epoch)

    def act(self):
        self.step(32, self.epoch)

    def go_on(self):
        self.step(33, self.epoch)
        return plain(next(self.stream))


class StepThatCutsAndPrunes(Step):
    epoch = 2


class Add(Scene):
    """The usual trajectory, which evicts two steps."""

    epoch, new = None, episode(50)

    def prepare(self):
        self.store.add(episode(30))
        super().prepare()

    def act(self):
        self.store.add(self.new, self.epoch)


class AddThatPrunes(Scene):
    act, epoch, new = Add.act, 2, episode(50)


class Draw(Step):
    """The stream's index, the priorities and the returns must first catch up with a step."""

    def prepare(self):
        super().prepare()
        self.step(32, None)

    def act(self):
        next(self.stream)


class Annotate(Scene):
    """It overwrites an extra and an annotation, in columns that a reader still shares."""

    names = "state", "value"

    def prepare(self):
        self.store.annotate(self.keys[:1], value=NUMBERS[:1])
        self.reader = self.store.trajectories()
        super().prepare()

    def act(self):
        self.store.annotate(self.keys[1:], **dict.fromkeys(self.names, NUMBERS[1:4]))

    def go_on(self):
        self.store.annotate(self.keys[:2], value=NUMBERS[:2])
        return plain((next(self.stream), self.reader[1].extras))


class AnnotateANewName(Annotate):
    names = ("new",)


class Prefetch(Scene):
    """Taking a batch that is ready. A seed keeps the thread's draws out of the store's state."""

    is_reusable = False

    def prepare(self):
        self.batches = prefetch(self.source(), size=1)
        stage = self.batches._stage
        while not stage.ready or stage.has_news._rings.empty():
            time.sleep(1e-4)

    def source(self):
        return self.store.transitions(6, fields=[], seed=0)

    def act(self):
        next(self.batches)

    def go_on(self):
        return plain(np.asarray(next(self.batches).keys))

    def close(self):
        self.batches.close()


class PrefetchFromAQueue(Prefetch):
    limits = ()

    def source(self):
        return self.store.queue(1, 2, max_steps=9, timeout=20)


class Save(Scene):
    """The store has changed since its last save."""

    wait, numbers = True, itertools.count()

    def __init__(self, folder):
        (folder := folder / str(next(self.numbers))).mkdir()
        self.store, self.path, self.future = ReplayStore(seed=0), folder / "store.pkl", None
        self.store.add(Trajectory.from_arrays([1, 2], [3], [4]))
        self.store.save(self.path)
        self.store.add(Trajectory.from_arrays([5, 6], [7], [8]))

    def act(self):
        self.future = self.store.save(self.path, wait=self.wait)

    def finish(self):
        if self.future:
            self.future.result()

    def state(self):
        """The save may still be under way, so only its manifest can be read without a load."""
        self.finish()
        return super().state(), loaded(self.path.read_bytes(), self.path)

    def go_on(self):
        self.store.add(Trajectory.from_arrays([9, 10], [11], [12]))
        self.store.save(self.path)
        assert described(ReplayStore.load(self.path)) == held(self.store)


class SaveInTheBackground(Save):
    wait = False


def bytecodes_of(scene):
    found = []
    trace(scene.act, found.append)
    return found


def outcome(scene):
    """Returns a scene's state, and what comes of going on from there. That ends the scene."""
    result = scene.state(), scene.go_on()
    scene.close()
    return result


def is_cut_short(scene, bytecode):
    """Acts, with a Ctrl-C before the bytecode. Returns False if it went another way to its end."""
    came = interrupt(scene.act, bytecode, ctrl_c)
    if scene.store._core.is_held():
        assert bytecode.is_unguardable, f"A Ctrl-C before {bytecode} leaves the store locked."
        scene.store._core.lock.release()
    return came


def check_raising(make):
    """One scene takes every Ctrl-C until one leaves a mark. From then on each has its own."""
    before, bytecodes = outcome(make()), bytecodes_of(scene := make())
    after, scene, left = outcome(scene), make(), collections.deque(bytecodes)
    assert before != after
    while scene.is_reusable and len(left) > 1:
        if not is_cut_short(scene, left[0]) or scene.state() != before[0]:
            break
        left.popleft()
    assert outcome(scene) in (before, after), f"At or before {left[0]}"
    for bytecode in left:
        scene = make()
        assert is_cut_short(scene, bytecode), bytecode
        assert outcome(scene) in (before, after), bytecode
    return len(bytecodes)


def check_saving(make):
    """A save changes nothing in the store, so one run takes a save before every bytecode.

    A long run writes a save only where the store's pickle has changed since the last.
    """
    before, bytecodes = outcome(make()), bytecodes_of(scene := make())
    after, scene, found, last = outcome(scene), make(), set(), None

    def save(_):
        nonlocal last
        if (data := pickle.dumps(scene.store)) != last or len(bytecodes) < 350:
            last = data
            scene.store.save(scene.path, overwrite=True)
            found.update([saved(scene.path), unpickled(data)])

    trace(scene.act, save)
    assert found == {before[0][0], after[0][0]}
    assert outcome(scene) == after
    return len(bytecodes)


def check_saving_within_a_save(make):
    """The handler's save began later, so it is the one that stands."""
    store, path = (scene := make()).store, scene.path

    def save():
        store.metadata["by"] = "the handler"
        store.save(path)

    for _ in range(2):  # The first writes the new steps, and the rest go alike.
        store.metadata["by"] = "the program"
        bytecodes = bytecodes_of(scene)
        scene.finish()
    for bytecode in bytecodes:
        store.metadata["by"] = "the program"
        assert interrupt(scene.act, bytecode, save), bytecode
        scene.finish()
        assert saved(path) == held(store), bytecode
    scene.go_on()
    return len(bytecodes)


BOTH = [Step, StepThatCutsAndPrunes, Add, Draw, Annotate, Prefetch]
CASES = [(scene, check, "native") for scene in BOTH for check in (check_raising, check_saving)]
CASES += [
    (scene, check, "native")
    for scene in (Save, SaveInTheBackground)
    for check in (check_raising, check_saving_within_a_save)
]
# Raising takes a run for each bytecode, which would add over a minute for these.
LONG = [AddThatPrunes, AnnotateANewName, PrefetchFromAQueue]
CASES += [(scene, check_saving, "native") for scene in LONG] + [(Step, check_saving, "fallback")]


@pytest.mark.parametrize(("scene", "check", "gather"), CASES, indirect=["gather"])
def test_an_interrupt_at_any_bytecode_leaves_the_store_and_the_save_whole(
    scene, check, gather, tmp_path
):
    assert check(lambda: scene(tmp_path)) > 20
