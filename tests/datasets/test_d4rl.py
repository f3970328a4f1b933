import re

import h5py
import numpy as np
import pytest

import rltask
from rltask import ReplayStore
from rltask.cli import main
from rltask.datasets import from_d4rl
from tests.helpers import assert_same, contents


def flat(**changes):
    """Three episodes: one terminates, one times out, and the data ends within the last."""
    seen = np.float32([10, 11, 20, 21, 22, 30, 31])
    data = {"observations": seen, "actions": seen.astype(int), "rewards": seen / 2}
    data |= {"terminals": seen == 11, "timeouts": 1.0 * (seen == 22), "next_observations": seen + 1}
    return {name: value for name, value in (data | changes).items() if value is not None}


def told(store):
    held = store.trajectories()
    assert all(t.terminated != t.truncated for t in held)
    assert all((t.to_np().actions == 2 * t.to_np().rewards).all() for t in held)
    return [(t.to_np().observations.tolist(), t.terminated) for t in held]


@pytest.mark.parametrize("changes", [{}, {"timeouts": None}])
def test_with_next_observations_every_step_is_kept_and_a_jump_ends_an_episode(changes):
    expected = [([10, 11, 12], True), ([20, 21, 22, 23], False), ([30, 31, 32], False)]
    assert told(from_d4rl(flat(**changes))) == expected


def test_without_them_only_a_terminal_last_step_is_kept():
    expected = [([10, 11, 11], True), ([20, 21, 22], False), ([30, 31], False)]
    assert told(from_d4rl(flat(next_observations=None))) == expected


def test_files_of_both_kinds_convert_with_their_other_columns(tmp_path):
    data = flat() | {"infos/height": np.arange(7), "metadata/weights": np.zeros(7)}
    np.savez(tmp_path / "a.npz", **data)
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.update(data | {"author": "text"})
    for name in ("npz", "hdf5"):
        assert main(["convert", str(tmp_path / f"a.{name}"), str(tmp_path / name)]) == 0
        store = ReplayStore.load(tmp_path / name / "task.pkl")
        assert_same(contents(store), contents(from_d4rl(flat())))
        assert_same(store.trajectories()[1].extras, {"infos": {"height": np.arange(2, 5)}})


@pytest.mark.parametrize("name", ["A.NPZ", "A.H5", "a.hdf", "a"])
def test_a_file_is_known_by_what_it_holds(name, tmp_path, capsys):
    data = flat(timeouts=None, next_observations=None, terminals=np.zeros(7))
    with open(tmp_path / name, "w+b") as file:
        if name == "A.NPZ":
            np.savez_compressed(file, **data)
        else:
            with h5py.File(file, "w") as opened:
                opened.update(data)
    old, new = str(tmp_path / name), str(tmp_path / "b.pkl")
    assert main(["convert", old, new, "--max-episode-steps=5"]) == 0
    assert told(ReplayStore.load(new)) == [([10, 11, 20, 21, 22], False), ([30, 31], False)]
    assert main(["inspect", old]) == main(["convert", new, old + "2", "--max-episode-steps=5"]) == 1
    assert re.search("rltask convert.*\n.*only for an OLD of flat", capsys.readouterr().err)


def test_arrays_are_read_as_they_were_saved(tmp_path):
    seen = {"grid": np.arange(2500 * 6, dtype=">i4").reshape(2, 3, -1).T}
    data = {"observations/grid": seen["grid"], "timeouts": np.zeros(2500)}
    data |= dict.fromkeys(["actions", "rewards", "terminals"], np.arange(2500) == 2499)
    words = [f"é{t}" for t in range(2500)]
    np.savez_compressed(tmp_path / "a.npz", **data, **{"observations/say": words})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["observations/say"] = words
        for name, value in data.items():
            file.create_dataset(name, data=value, chunks=(1, *value.shape[1:]))
    for name in ("a.npz", "a.h5"):
        held = from_d4rl(tmp_path / name).trajectories()[0].to_np().observations
        assert (held["grid"][:-1] == seen["grid"]).all()
        assert list(held["say"][:-1]) == words


