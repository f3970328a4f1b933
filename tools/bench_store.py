"""Measures resident memory, saving and loading. Linux only."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from workloads import W1, W4, Workload, empty_task, fill

import rltask


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def growth(workload: Workload, turnovers: int) -> float:
    """Returns the largest resident growth over the raw bytes, as 50 epochs are replaced."""
    task = empty_task(n_replay_epochs=50)
    before, ratios = resident(), []
    for turn in range(turnovers + 1):
        raw = fill(task, workload, first_epoch=50 * turn)
        next(task.trajectory_batch_stream(workload.batch_size, None, workload.slice_length))
        ratios.append((resident() - before) / raw)
    return max(ratios)


def report_memory() -> None:
    print("| Workload | Resident growth over raw bytes | After 5 turnovers by pruning, at most |")
    print("|---|---|---|")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for workload in (W1, W4):
            filled, pruned = (fresh.submit(growth, workload, n).result() for n in (0, 5))
            print(f"| {workload.name} | {filled:.3f} | {pruned:.3f} |")


def report_saving() -> None:
    task = empty_task(n_replay_epochs=50)
    fill(task, W1)
    print("\n| W1 | Files written | MB written | ms |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for label in ("First save, 50 epochs", "Save after one new epoch"):
            before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
            start = time.perf_counter()
            task.save_to_file(folder / "task.pkl")
            ms = (time.perf_counter() - start) * 1e3
            new = [p for p in folder.iterdir() if before.get(p) != p.stat().st_mtime_ns]
            size = sum(path.stat().st_size for path in new) / 1e6
            print(f"| {label} | {len(new)} | {size:.1f} | {ms:.0f} |")
            fill(task, W1._replace(steps=W1.steps // 50), 1, task.store.epochs[-1] + 1)
        start = time.perf_counter()
        rltask.ReplayStore.load(folder / "task.pkl")
        print(f"| Load | | | {(time.perf_counter() - start) * 1e3:.0f} |")


if __name__ == "__main__":
    report_memory()
    report_saving()
