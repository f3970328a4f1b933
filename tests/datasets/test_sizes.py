"""Each limit gives a short refusal, under a cap on memory and time."""

import io
import json
import os
import sys
import zipfile

import h5py
import numpy as np
import pytest

import rltask
from rltask.datasets import to_minari
from tests.helpers import episode, refusals_under_caps

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The caps are Linux's.")

NAMES = ("observations", "actions", "rewards", "terminals")
STEPS = dict.fromkeys(NAMES, np.zeros(2))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def assert_refused(reader, expected, setup="import h5py"):
    calls = [f"rltask.datasets.{reader}({name!r})" for name in expected]
    messages = refusals_under_caps(*calls, setup=setup, cwd=os.getcwd())
    for message, (name, part) in zip(messages, expected.items(), strict=True):
        assert part in message, name


def unwritten(name, rows, width=1, padding=0, fill=0, **options):
    """Writes an HDF5 file that declares its arrays, and holds none of their values."""
    with h5py.File(name, "w") as file:
        file.create_dataset("observations", (rows, width), "u1", **options)
        for key in NAMES[1:]:
            file.create_dataset(key, (rows,), "u1", fillvalue=fill)
        file.create_dataset("timeouts", (rows,), "u1")
        file["padding"] = np.zeros(padding, "u1")


def test_hdf5_files_that_ask_for_too_much_are_refused():
    unwritten("ratio.h5", 1000, 400_000)
    unwritten("chunks.h5", 1000, 10_000, chunks=(1, 1))
    unwritten("chunk.h5", 2, chunks=(2**31, 1), maxshape=(None, 1))
    unwritten("entries.h5", 1000, 400_000, padding=500_000)
    unwritten("copies.h5", 1000, 140_000, padding=500_000)
    unwritten("episodes.h5", 10**6, fill=1)
    with h5py.File("many.h5", "w") as file:
        file.update(dict.fromkeys(map(str, range(4097)), file.create_dataset("x", data=0)))
    with h5py.File("deep.h5", "w") as file:
        file["a/" * 1500 + "b"] = 0
    with h5py.File("loop.h5", "w") as file:
        file["a"] = h5py.SoftLink("/")
    expected = dict.fromkeys(["ratio.h5", "chunks.h5", "chunk.h5"], "1,000 times its size")
    expected |= dict.fromkeys(["entries.h5", "copies.h5"], "does not fit in memory: it needs")
    expected |= dict.fromkeys(["deep.h5", "loop.h5"], "over 32 levels deep")
    expected |= {"episodes.h5": "claims 1,000,000 episodes", "many.h5": "over 4,096 entries"}
    assert_refused("from_d4rl", expected)


def test_npz_files_that_ask_for_too_much_are_refused():
    np.savez("deep.npz", **STEPS, **{"a/" * 1500 + "b": [0, 0]})
    np.savez_compressed("ratio.npz", observations=np.zeros(40 << 20, "u1"))
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    )
    members = {
        "shape.npz": {"rewards.npy": header.getvalue()},
        "header.npz": {"rewards.npy": b"\x93NUMPY\x02\x00\xff\xff\xff\xff"},
        "many.npz": {f"{i}.npy": b"" for i in range(4097)},
        "list.npz": {f"{i:060000}.npy": b"" for i in range(80)},
    }
    for name, own in members.items():
        with zipfile.ZipFile(name, "w") as archive:
            for member, content in own.items():
                archive.writestr(member, content)
    with zipfile.ZipFile("bzip2.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("rewards.npy", b"")
    expected = {"deep.npz": "over 32 levels deep", "ratio.npz": "1,000 times its size"}
    expected |= {"shape.npz": "but holds 0 bytes", "header.npz": "array header"}
    expected |= {"many.npz": "over 4,096 entries", "list.npz": "list of entries is too long"}
    assert_refused("from_d4rl", expected | {"bzip2.npz": "is not packed as"})


def test_a_dict_that_is_too_deep_is_refused():
    loop = {}
    loop["a"] = loop
    for data in ({"a/" * 1500: 0}, loop):
        with pytest.raises(rltask.Error, match="32"):
            rltask.datasets.from_d4rl(data)


def test_minari_data_sets_that_ask_for_too_much_are_refused():
    store = rltask.ReplayStore()
    store.add(episode(0, 2))
    folders = {
        name: to_minari(store, f"{name}-v0").storage.data_path
        for name in ("ratio", "memory", "links", "count", "about", "json")
    }
    for name, padding in (("ratio", 0), ("memory", 500_000)):
        with h5py.File(folders[name] / "main_data.hdf5", "a") as file:
            file.create_dataset("episode_0/infos/x", (3, 10**8), "u1")
            file["padding"] = np.zeros(padding, "u1")
    with h5py.File(folders["links"] / "main_data.hdf5", "a") as file:
        group = file.create_group("episode_0/infos")
        for _ in range(25):  # Each level doubles the ways down.
            group["b"] = group = group.create_group("a")
    about = json.loads((folders["count"] / "metadata.json").read_text())
    (folders["count"] / "metadata.json").write_text(json.dumps(about | {"total_episodes": 10**10}))
    os.truncate(folders["about"] / "metadata.json", 3 << 30)
    (folders["json"] / "metadata.json").write_text("[" * 10**5)
    expected = {"ratio-v0": "1,000 times its size", "memory-v0": "does not fit in memory: it needs"}
    expected |= {"links-v0": "entries", "count-v0": "holds 1 episodes", "json-v0": "recursion"}
    expected |= {"about-v0": "the limit is 67,108,864"}
    assert_refused("from_minari", expected, setup="import h5py, minari")
