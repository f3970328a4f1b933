"""Measures saves and loads beside plain writes and reads, compression, and mapping. Linux only."""

import argparse
import multiprocessing
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from workloads import W1, W3, Workload, empty_task, fill

import rltask
from rltask import kernel

ROUNDS = 10


def status(name: str) -> int:
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def seconds(call: Callable[[], Any]) -> float:
    start, _ = time.perf_counter(), call()
    return time.perf_counter() - start


def fresh(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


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


def peak_growth(call: Callable[[], Any]) -> int:
    Path("/proc/self/clear_refs").write_text("5")
    before, _ = status("VmRSS"), call()
    return status("VmHWM") - before


def saving_peak(workload: Workload, has_priorities: bool, path: Path) -> tuple[int, int]:
    """Returns it with the store's size, in which a step's priority takes 16 bytes."""
    store = filled(workload, has_priorities)
    return peak_growth(lambda: store.save(path)), store.nbytes + 16 * store.n_steps * has_priorities


def loading_peak(path: Path) -> int:
    return peak_growth(lambda: rltask.ReplayStore.load(path))


def increments(path: Path) -> str:
    task = empty_task(n_replay_epochs=50)
    fill(task, W1)
    task.save_to_file(path)
    times = []
    for wait in [True, False] * ROUNDS:
        fill(task, W1._replace(steps=W1.steps // 50), 1, task.store.epochs[-1] + 1)
        times.append(seconds(lambda wait=wait: task.save_to_file(path, wait=wait)))
        rltask.checkpoint.wait(task.store._core)
    waiting, not_waiting = np.median(np.reshape(times, (-1, 2)), 0) * 1e3
    return f"W1 after one new epoch of 50: {waiting:.1f} ms, or {not_waiting:.1f} with wait=False."


def pong(folder: Path) -> str:
    task = rltask.RLTask("ALE/Pong-v5", 20, num_stacked_frames=4, seed=0)
    save = seconds(lambda: task.save_to_file(folder / "task.pkl", compression="zstd"))
    load, raw = seconds(lambda: rltask.ReplayStore.load(folder / "task.pkl")), task.store.nbytes
    return (
        f"Pong, {task.store.n_steps:,} random steps: {raw / size_of(folder):.0f} times smaller, "
        f"saved at {raw / save / 1e6:.0f} MB/s and loaded at {raw / load / 1e6:.0f}."
    )


def save_frames(gigabytes: float, path: Path) -> None:
    filled(W3._replace(steps=int(gigabytes * 1e9 / 84**2))).save(path)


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
    print("| | MB | Write, ms | Save | Ratio | Read, ms | Load | Ratio |\n" + "|---" * 8 + "|")
    for workload in (W1, W3):
        print(fresh(speeds, workload, folder / "speeds"), flush=True)
    print("\n| Peak extra memory | Save | Load |\n|---|---|---|")
    for workload, has_priorities in ((W1, False), (W1, True), (W3, False)):
        path = folder / f"{workload.name}{has_priorities}" / "task.pkl"
        saving, size = fresh(saving_peak, workload, has_priorities, path)
        peaks, name = (saving / size, fresh(loading_peak, path) / size - 1), workload.name
        print(f"| {name}{', priorities' * has_priorities} | {peaks[0]:.1%} | {peaks[1]:.1%} |")
    print(f"\n{fresh(increments, folder / 'increments/task.pkl')}\n{fresh(pong, folder / 'pong')}")
    print(f"\nMapped, on the {kernel.name()} gather:\n")
    print(
        "| GB | Open, ms | Again | First batches, ms | Last | Anonymous MB |\n" + "|---" * 6 + "|"
    )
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
