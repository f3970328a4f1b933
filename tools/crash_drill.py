"""Kills a process that collects, prunes and saves, at random moments, and checks what it leaves.

Before each save the process tells what a load of it must hold and draw. After each kill the files
must load as the last save that finished or as the next, and the next process resumes from them.
Each chooses a limit and a `directory`, and goes on with a named writer. The later half compress.
"""

import argparse
import hashlib
import itertools
import os
import pickle
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NoReturn, TextIO

import numpy as np

import rltask
from rltask.checkpoint import drafting, salvage
from rltask.checkpoint.files import paths
from rltask.checkpoint.format import listing
from rltask.replay import core_of
from rltask.samplers import Passes, Prioritized
from rltask.store import Lineage
from rltask.store.columns import tier


def wide(seen: np.ndarray) -> np.ndarray:
    """Returns rows that a store compresses."""
    return seen.repeat(16, axis=1)


def write(store: rltask.ReplayStore, steps: int, seed: int) -> None:
    """Has the named writer take some steps in two environments."""
    generator = np.random.default_rng(seed)
    with store.writer(2, name="actors") as writer:
        if "actors" not in store.open_writers:
            writer.reset(np.zeros((2, 4), np.float32))
        for seen in generator.random((steps, 2, 4), np.float32):
            ends = {"terminated": seen[:, 0] < 0.05, "reset_observation": -seen}
            writer.step(
                [0, 1], seen[:, 1], seen, dist_inputs=wide(seen), extras={"h": seen}, **ends
            )


def digest(store: rltask.ReplayStore) -> str:
    """Covers every step, the metadata, how the named writer goes on, and the next batch."""
    write(store, 1, 0)
    batch = next(store.slices(16, 4, sampler=Prioritized()))
    seen = hashlib.sha256(repr((store.epochs, store.metadata)).encode())
    every = store.slices(store.n_steps, 1, sampler=Passes(shuffle=False), stack=3)
    for own in (batch, *every):
        for array in (*own, *own.extras.values()):
            seen.update(array.tobytes() if isinstance(array, np.ndarray) else b"")
    seen.update(repr([(own, own.first_step) for own in store.trajectories()]).encode())
    return seen.hexdigest()


def work(path: Path, seed: int, compression: str | None, pipe: TextIO) -> NoReturn:
    choice = random.Random(seed)
    options = choice.choice([{"n_replay_epochs": 12}, {"max_replay_steps": 700}]) | {
        "compression": compression,
        "directory": choice.choice([None, path.with_name("scratch")]),
    }
    task = rltask.RLTask("CartPole-v1", [], n_envs=2, seed=0, **options)
    if path.exists():
        task.init_from_file(path)
    store, packing = task.store, choice.choice([None] * 9 + ["zstd"])
    for version in itertools.count(store.metadata.get("version", 0) + 1):
        epoch = version // 8 * 4 + max(version % 8 - 4, 0)  # One of five saves, and three of one.
        task.collect_steps(lambda seen, _: ((seen[:, 2] > 0) * 1, wide(seen)), 16, epoch)
        write(store, 6, version)
        keys = next(store.transitions(8)).keys
        store.update_priorities(keys, [choice.random() + 0.1 for _ in keys])
        store.annotate(
            keys, note=[version] * len(keys), h=np.full((len(keys), 4), version, np.float32)
        )
        store.metadata["version"] = version
        print("saving", digest(pickle.loads(pickle.dumps(store))), file=pipe)
        future = task.save_to_file(path, wait=choice.random() < 0.5, compression=packing)
        if future:
            store.update_priorities(keys, 5.0)
            store.annotate(keys, note=[0] * len(keys))
            future.result()
        print("saved", "-", file=pipe)
    raise AssertionError


def killed(path: Path, seed: int, compression: str | None, lines: int) -> list[list[str]]:
    """Returns all that a worker said, which is killed soon after so many lines."""
    reading, writing = os.pipe()
    if not (worker := os.fork()):
        try:
            work(path, seed, compression, os.fdopen(writing, "w", buffering=1))
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        first = [pipe.readline() for _ in range(lines)]
        time.sleep(random.Random(seed).uniform(0, 0.05))
        os.kill(worker, signal.SIGKILL)
        if os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) != -signal.SIGKILL:
            sys.exit("The worker failed before it was killed.")
        return [line.split() for line in [*first, *pipe]]


def drill(path: Path, kills: int, seed: int) -> str:
    choice, finished = random.Random(seed), None
    saves = during = committed = 0
    for kill in range(kills):
        begun = None
        compression = "zstd" if kill >= kills // 2 else None  # Later loads would take it up.
        lines = choice.choice([1, 1, 3]) if kill else 41  # By then files are being merged.
        for word, value in killed(path, choice.getrandbits(32), compression, lines):
            finished, begun = (finished, value) if word == "saving" else (begun, None)
            saves += word == "saved"
        found = digest(rltask.ReplayStore.load(path)) if path.exists() else None
        if found != finished and not (begun and found == begun):
            sys.exit(f"After kill {kill}, {path} is neither the last finished save nor the next.")
        if found and (faults := salvage.verify(paths.resolve(path)).faults):
            sys.exit(f"After kill {kill}: {faults}")
        during, committed, finished = during + bool(begun), committed + (found != finished), found
    (store := rltask.ReplayStore.load(path)).save(path)
    named = Lineage.of(core_of(store)).saves[str(paths.resolve(path))].listing.names() | {path.name}
    files = (file.name for file in path.parent.iterdir() if file.is_file())
    if left := [name for name in files if name not in named and not name.endswith(".lock")]:
        sys.exit(f"The next save did not clear away {left}.")
    if left := list(path.with_name("scratch").glob("*")):
        sys.exit(f"Scratch files have outlived their stores: {left}.")
    return (
        f"{kills:,} kills lost none of {saves:,} finished saves. {during:,} came during a save, "
        f"{committed:,} of them after its commit."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dir", help="a folder on the disk to try; default: the temporary one")
    arguments = parser.parse_args()
    listing.LOOSE_EPOCHS = 2  # So that a short run has packs, patches and threads too.
    listing.MERGED_AT_ONCE, drafting.THREADED_FROM, drafting.PATCHED_FROM = 4, 0, 0
    tier.HOT_BYTES = 8 << 10
    rltask.RLTask("CartPole-v1").close()  # Each worker then finds the environment imported.
    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        print(drill(Path(folder) / "task.pkl", arguments.kills, arguments.seed))