@pytest.mark.parametrize("link", [h5py.SoftLink, None])
def test_an_entry_that_is_a_link_within_the_file_is_read(link, tmp_path):
    data = flat(next_observations=None)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = data.pop("timeouts")
        file.update(data | {"timeouts": link("/a") if link else file["a"]})
    assert told(from_d4rl(tmp_path / "a.h5")) == told(from_d4rl(flat(next_observations=None)))


@pytest.mark.parametrize("way", ["link", "virtual", "external"])
def test_an_entry_that_lies_in_another_file_is_refused(way, tmp_path):
    other = str(tmp_path / "other")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(flat(timeouts=None))
        if way == "link":
            file["timeouts"] = h5py.ExternalLink(other, "x")
        elif way == "virtual":
            layout = h5py.VirtualLayout((7,), "u1")
            layout[:] = h5py.VirtualSource(other, "x", (7,))
            file.create_virtual_dataset("timeouts", layout)
        else:
            file.create_dataset("timeouts", (7,), "u1", external=[(other, 0, 7)])
    with pytest.raises(rltask.Error, match="'timeouts' lies in another file"):
        from_d4rl(tmp_path / "a.h5")


@pytest.mark.parametrize("group", ["observations_0", "data/demo_0/obs", "episode_0/observations"])
def test_a_file_with_entries_for_each_episode_is_named(group):
    with pytest.raises(rltask.Error, match="entries for each episode"):
        from_d4rl({group: [1, 2]})


@pytest.mark.parametrize("more", [{"a": {"x": [1] * 7, "seed": 3}}, {"a/x": [1] * 7, "a/y": [1]}])
def test_other_entries_of_the_same_length_become_extras_unless_declined(more):
    assert_same(from_d4rl(flat() | more).trajectories()[0].extras, {"a": {"x": np.ones(2, int)}})
    assert from_d4rl(flat() | more, infos=False).trajectories()[0].extras is None


@pytest.mark.parametrize(
    "arguments", ["convert a.pkl b.npz", "inspect b.npz", "verify minari:a-v0"]
)
def test_a_data_set_is_not_taken_for_a_save(arguments, capsys):
    assert main(arguments.split()) == 1
    assert f"{arguments.split()[-1]!r}, but" in capsys.readouterr().err


def test_a_row_that_gives_only_a_final_observation_may_have_nan_for_the_rest():
    data = flat(next_observations=None)
    holed = {
        name: np.where(data["timeouts"], np.nan, data[name]) for name in ("actions", "rewards")
    }
    assert told(from_d4rl(data | holed)) == told(from_d4rl(data))


def test_a_file_that_needs_unpickling_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", **flat(), more=np.array([print], object))
    with pytest.raises(rltask.Error, match="a.npz cannot be read"):
        from_d4rl(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"terminals": None}, r"lacks \['terminals'\]"),
        ({"actions": [1, 2]}, r"actions has shape \(2,\), but there are 7"),
        ({"timeouts": [2] * 7}, "only 0 and 1"),
        ({"terminals": [np.nan] * 7}, "only 0 and 1"),
        ({"terminals": {"a": [0] * 7, "b": [1] * 7}}, "terminals has shape"),
        ({"rewards": {"a": [0] * 7, "b": [1] * 7}}, "rewards is .* not numeric"),
        ({"rewards": np.zeros((7, 2))}, "one to a row"),
        ({"rewards": [np.nan] * 7}, "NaN"),
        ({"observations": [0, 1, np.nan, 3, 4, 5, 6]}, "observations is null or NaN at row 2"),
        ({"actions": [0, np.inf, 2, 3, 4, 5, 6]}, "actions is infinite at row 1"),
        ({"next_observations": np.zeros((7, 2))}, "next_observations has shape"),
        ({"next_observations": ["a"] * 7}, "next_observations is given text"),
    ],
)
def test_arrays_that_do_not_fit_are_named(changes, message):
    with pytest.raises(rltask.Error, match=message):
        from_d4rl(flat(**changes))
