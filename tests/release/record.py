"""Records what a release leaves with its users: `python -m tests.release.record FOLDER`.

Run it once, at the release's commit. `test_release.py` then holds every later commit to it.
"""

import json
import pickle
import re
import sys
from pathlib import Path

import gin
import jax
import numpy as np

import rltask
from rltask import compat, learners
from rltask.samplers import Passes, Prioritized
from tests.helpers import Counter

ROOT = Path(__file__).parents[2]
RUNS = {
    "AWR": "RLTask.initial_trajectories = 2\nRLTask.n_replay_epochs = 2\n"
    "AWR.steps_per_epoch = 20\nAWR.updates_per_epoch = 2\nAWR.slice_length = 8",
    "DQN": "RLTask.initial_trajectories = []\nRLTask.max_replay_steps = 60\n"
    "DQN.steps_per_epoch = 30\nDQN.learning_starts = 0\nDQN.batch_size = 4\nDQN.prioritized = True",
    "PPO": "RLTask.initial_trajectories = []\nRLTask.n_envs = 2\n"
    "PPO.rollout_length = 12\nPPO.rollouts_per_epoch = 1\nPPO.batch_size = 8",
}


def facts(value):
    """Returns what a user can see of an object, in the types of JSON."""
    if isinstance(value, rltask.RLTask | compat.RLTask):
        counts = value.n_trajectories(), value.n_interactions()
        return facts([value.store, counts, value.gamma, value.max_steps])
    if isinstance(value, rltask.ReplayStore):
        # With beta 1, the weights spell out the priorities. Each step is drawn, whatever the seed.
        drawn = next(value.transitions(4000, sampler=Prioritized(1, 1), seed=0, ragged_size=2))
        first = np.unique(drawn.keys, axis=0, return_index=True)[1]
        every = next(value.slices(9, 4, sampler=Passes(shuffle=False), ragged_size=2))
        held = {epoch: list(value.trajectories([epoch])) for epoch in value.epochs}
        return facts([held, value.metadata, drawn.keys[first], drawn.weights[first], every])
    if isinstance(value, rltask.Trajectory):
        flags = value.terminated, value.truncated, value.first_step
        return facts([value.to_np(), value.extras, flags])
    if isinstance(value, compat.Trajectory):
        return facts([value.to_np(), value.done])
    if isinstance(value, dict) or hasattr(value, "_asdict"):
        items = value if isinstance(value, dict) else value._asdict()
        return {str(key): facts(item) for key, item in items.items()}
    if isinstance(value, list | tuple):
        return [facts(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return [value.dtype.name, facts(value.tolist())]
    if isinstance(value, str | int | float | None):
        return value
    return repr(value).replace(", shard=None", "")  # Passes has gained that.


def rich_store():
    """Has text, lists, a cut, evicted steps, an open episode, priorities and annotations."""

    def seen(n):
        return {"n": np.float32(n), "say": f"é{n}", "ids": rltask.Ragged([n, 1], [0.5, 0.25])}

    store = rltask.ReplayStore(gamma=0.5, max_replay_steps=7, stack=2, seed=0)
    writers = [store.writer(), store.writer()]
    for start, writer in zip((10, 20), writers, strict=True):
        writer.reset(seen(start))
    for t in range(1, 5):
        for start, writer in zip((10, 20), writers, strict=True):
            options = {"terminated": start + t == 14, "extras": {"t": t}, "epoch": t // 3}
            writer.step(t, 1.0, seen(start + t), **options)
    keys = next(store.transitions(4, sampler=Passes(shuffle=False), ragged_size=2)).keys
    store.update_priorities(keys, [1, 2, 4, 8])
    store.annotate(keys, note=[5, 6, 7, 8])
    store.metadata.update(step=3, weights=[np.float32([1, 2])])
    return store


def played_task():
    task = rltask.RLTask(Counter(5), 1, 0.5, False, 2, None, 2, 3, seed=0, time_limit=4)
    task.collect_trajectories(lambda _: (1, np.float32([0.25, 0.75])), 3, epoch_id=1)
    task.collect_steps(lambda *_: (np.zeros(1, int), None), 3, epoch_id=2)
    return task


def objects():
    store, task = rich_store(), played_task()
    old = compat.RLTask(Counter(), 2, gamma=0.5, max_steps=9)
    return {
        "store": store,
        "task": task,
        "trajectory": task.play(lambda _: (0, None, {"value": 0.5})),
        "stored_trajectory": store.trajectories()[-1],
        "slices": next(store.slices(2, 3)),
        "transitions": next(store.transitions(2, n_step=2, next_step=True, ragged_size=2)),
        "trajectory_batch": next(task.trajectory_batch_stream(2, max_slice_length=2)),
        "options": [rltask.Stack(2, "zeros"), Prioritized(0.5, 0.25), Passes(2)],
        "compat_task": old,
        "compat_trajectory": old.trajectories[0][0],
        "compat_batch": next(old.trajectory_batch_stream(2, max_slice_length=2, margin=1)),
    }


def config_of(learner):
    common = f"RLTask.env = 'CartPole-v1'\nRLTask.seed = 0\ntrain.learner = @{learner}"
    return f"{common}\n{learner}.hidden_sizes = [3]\n{RUNS[learner]}"


def trained(folder, learner, n_epochs):
    """Trains or resumes. Returns the rows, and a sum of each leaf of the learner's state."""
    made = []

    def make(task):
        made.append(getattr(learners, learner)(task))
        return made[0]

    rows = learners.train(folder, learner=make, n_epochs=n_epochs)
    leaves = jax.tree_util.tree_leaves_with_path(made[0].state)
    sums = {jax.tree_util.keystr(path): np.asarray(x, np.float64).sum() for path, x in leaves}
    return facts({"rows": rows, "state": sums})


def record(folder):
    expected = {}
    for name in ("pickles", "programs"):
        (folder / name).mkdir(parents=True)
    for name, value in objects().items():
        (folder / f"pickles/{name}.pkl").write_bytes(data := pickle.dumps(value))
        expected[f"pickles/{name}.pkl"] = facts(pickle.loads(data))
    rich_store().save(folder / "saves/store.pkl")
    rich_store().save(folder / "saves/zstd.pkl", compression="zstd")
    played_task().save_to_file(folder / "saves/task.pkl")
    for name in ("store", "zstd", "task"):
        expected[f"saves/{name}.pkl"] = facts(rltask.ReplayStore.load(folder / f"saves/{name}.pkl"))
    for learner in RUNS:
        gin.clear_config()
        gin.parse_config(config_of(learner))
        expected[f"trained/{learner}"] = trained(folder / "trained" / learner, learner, 2)
        for spare in ("learning_curve.png", ".lock"):
            (folder / "trained" / learner / spare).unlink(missing_ok=True)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
            (folder / f"programs/{page.stem}.txt").write_text("\n".join(blocks), "utf-8")
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
