"""Keeps the pickles of rltask 0.1.0 opening. They name modules and attributes that are gone.

Each such module is a stub with just the names that those pickles use. A private class of then
comes back as a bag of its state, which is turned into today's plain data.
"""

import sys
import types
from typing import Any

import numpy as np

from rltask import envs
from rltask.collection.stepper import Context
from rltask.episodes.stacks import Stack
from rltask.episodes.timestep import TimeStep
from rltask.episodes.trajectory import Trajectory, TrajectoryNp
from rltask.replay import ReplayStore
from rltask.samplers import Keys, Passes
from rltask.store import extents
from rltask.task import RLTask, player_of
from rltask.values import fields, nest, pickling, ragged
from rltask.values.pickling import Pickled, Plain, restore_unversioned
from rltask.views.batches import SliceBatch, TransitionBatch

_ENTRY = "row", "steps", "epoch", "flags", "id", "episode", "start", "floor", "fresh", "next"
_NO_DIST_INPUTS = 4  # A flag of an entry.


class _Bag:
    """Stands for any class. It keeps its constructor's arguments and its attributes."""

    def __new__(cls, *arguments: Any) -> Any:
        bag = super().__new__(cls)
        vars(bag)["arguments"] = arguments
        return bag


class _Engine:
    def __setstate__(self, state: Plain) -> None:
        gamma, stack, tape, entries, runs, *numbers, overwritten = state["storage"].arguments
        (schema, blocks), priorities = tape.arguments, state["priorities"]
        firsts, ends = extents.as_array([block.arguments[:2] for block in blocks]).T
        plain = {
            "gamma": gamma,
            "stack": stack,
            "fields": fields.to_nests(fields.marked(schema.fields)),
            "blocks": [_with_marks(block, schema.fields, entries) for block in blocks],
            "extents": extents.lines(firsts, ends - firsts, np.arange(len(blocks)), 0),
            "tier": None,
            "dtypes": None,
            "trajectories": dict(zip(_ENTRY, entries.T, strict=True)),
            "runs": dict(zip(("id", "row", "count", "seq"), runs.T, strict=True)),
            **dict(zip(("epochs", "lane_ends", "next_id", "clock"), numbers, strict=True)),
            **dict(zip(("n_replay_epochs", "max_replay_steps"), state["limits"], strict=True)),
            "overwritten": overwritten,
            "kept_epochs": (),
            "metadata": state["metadata"],
            "generator": (state["generator"],),
            "priorities": priorities
            and dict(zip(("pages", "values", "bound", "clock"), priorities.arguments, strict=True)),
            "task": None,
            "seed": None,
        }
        self.store, self.converter = ReplayStore.__new__(ReplayStore), state["converter"]
        pickling.restore(self.store, plain)


def _with_marks(block: Any, held: fields.Fields, entries: Any) -> Any:
    """Returns a block's columns with `fields.MARKS`. Only whole trajectories lacked dist_inputs."""
    first, end, columns = block.arguments
    marks = {name: np.ones(end - first, bool) for name in fields.MARKS if name in held}
    if "dist_inputs" in marks:
        for entry in entries[entries[:, _ENTRY.index("flags")] & _NO_DIST_INPUTS > 0].tolist():
            own = dict(zip(_ENTRY, entry, strict=True))
            start, stop = own["floor"] - first, own["row"] + own["steps"] - first
            marks["dist_inputs"][max(start, 0) : max(stop, 0)] = False
    return *columns, *marks.values()


@restore_unversioned.register
def _(blank: ReplayStore, state: Plain) -> None:
    vars(blank).update(vars(state.pop("_engine").store), **state)


@restore_unversioned.register
def _(blank: RLTask, state: Plain) -> None:
    old, engine, example = vars(state.pop("_player")), state.pop("_engine"), state.pop("example", 0)
    arguments = {
        "env": old["source"],
        **old["_options"]._asdict(),
        "n_envs": old["vector"].n,
        "max_steps": old["max_steps"],
        "time_limit": old["time_limit"],
        "num_stacked_frames": state.pop("_stack") or 1,
        "info_keys": old["_info_keys"],
    }
    plain = {
        **{name: state.pop(f"_{name}") for name in ("seed", "n_trajectories", "n_interactions")},
        "store": state.pop("_store"),
        "n_initial": state.pop("_initial_trajectories"),
        "has_foreign_steps": False,
        "arguments": arguments,
        "given": {},
        "generators": [(own.bit_generator.state,) for own in old["generators"]],
        "envs": envs.unadapted(old["environment"], old["vector"]),
        "example": example.store if example else None,
    }
    is_compat = type(blank).__module__.startswith("rltask.compat")
    converter = engine.converter and (engine.converter.function if is_compat else engine.converter)
    pickling.restore(blank, plain | {"timestep_to_np": converter}, state)


@restore_unversioned.register
def _(blank: Pickled, state: Any) -> None:
    """Trajectories and Ragged lists, and the two classes of `rltask.compat`."""
    if isinstance(state, tuple):  # Its slots.
        for name, value in state[1].items():
            is_fields = name in ("_fields", "_lead") and value
            setattr(blank, name, fields.marked(value) if is_fields else value)
    elif "_task" in state:
        del state["_engine"]
        vars(blank).update(state, _player=(player := player_of(state["_task"])), _core=player.core)
    else:
        vars(blank).update(_plain=state.pop("_core"), **state)


_GONE: dict[str, dict[str, Any]] = {
    "batches": {"SliceBatch": SliceBatch, "TransitionBatch": TransitionBatch},
    "fields": {"Field": fields.Field},
    "nest": {
        "Structure": nest.Structure,
        "Maker": nest.Maker,
        "from_plain": nest.from_plain,
        "_revive": nest.stand_in,
    },
    "player": {"Player": _Bag},
    "ragged": {name: vars(ragged)[name] for name in ("Ragged", "RaggedBatch", "PaddedRagged")},
    "samplers.listing": {"Keys": Keys, "Passes": Passes},
    "stacks": {"Stack": Stack},
    "stepper": {"Context": Context},
    "store.blocks": {"_unpickled": _Bag},
    "store.engine": {"Engine": _Engine},
    "store.priorities": {"Saved": _Bag},
    "store.schema": {"Schema": _Bag, "Column": _Bag},
    "store.snapshot": {"Snapshot": _Bag},
    "store.tape": {"Tape": _Bag},
    "store.writer": {"Writer": lambda engine, n_envs: engine.store.writer(n_envs)},
    "timestep": {"TimeStep": TimeStep},
    "trajectory": {"Trajectory": Trajectory, "TrajectoryNp": TrajectoryNp},
}


def install() -> None:
    """Puts the stubs where `pickle` looks for modules."""
    for path, names in _GONE.items():
        stub = types.ModuleType(f"rltask.{path}", "Only for the pickles of rltask 0.1.0.")
        vars(stub).update(names)
        sys.modules[stub.__name__] = stub
