import collections
import gzip
import json
import os
import pickle
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rltask
from rltask import ReplayStore, RLTask, compat
from rltask.cli import main
from tests.helpers import Counter, assert_same, contents, run_python

DATA = Path(__file__).parents[1] / "data/trax"
FOLDERS = sorted(folder.name for folder in DATA.iterdir())


def files_of(folder):
    return {
        path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.glob("*.pkl")
    }


@pytest.fixture
def saved(tmp_path):
    return Path(shutil.copytree(DATA / "t141_cartpole", tmp_path / "run")) / "trajectories.pkl"


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize("name", FOLDERS)
def test_a_task_loads_with_the_values_that_trax_held(name, is_converted, tmp_path):
    expected, folder = json.loads((DATA / name / "expected.json").read_text()), DATA / name
    if is_converted:
        assert main(["convert", str(folder), str(tmp_path / "new")]) == 0
        folder = tmp_path / "new"
    task, header = compat.RLTask("CartPole-v1"), expected["header"]
    task.init_from_file(folder / "trajectories.pkl")
    counters = task.n_interactions(), task.n_trajectories(), task.max_steps, task.gamma
    assert [*counters, list(task.trajectories)] == list(header.values())
    for epoch, listed in expected["epochs"].items():
        held = task.trajectories[int(epoch)], task.store.trajectories([int(epoch)])
        for wanted, ours, core in zip(listed, *held, strict=True):
            arrays = ours.to_np()
            assert (len(ours), ours.total_return) == (wanted["length"], wanted["total_return"])
            assert (arrays.action[:-1].tolist(), ours.done) == (wanted["actions"], True)
            assert arrays.return_[:-1].tolist() == np.float32(wanted["returns"]).tolist()
            assert arrays.observation.sum(dtype=float) == pytest.approx(wanted["observation_sum"])
            assert arrays.dist_inputs.sum() == pytest.approx(wanted["dist_inputs_sum"] or 0)
            assert core.truncated == (len(ours) - 1 == header["max_steps"]) != core.terminated


def test_loading_imports_neither_trax_nor_jax():
    code = "import sys, rltask; print(rltask.ReplayStore.load(sys.argv[1]).n_steps, *sys.modules)"
    steps, *modules = run_python(code, DATA / "t141_cartpole_agent_jax/trajectories.pkl").split()
    assert (steps, {"jax", "trax"} & set(modules)) == ("70", set())


@pytest.fixture
def trax(monkeypatch):
    """Classes that pickle under Trax's names, to write files that no fixture has."""
    module = types.ModuleType("trax.rl.task")
    module.EnvInfo = collections.namedtuple("EnvInfo", compat.EnvInfo._fields)
    module.TimeStepBatch = collections.namedtuple("TimeStepBatch", compat.TimeStepBatch._fields)
    module.Trajectory = type("Trajectory", (), {})
    for cls in (module.EnvInfo, module.TimeStepBatch, module.Trajectory):
        cls.__module__ = module.__name__
    for name in ("trax", "trax.rl", "trax.rl.task"):
        monkeypatch.setitem(sys.modules, name, module)

    def made(observations, done=True, masks=(1, 1), return_=None, **attributes):
        result, last = module.Trajectory(), len(observations) - 2
        result._timesteps = [
            module.TimeStepBatch(
                o, 0, 1, done and t == last, 1, None, module.EnvInfo(*masks), return_
            )
            for t, o in enumerate(observations[:-1])
        ]
        vars(result).update(_last_observation=observations[-1], **attributes)
        return result

    return made


def write(folder, epochs, protocol=5, **header):
    counts = {"n_interactions": 0, "n_trajectories": 0, "max_steps": 3, "gamma": 0.5}
    path = folder / "trajectories.pkl"
    path.write_bytes(pickle.dumps(counts | {"all_epochs": list(epochs)} | header))
    for epoch, listed in epochs.items():
        data = listed if isinstance(listed, bytes) else pickle.dumps(listed, protocol)
        (folder / f"trajectories_epoch{epoch}.pkl").write_bytes(gzip.compress(data, 1))
    return path


def test_unsorted_and_empty_epochs_lose_nothing(trax, tmp_path):
    path = write(tmp_path, {5: [trax([1, 2])], 6: [], 2: [trax([3, 4])]}, gamma=np.float32(0.5))
    assert ReplayStore.load(path).epochs == [2, 5]


def test_a_time_limit_is_guessed_over_the_pieces_of_an_episode(trax, tmp_path):
    pieces = {1: [trax([0, 1], False)], 2: [trax([1, 2, 3]), trax([0, 1], False), trax([5, 6, 7])]}
    path, task = write(tmp_path, pieces | {3: [trax(range(6))]}), RLTask(Counter(), time_limit=5)
    task.init_from_file(path)
    endings = [t.terminated + 2 * t.truncated for t in task.store.trajectories()]
    assert endings == [0, 2, 0, 1, 2]
    assert ReplayStore.load(path).trajectories([3])[0].terminated


