"""Fuzzes the readers of saved tasks with atheris. Its arguments are libFuzzer's. Linux only.

An input replaces one file of a small save. The checksums are then made right again, or they would
keep nearly every input from the code behind them. Whatever loads is drawn from and added to. Only
rltask's own errors may come of it.
"""

import contextlib
import gzip
import os
import pickle
import resource
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its buffers would count against the cap.

import atheris
import numpy as np
import xxhash

with atheris.instrument_imports(include=["rltask.checkpoint", "rltask.store", "rltask.values"]):
    import rltask
    from rltask.checkpoint import mapping, salvage
    from rltask.checkpoint.files import paths
    from rltask.checkpoint.format import manifest, part_writing

CAP = 2 << 30
DATA = Path(__file__).parents[1] / "tests/data"
SAVES = ["format_1/task", "format_2/task", "format_3/task", "format_4/plain", "format_4/zstd"]
SAVES += ["format_5/task", "format_5/store", "format_4/shards"]
SAVES += ["trax/t2020_cartpole/trajectories", "trax/t141_cartpole/trajectories"]
ODD = [0, 1, -1, 2, 63, 255, 2**31, 2**40, 2**56, 2**63, -(2**63), 0.5, float("nan"), None, True]
ODD += ["", "zstd", "text", "ids", "<f8", "|b1", ">i4", "<c16", "bfloat16"]
ODD += [b"", (), [], {}, (2**30,)]
LOAD, MAP, RECOVER, RECOVER_FROM_PARTS, CHANGE_A_VALUE = ACTIONS = range(5)


def files_of(name: str) -> dict[str, bytes]:
    stem = DATA / name
    return {f.name: f.read_bytes() for f in sorted(stem.parent.glob(f"{stem.name}*.pkl"))}


TARGETS = [(files, name) for files in map(files_of, SAVES) for name in files]


def changed(value: Any, way: bytes) -> Any:
    """Follows the bytes down a value, and puts something odd where they end."""
    if len(way) > 1 and value and isinstance(value, dict | list | tuple):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        key, copy = keys[way[0] % len(keys)], dict(value) if isinstance(value, dict) else [*value]
        copy[key] = changed(value[key], way[1:])
        return type(value)(copy)
    return value + way[0] - 192 if type(value) is int and way[0] >= 128 else ODD[way[0] % len(ODD)]


def resealed(value: Any, name: str, data: bytes) -> Any:
    """Makes a manifest vouch for this data as the file of this name."""
    if isinstance(value, list):
        return [resealed(item, name, data) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("file") != name:
        return {key: resealed(item, name, data) for key, item in value.items()}
    entry = value | {"size": len(data), "checksum": xxhash.xxh3_64_hexdigest(data)}
    width = 64 if "runs" in value else 32
    for lines, size in (
        ("table", width * value.get("trajectories", 0)),
        ("runs", 32 * value.get("n_runs", 0)),
    ):
        if size:
            offset = value[lines][0]
            entry[lines] = offset, xxhash.xxh3_64_hexdigest(data[offset : offset + size])
    return entry


def tampered(files: dict[str, bytes], name: str, action: int, data: bytes) -> dict[str, bytes]:
    main = next(iter(files))
    if main == "trajectories.pkl":
        return files | {name: data if name == main else gzip.compress(data, 0)}
    contents = pickle.loads(files[main])
    del contents["checksum"]
    if action == CHANGE_A_VALUE:
        value = contents if name == main else pickle.loads(files[name])
        for start in range(0, min(len(data), 24), 8):
            value = changed(value, data[start : start + 8])
        data = (
            manifest.dumps(value)
            if name == main and type(value) is dict
            else pickle.dumps(value, 5)
        )
    elif name == main and len(data) > 19:
        data = data[:-19] + xxhash.xxh3_64_hexdigest(data[:-19] + data[-3:]).encode() + data[-3:]
    elif action == RECOVER_FROM_PARTS:
        with contextlib.suppress(ValueError):
            body = data[: -len(part_writing.seal(0, "0" * 16))]
            data = body + part_writing.seal(int(data[-34:-18], 16), xxhash.xxh3_64_hexdigest(body))
        return files | {name: data, main: b""}
    return files | {main: manifest.dumps(resealed(contents, name, data))} | {name: data}


def use(store: rltask.ReplayStore) -> None:
    for trajectory in (held := store.trajectories())[:4]:
        trajectory.to_np()
    for sampler in (rltask.samplers.Prioritized(), rltask.samplers.Passes(), None):
        with contextlib.suppress(rltask.Error):
            next(store.slices(4, 3, sampler=sampler))
            keys = next(
                store.transitions(4, n_step=2, next_step=True, stack=3, sampler=sampler)
            ).keys
            store.update_priorities(keys, 2.0)
    store.add(held[:1])
    store.remove_epoch(min(store.epochs, default=0))


def try_one(folder: Path, data: bytes) -> None:
    if len(data) < 2:
        return
    (files, name), action = TARGETS[data[0] % len(TARGETS)], data[1] % len(ACTIONS)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for each, own in tampered(files, name, action, data[2:]).items():
        (folder / each).write_bytes(own)
    path = folder / next(iter(files))
    with contextlib.suppress(rltask.Error):
        if action in (RECOVER, RECOVER_FROM_PARTS):
            with contextlib.suppress(rltask.Error):
                salvage.verify(paths.resolve(path))
            use(rltask.replay.around(salvage.recover(paths.resolve(path)).store))
        else:
            use(rltask.ReplayStore.load(path, mmap=action == MAP))


def main(scratch: Path) -> None:
    (corpus := scratch / "corpus").mkdir()
    for at, (files, name) in enumerate(TARGETS):
        data = gzip.decompress(files[name]) if files[name][:2] == b"\x1f\x8b" else files[name]
        for action in ACTIONS[:1] if name.startswith("trajectories") else ACTIONS:
            own = np.random.default_rng(at).bytes(8) if action == CHANGE_A_VALUE else data
            (corpus / f"{at}-{action}").write_bytes(bytes([at, action]) + own)
    mapping.MAPPED_FROM = 0
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    options = ["-max_total_time=600", "-timeout=10", f"-rss_limit_mb={CAP >> 20}"]
    atheris.Setup(
        [sys.argv[0], *options, *(sys.argv[1:])]
        + [str(corpus)] * all(a.startswith("-") for a in sys.argv[1:]),
        lambda data: try_one(scratch / "save", data),
    )
    atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        main(Path(name))
