"""Measures saves and loads beside plain I/O, compression, mapping and long runs. Linux only."""

import argparse
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import report
from resident import fresh, peak_growth, status
from timing import seconds
from workloads import ATARI, MUJOCO, Workload, empty_task, fill

import rltask
from rltask.checkpoint.files import paths
from rltask.samplers import Passes

ROUNDS = 4


def filled(workload: Workload, has_priorities: bool = False) -> rltask.ReplayStore:
    fill(task := empty_task(n_replay_epochs=50), workload)
    if has_priorities:
        task.store.update_priorities(next(task.store.transitions(256)).keys, 2.0)
    return task.store


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def speeds(workload: Workload, folder: Path) -> str:
    """The plain side has one file, one call and one sync, and reads into huge pages."""
    store, times = filled(workload), []
    data = np.random.default_rng(0).integers(256, size=store.nbytes, dtype=np.uint8)

    def write() -> None:
        with open(folder / "plain", "wb") as file:
            file.write(data.data)
            file.flush()
            os.fsync(file.fileno())

    for turn in range(ROUNDS):
        folder.mkdir()
        calls = [
            write,
            lambda: store.save(folder / "task.pkl"),
            lambda: np.fromfile(folder / "plain", np.uint8),
            lambda: rltask.ReplayStore.load(folder / "task.pkl"),
        ]
        order = [1, 0, 3, 2] if turn % 2 else range(4)  # The first of two finds the warmer memory.
        taken = {at: seconds(calls[at]) for at in order}
        times.append([taken[at] for at in range(4)])
        shutil.rmtree(folder)
        os.sync()
    ms, ratios = np.median(times, 0) * 1e3, np.array(times)[:, ::2] / np.array(times)[:, 1::2]
    save, load = np.median(ratios, 0)
    return (
        f"| {workload.name} | {store.nbytes / 1e6:.0f} | {ms[0]:.0f} | {ms[1]:.0f} | {save:.2f} | "
        f"{ms[2]:.0f} | {ms[3]:.0f} | {load:.2f} |"
    )


def saving_peak(workload: Workload, has_priorities: bool, path: Path) -> tuple[int, int]:
    """Returns it with the store's size, in which a step's priority takes 16 bytes."""
    store = filled(workload, has_priorities)
    return peak_growth(lambda: store.save(path)), store.nbytes + 16 * store.n_steps * has_priorities


def loading_peak(path: Path) -> int:
    return peak_growth(lambda: rltask.ReplayStore.load(path))