def test_missing_or_integer_returns_are_calculated_with_the_masks(trax, tmp_path):
    listed = [trax([0, 1, 2]), trax([0, 1, 2], return_=np.int64(1)), trax([0, 1, 2], masks=(0, 0))]
    write(tmp_path, {0: listed})
    held = [t.to_np(0) for t in compat.RLTask(Counter(), tmp_path, 0.5).trajectories[0]]
    assert [t.return_.tolist() for t in held] == [[1.5, 1], [1.5, 1], [2, 1]]
    assert [t.env_info.control_mask.tolist() for t in held] == [[1, 1], [1, 1], [0, 0]]


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_nested_observations_of_any_layout_keep_their_values(trax, tmp_path, protocol):
    grid = np.arange(6, dtype=">i2").reshape(2, 3)
    nested = collections.OrderedDict(b=(grid.T, grid[:, ::2], np.float16(2)), a="text")
    [loaded] = ReplayStore.load(write(tmp_path, {0: [trax([nested] * 2)]}, protocol)).trajectories()
    expected = (np.int16(grid.T), np.int16(grid[:, ::2]), np.float16(2))
    assert_same(loaded.last_observation, collections.OrderedDict(b=expected, a="text"))


def test_a_cached_converter_is_neither_imported_nor_an_error(trax, tmp_path):
    data = pickle.dumps([trax([0, 1], _cached_to_np_args=(1, json.dumps))], 3)
    assert ReplayStore.load(write(tmp_path, {0: data.replace(b"json", b"gone")})).n_steps == 1


class Calling:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("place", ["header", "epoch", "observation", "cache", "attribute"])
@pytest.mark.parametrize(
    ("call", "name"),
    [((os.mkdir, ("made",)), r"\w+.mkdir"), ((getattr, ("", "upper")), "builtins.getattr")],
)
def test_any_other_name_is_refused_by_name(trax, tmp_path, monkeypatch, place, call, name):
    monkeypatch.chdir(tmp_path)
    evil, task = Calling(*call), RLTask(Counter())
    listed = {
        "epoch": evil,
        "observation": [trax([evil, 1])],
        "cache": [trax([0, 1], _cached_to_np_args=(1, evil))],
        "attribute": [trax([0, 1], other=evil)],
    }.get(place, [])
    path = write(tmp_path, {0: listed}, **{"gamma": evil} if place == "header" else {})
    with pytest.raises(rltask.Error, match=f"names '{name}', which is refused"):
        task.init_from_file(path)
    assert (Path("made").exists(), task.store.n_steps) == (False, 3)


def test_a_name_that_is_not_called_is_refused_too(trax, tmp_path):
    with pytest.raises(rltask.Error, match="json.dumps"):
        ReplayStore.load(write(tmp_path, {0: [trax([0, 1], other=json.dumps)]}))


def doubled(depth):
    nested = 0
    for _ in range(depth):
        nested = (nested, nested)
    return nested


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x80\x05\x8e" + (2**40).to_bytes(8, "little"), "limit of 1,000,000 bytes"),
        (b"\x80\x05\x96" + (2**40).to_bytes(8, "little"), "limit of"),
        (b"\x80\x05" + b"N0" * 10**6, "limit of"),
        (b"\x80\x05Nr\xff\xff\xff\xff.", "no list"),
        (pickle.dumps({doubled(9): 0}), "keys"),
        (pickle.dumps({1}), "opcode"),
        (bytes(10**7), "opcode"),
        (lambda trax: [trax([doubled(31), 0])], "limit of"),
        (lambda trax: [trax([np.zeros(10**4)] * 99)], "limit of"),
        (lambda trax: [trax([np.array([None]), 0])], "not numeric"),
        (lambda trax: [trax([Calling(np.ndarray, ((1,), "O", bytes(8))), 0])], "not a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_would_exhaust_memory_is_refused(trax, tmp_path, monkeypatch, data, message):
    monkeypatch.setenv("RLTASK_TRAX_MAX_BYTES", "1000000")
    with pytest.raises(rltask.Error, match=f"trajectories_epoch0.pkl.*{message}"):
        ReplayStore.load(write(tmp_path, {0: data(trax) if callable(data) else data}))


@settings(max_examples=150)
@given(st.sampled_from(FOLDERS), st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255))))
def test_a_changed_pickle_loads_or_is_reported_by_name(tmp_path_factory, name, changes):
    data = bytearray(gzip.decompress((DATA / name / "trajectories_epoch1.pkl").read_bytes()))
    for place, value in changes[:3]:
        data[int(place * len(data))] = value
    try:
        outcome = ReplayStore.load(write(tmp_path_factory.mktemp("run"), {1: bytes(data)})).epochs
    except rltask.Error as error:
        outcome = str(error)
    assert outcome in ([], [1]) or "trajectories_epoch1.pkl" in outcome


