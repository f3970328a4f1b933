"""Measures resident memory. Linux only."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from workloads import W1, W4, Workload, empty_task, fill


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


if __name__ == "__main__":
    report_memory()
