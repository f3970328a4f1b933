"""Stores in the processes that a program forks or spawns. Each test has a program of its own."""

import ast

import pytest

from tests.helpers import run_python

DRAWING = """
import multiprocessing, pickle, sys
import numpy as np, rltask

def draw(task, stream, results):
    batches = [task.store.transitions(8), stream or task.store.slices(8, 1)]
    played = task.play(lambda _: (0, None), max_steps=1)[0].observation
    results.put([next(own).keys.tobytes().hex() for own in batches] + [played.tobytes().hex()])

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    task = rltask.RLTask("CartPole-v1", 9, seed=0)
    stream = task.store.slices(8, 1, seed=5) if sys.argv[1] == "fork" else None
    copy, results, found = pickle.loads(pickle.dumps(task)), context.SimpleQueue(), []
    for _ in range(3):
        (worker := context.Process(target=draw, args=(task, stream, results))).start()
        found.append(results.get())
        worker.join()
    for own in (task, copy):
        draw(own, None, results)
        found.append(results.get())
    print(found)
"""


def run_script(code, folder, *arguments):
    (folder / "script.py").write_text(code)
    runner = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    return run_python(runner, "script.py", *arguments, cwd=folder)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_worker_draws_and_plays_its_own_and_that_repeats_for_a_seed(tmp_path, method):
    first, second = (ast.literal_eval(run_script(DRAWING, tmp_path, method)) for _ in range(2))
    *workers, parent, plain_pickle = first
    assert (first, parent) == (second, plain_pickle)
    assert [len(set(own)) for own in zip(*workers, parent, strict=True)] == [4, 4, 4]


MAPPED = """
import multiprocessing, pathlib, pickle
from multiprocessing.reduction import ForkingPickler
import numpy as np, rltask

def look(store):
    batch = next(store.transitions(99))
    is_right = (batch.observations[:, 0] == batch.actions).all() and (batch.extras["a"] == 2).all()
    return bool(is_right), "task_epoch0" in pathlib.Path("/proc/self/maps").read_text()

if __name__ == "__main__":
    store, frames = rltask.ReplayStore(), np.arange(1001.0)[:, None] + np.zeros(500)
    arrays = frames, np.arange(1000), np.ones(1000)
    store.add(rltask.Trajectory.from_arrays(*arrays, extras={"a": np.ones(1000)}))
    store.save("task.pkl")
    mapped = rltask.ReplayStore.load("task.pkl", mmap=True)
    keys = next(mapped.transitions(1000, sampler=rltask.samplers.Passes())).keys
    mapped.annotate(keys, a=np.full(1000, 2))
    print(len(ForkingPickler.dumps(mapped)) < 50_000, len(pickle.dumps(mapped)) > frames.nbytes)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.apply(look, [mapped]))
        rltask.ReplayStore().save("task.pkl", overwrite=True)
        print(pool.apply(look, [mapped])[0])
"""


def test_a_worker_maps_a_mapped_store_too_or_gets_a_copy_if_its_files_are_gone(tmp_path):
    assert run_script(MAPPED, tmp_path).split() == ["True"] * 5


def test_a_fork_while_other_threads_write_and_save_gives_a_whole_store(tmp_path):
    code = """
import os, signal, threading, rltask
store, is_done = rltask.ReplayStore(max_replay_steps=50), False
def write():
    writer = store.writer()
    writer.reset(0)
    t = 0
    while not is_done:
        writer.step(t, 1, t := t + 1, epoch=t // 7)
def save():
    while not is_done:
        store.save("parent.pkl", wait=False)
store.add(rltask.Trajectory.from_arrays([0, 1], [0], [1]))
threads = [threading.Thread(target=work) for work in (write, save)]
[thread.start() for thread in threads]
statuses = set()
for turn in range(40):
    if not (child := os.fork()):
        signal.alarm(20)
        batch = next(store.transitions(64))
        store.save(f"{turn}/child.pkl")
        os._exit(not (batch.observations == batch.actions).all() or store.n_steps > 50)
    statuses.add(os.waitpid(child, 0)[1])
is_done = True
print(statuses)
"""
    assert run_python(code, cwd=tmp_path) == "{0}\n"


def test_a_worker_that_inherits_a_handler_does_not_replace_a_later_save(tmp_path):
    code = """
import multiprocessing, signal, sys, time, rltask
task, context = rltask.RLTask("CartPole-v1", n_replay_epochs=9), multiprocessing.get_context("fork")
signal.signal(signal.SIGTERM, lambda *_: sys.exit(task.save_to_file("task.pkl")))
is_up = context.Event()
(worker := context.Process(target=lambda: is_up.set() or time.sleep(60))).start()
is_up.wait()
for epoch in (1, 2):  # Each of these saves in a fork of its own, and is the newest.
    task.collect_trajectories(lambda _: (0, None), 1, epoch)
    (saver := context.Process(target=task.save_to_file, args=["task.pkl"])).start()
    saver.join()
worker.terminate()
worker.join()
print(saver.exitcode, worker.exitcode, rltask.ReplayStore.load("task.pkl").epochs)
"""
    assert run_python(code, cwd=tmp_path) == "0 1 [0, 1, 2]\n"