@pytest.mark.parametrize(
    "damage", [lambda d: d[:-9], lambda d: d[:-6] + bytes([d[-6] ^ 1]) + d[-5:], None]
)
def test_a_damaged_or_missing_epoch_is_named_and_changes_nothing(saved, damage):
    part, task = saved.with_name("trajectories_epoch2.pkl"), RLTask(Counter())
    part.write_bytes(damage(part.read_bytes())) if damage else part.unlink()
    with pytest.raises(OSError, match="trajectories_epoch2.pkl is (damaged|missing)"):
        task.init_from_file(saved)
    assert (task.store.n_steps, task.max_steps) == (3, None)
    with pytest.raises(rltask.Error, match="Give its trajectories.pkl"):
        task.init_from_file(saved.with_name("trajectories_epoch1.pkl"))


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_save_over_traxs_leaves_one_of_the_two_whole_wherever_it_stops(saved, call):
    task = RLTask("CartPole-v1", n_replay_epochs=2)
    task.init_from_file(saved)
    before, old = files_of(saved.parent), contents(task.store)
    task.collect_trajectories(lambda _: (0, np.float32([0, 0])), 1, 3)
    real, kept = getattr(os, call), []

    def noting(*arguments):  # A kill would leave the folder as it is now.
        kept.append(shutil.copytree(saved.parent, saved.parents[1] / str(len(kept))))
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, call, noting)
        task.save_to_file(saved)
    loaded = [ReplayStore.load(Path(folder) / saved.name) for folder in [*kept, saved.parent]]
    for store in loaded:
        assert_same(contents(store), old if 0 in store.epochs else contents(task.store))
    assert (loaded[0].epochs, loaded[-1].epochs) == ([0, 1, 2], [2, 3])
    assert before.items() - files_of(saved.parent).items() == {(saved.name, before[saved.name])}


@pytest.mark.parametrize("new", [".", "trajectories.pkl", "trajectories_epoch1.pkl", "link"])
def test_convert_never_touches_the_original(saved, capsys, monkeypatch, new):
    monkeypatch.chdir(saved.parent)
    Path("link").symlink_to(saved)
    before = files_of(saved.parent)
    assert main(["convert", str(saved), new]) == 1
    assert "is there already" in capsys.readouterr().err
    assert main(["convert", ".", "new.pkl"]) == 0
    assert capsys.readouterr().out == "Wrote 93 steps in 6 trajectories and 3 epochs to new.pkl.\n"
    assert before.items() <= files_of(saved.parent).items()
    assert_same(contents(ReplayStore.load("new.pkl")), contents(ReplayStore.load(saved)))


def test_a_folder_of_traxs_serves_inspect_and_initial_trajectories(saved, capsys):
    assert main(["inspect", str(saved.parent)]) == 0
    assert capsys.readouterr().out.startswith("93 steps in 6 trajectories and 3 epochs")
    assert RLTask(Counter(), saved.parent).n_trajectories([0]) == 6
    with pytest.raises(OSError, match="Name a file: .*trajectories.pkl"):
        RLTask(Counter()).init_from_file(saved.parent)
    with pytest.raises(ValueError, match="initial_trajectories='20', but there is no such path"):
        RLTask(Counter(), "20")


def test_a_converted_save_gives_a_task_the_endings_that_the_original_does(trax, tmp_path):
    path = write(tmp_path, {1: [trax(np.zeros((n, 3))) for n in (201, 8)]}, max_steps=None)
    new = tmp_path / "new.pkl"
    assert main(["convert", str(path), str(new)]) == 0
    ReplayStore.load(new).save(new)
    for source in (path, new):
        (task := RLTask("Pendulum-v1", [])).init_from_file(source)
        task.save_to_file(source)
        for store in (task.store, RLTask("Pendulum-v1", source).store, ReplayStore.load(source)):
            assert [t.truncated for t in store.trajectories()] == [True, False]


def test_convert_takes_the_time_limit_from_env_and_needs_that_for_minari(trax, tmp_path, capsys):
    path = write(tmp_path, {1: [trax(np.zeros((201, 3)))]}, max_steps=None)
    assert main(["convert", str(path), str(tmp_path / "new.pkl"), "--env", "Pendulum-v1"]) == 0
    assert ReplayStore.load(tmp_path / "new.pkl").trajectories()[0].truncated
    assert main(["convert", str(path), "minari:pendulum/trax-v0"]) == 1
    assert "--env" in capsys.readouterr().err


def test_inspect_sums_the_pieces_of_an_episode(trax, tmp_path, capsys):
    path = write(tmp_path, {1: [trax([0, 1, 2], False), trax([2, 3])]})
    assert main(["inspect", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["epochs"][0]["mean_return"] == 3