def increments(path: Path) -> str:
    task = empty_task(n_replay_epochs=50)
    fill(task, MUJOCO)
    task.save_to_file(path)
    times = []
    for wait in [True, False] * ROUNDS:
        fill(task, MUJOCO._replace(steps=MUJOCO.steps // 50), 1, task.store.epochs[-1] + 1)
        times.append(seconds(lambda wait=wait: task.save_to_file(path, wait=wait)))
        rltask.checkpoint.wait(task.store._core)
    waiting, not_waiting = np.median(np.reshape(times, (-1, 2)), 0) * 1e3
    head = report.head("One new epoch of 50", "Save, ms", "With `wait=False`")
    return f"{head}\n| {MUJOCO.name} | {waiting:.1f} | {not_waiting:.1f} |"


def pong(folder: Path) -> str:
    task = rltask.RLTask("ALE/Pong-v5", 20, num_stacked_frames=4, seed=0)
    save = seconds(lambda: task.save_to_file(folder / "task.pkl", compression="zstd"))
    load, raw = seconds(lambda: rltask.ReplayStore.load(folder / "task.pkl")), task.store.nbytes
    cells = [
        f"{ratio:,.0f}" for ratio in (raw / size_of(folder), raw / save / 1e6, raw / load / 1e6)
    ]
    head = report.head("With zstd", "Times smaller", "Save, MB/s", "Load, MB/s")
    return f"{head}\n{report.line([f'{task.store.n_steps:,} random steps of Pong', *cells])}"


def save_frames(gigabytes: float, path: Path) -> None:
    filled(ATARI._replace(steps=int(gigabytes * 1e9 / 84**2))).save(path)


def mapped(path: Path) -> str:
    for file in path.parent.iterdir():
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start, store = time.perf_counter(), rltask.ReplayStore.load(path, mmap=True)
    cold, again = time.perf_counter() - start, seconds(lambda: store.load(path, mmap=True))
    batches = store.transitions(32, stack=4)
    times = [seconds(lambda: next(batches)) for _ in range(50_000)]
    return (
        f"| {size_of(path.parent) / 1e9:.1f} | {cold * 1e3:.0f} | {again * 1e3:.0f} | "
        f"{np.mean(times[:10]) * 1e3:.1f} | {np.median(times[-1000:]) * 1e3:.2f} | "
        f"{status('RssAnon') / 1e6:.0f} |"
    )


class Run(NamedTuple):
    """Steps with 4 floats, a priority and an annotation of 30 floats, between saves."""

    name: str
    held: int  # Before the first save.
    new: int  # Before each other.
    changed: int
    n_envs: int = 1
    episode: int = 1000
    cap: int | None = None
    has_epochs: bool = False  # A new one for each save's steps.


LARGE = (
    Run("One environment", 4_000_000, 1000, 256),
    Run(
        "Capped, 50 environments, episodes of 20, 4,000 epochs",
        4_000_000,
        1000,
        256,
        50,
        20,
        4_000_000,
        True,
    ),
)
LONG = Run("One epoch", 1000, 10, 8), Run("An epoch a save", 1000, 10, 8, 2, 100, None, True)


def saves_of(run: Run, target: str) -> Iterator[tuple[float, int, int, int]]:
    """Yields each save's seconds and bytes, the folder's files, and the manifest's bytes."""
    store, generator = rltask.ReplayStore(max_replay_steps=run.cap), np.random.default_rng(0)
    (writer := store.writer(run.n_envs)).reset(np.zeros((run.n_envs, 4), np.float32))
    lead, path, before = (run.new // run.n_envs, run.n_envs), paths.resolve(target), {}
    seen, ones = generator.random((*lead, 4), np.float32), np.ones(lead, np.float32)

    def collect(epoch: int) -> None:
        ends = generator.random(lead) < 1 / run.episode
        writer.rollout(
            ones, ones, seen, terminated=ends, reset_observation=seen, epoch=epoch * run.has_epochs
        )

    def change(keys: np.ndarray) -> None:
        store.update_priorities(keys, generator.random(len(keys)))
        store.annotate(keys, state=generator.random((len(keys), 30), np.float32))

    for epoch in range(first := run.held // run.new):
        collect(epoch)
    for batch in store.transitions(
        min(run.held, 100_000), sampler=Passes(shuffle=False), fields=[]
    ):
        change(batch.keys)
    stream = store.transitions(run.changed)
    for epoch in itertools.count(first):
        taken = seconds(lambda: store.save(target))
        now = {name: path.status_of(name) for name in path.names()}
        written = sum(status[0] for _, status in now.items() - before.items())
        yield taken, written, len(before := now), now[path.name][0]
        collect(epoch)
        change(next(stream).keys)


def large(run: Run, target: str, saves: int) -> str:
    first, *rest = itertools.islice(saves_of(run, target), saves + 1)
    taken, written, files, manifest = np.transpose(rest)
    sizes = f"{first[1] / 1e6:.0f}", f"{written.mean() / 1e6:.2f}", f"{written.max() / 1e6:.1f}"
    rest = f"{taken.mean() * 1e3:.0f}", int(files.max()), f"{manifest.max() / 1e3:.0f}"
    return report.line([run.name, saves, *sizes, *rest])


def long(run: Run, target: str, saves: int) -> str:
    measured, lines = np.array(list(itertools.islice(saves_of(run, target), 1, saves + 1))), []
    for stop in (saves // 10, saves):
        taken, written, files, manifest = measured[stop // 2 : stop].T
        cells = f"{written.mean() / 1e3:.0f}", f"{taken.mean() * 1e3:.1f}", int(files.max())
        name = run.name + ", at `memory://`" * target.startswith("memory:")
        lines.append(report.line([name, f"{stop:,}", *cells, f"{manifest.max() / 1e3:.0f}"]))
    return "\n".join(lines)


def changes(folder: Path, saves: int) -> None:
    sizes = "First save, MB", "Later, mean", "Largest", "Mean ms", "Most files", "Manifest, kB"
    print(report.head("4M steps", "Saves", *sizes))
    for at, run in enumerate(LARGE):
        print(fresh(large, run, f"{folder}/large{at}/task.pkl", saves // (5 + 20 * at)), flush=True)
        shutil.rmtree(folder / f"large{at}")
    print("\n" + report.head("A long run", "Saves", "Mean kB", *sizes[3:]))
    for run, place in [*((run, folder / run.name) for run in LONG), (LONG[1], "memory://run")]:
        print(fresh(long, run, f"{place}/task.pkl", saves), flush=True)


def main(folder: Path, gigabytes: float) -> None:
    report.begin("Store", "MB", "Write, ms", "Save", "Ratio", "Read, ms", "Load", "Ratio")
    for workload in (MUJOCO, ATARI):
        print(fresh(speeds, workload, folder / "speeds"), flush=True)
    report.begin("Peak extra memory", "Save", "Load")
    for workload, has_priorities in ((MUJOCO, False), (MUJOCO, True), (ATARI, False)):
        path = folder / f"{workload.name}{has_priorities}" / "task.pkl"
        saving, size = fresh(saving_peak, workload, has_priorities, path)
        peaks, name = (saving / size, fresh(loading_peak, path) / size - 1), workload.name
        print(f"| {name}{', priorities' * has_priorities} | {peaks[0]:.1%} | {peaks[1]:.1%} |")
    print(
        f"\n{fresh(increments, folder / 'increments/task.pkl')}\n\n{fresh(pong, folder / 'pong')}\n"
    )
    batches = "First 10 batches, ms each", "Last 1,000"
    print(report.head("Mapped GB", "Open, ms", "Again, cached", *batches, "Anonymous MB"))
    for size in (gigabytes / 10, gigabytes):
        fresh(save_frames, size, path := folder / str(size) / "task.pkl")
        print(fresh(mapped, path), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2, help="of the larger mapped store")
    parser.add_argument("--dir", help="a folder on the disk to try; default: the temporary one")
    parser.add_argument("--saves", type=int, default=300, help="of a long run")
    parser.add_argument("--only-changes", action="store_true", help="just the runs of many saves")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.dir) as name:
        changes(Path(name), arguments.saves)
        if not arguments.only_changes:
            main(Path(name), arguments.gigabytes)
