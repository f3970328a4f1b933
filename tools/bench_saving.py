"""Measures saves and loads beside plain writes and reads, compression, and mapping. Linux only."""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import report
from resident import fresh, peak_growth, status
from timing import seconds
from workloads import ATARI, MUJOCO, Workload, empty_task, fill

import rltask

ROUNDS = 6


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


def main(folder: Path, gigabytes: float) -> None:
    print(
        "| Store | MB | Write, ms | Save | Ratio | Read, ms | Load | Ratio |\n" + "|---" * 8 + "|"
    )
    for workload in (MUJOCO, ATARI):
        print(fresh(speeds, workload, folder / "speeds"), flush=True)
    print("\n| Peak extra memory | Save | Load |\n|---|---|---|")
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
    parser.add_argument("--gigabytes", type=float, default=4, help="of the larger mapped store")
    parser.add_argument("--dir", help="a folder on the disk to try; default: the temporary one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.dir) as name:
        main(Path(name), arguments.gigabytes)
