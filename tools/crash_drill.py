"""Kills a process that collects, prunes and saves, at random moments, and checks what it leaves.

Before each save the process tells what a load of it must hold and draw. After each kill the files
must load as the last save that finished or as the next, and the next process resumes from them.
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

import rltask
from rltask.checkpoint import drafting, salvage
from rltask.checkpoint.files import paths
from rltask.checkpoint.format import listing
from rltask.replay import core_of
from rltask.samplers import Prioritized
from rltask.store import Lineage


def digest(store: rltask.ReplayStore) -> str:
    """Covers every step, the metadata, and the next batch, which takes priorities and generator."""
    batch = next(store.slices(16, 4, sampler=Prioritized()))
    seen = hashlib.sha256(repr((store.epochs, store.metadata)).encode())
    for trajectory in store.trajectories():
        seen.update(repr((trajectory, trajectory.first_step)).encode())
        seen.update(b"".join(a.tobytes() for a in trajectory.to_np() if a is not None))
    for array in (batch.keys, batch.weights, batch.observations, batch.extras["note"]):
        seen.update(array.tobytes())
    return seen.hexdigest()


def work(path: Path, seed: int, pipe: TextIO) -> NoReturn:
    choice = random.Random(seed)
    task = rltask.RLTask("CartPole-v1", [], n_replay_epochs=8, n_envs=2, seed=0)
    if path.exists():
        task.init_from_file(path)
    store, compression = task.store, choice.choice([None, None, "zstd"])
    for version in itertools.count(store.metadata.get("version", 0) + 1):
        task.collect_steps(lambda seen, _: ((seen[:, 2] > 0) * 1, None), 24, version // 2)
        keys = next(store.transitions(8)).keys
        store.update_priorities(keys, [choice.random() + 0.1 for _ in keys])
        store.annotate(keys, note=[version] * len(keys))
        store.metadata["version"] = version
        print("saving", digest(pickle.loads(pickle.dumps(store))), file=pipe)
        future = task.save_to_file(path, wait=choice.random() < 0.5, compression=compression)
        if future:
            store.update_priorities(keys, 5.0)
            future.result()
        print("saved", "-", file=pipe)
    raise AssertionError


def killed(path: Path, seed: int, delay: float) -> list[list[str]]:
    """Returns all that a worker said, which is killed so long after its first word."""
    reading, writing = os.pipe()
    if not (worker := os.fork()):
        try:
            work(path, seed, os.fdopen(writing, "w", buffering=1))
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        first = pipe.readline()
        time.sleep(delay)
        os.kill(worker, signal.SIGKILL)
        if os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) != -signal.SIGKILL:
            sys.exit("The worker failed before it was killed.")
        return [line.split() for line in [first, *pipe]]


def drill(path: Path, kills: int, seed: int) -> str:
    choice, finished = random.Random(seed), None
    saves = during = committed = 0
    for kill in range(kills):
        begun = None
        for word, value in killed(path, choice.getrandbits(32), choice.uniform(0, 0.08)):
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
    rltask.RLTask("CartPole-v1").close()  # Each worker then finds the environment imported.
    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        print(drill(Path(folder) / "task.pkl", arguments.kills, arguments.seed))
