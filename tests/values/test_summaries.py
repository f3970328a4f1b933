import jax
import numpy as np

import rltask
from rltask import ReplayStore, RLTask, Trajectory
from tests.helpers import Counter, run_python

FIELDS = "  observations: float32[1]  actions: int64[]  rewards: float32[]  returns: float32[]>"


def test_a_task_a_store_and_a_writer_tell_what_they_hold():
    task = RLTask(Counter, max_steps=9)
    store = (
        "ReplayStore of 3 steps in 1 trajectory and 1 epoch, 80 B, gamma=0.99, n_replay_epochs=1"
    )
    assert repr(task.store).splitlines() == [f"<{store}", FIELDS]
    title = "<RLTask of 'Counter', n_envs=1, max_steps=9, 0 steps collected, with a"
    assert repr(task).splitlines() == [title, store, FIELDS]
    with task.store.writer(2) as writer:
        writer.reset(np.zeros((2, 1)))
        assert repr(writer).splitlines() == ["<Writer with 2 of 2 episodes open", FIELDS]
        writer.step([0, 0], [0, 0], np.ones((2, 1)))
    assert isinstance(writer, rltask.Writer)
    assert [t.truncated for t in task.store.trajectories()] == [False, True, True]


def test_a_stream_and_its_batches_tell_their_arrays_in_a_few_lines():
    store = ReplayStore()
    store.add(Trajectory.from_arrays({"say\x1b": ["a", "b"], "x": np.zeros((2, 3))}, [0], [0]))
    stream = store.transitions((2, 128), fields=["observations"], epochs=[-1])
    assert isinstance(stream, rltask.Stream)
    assert (
        repr(stream)
        .splitlines()[0]
        .endswith("sampler=Uniform(by='item', newest=None), epochs=[-1]")
    )
    for text in (repr(stream), repr(next(stream))):
        assert "  observations/x: float64[2, 128, 3]  mask: float32[2, 128]" in text
        assert (r"observations/say\x1b" in text, len(text.splitlines())) == (True, 3)
    task = RLTask("CartPole-v1")
    streams = task.store.slices(256, 9), task.trajectory_batch_stream(256), task.trajectory_stream()
    batch = next(streams[0])
    for each in (*streams, batch, next(streams[1]), task.store.read(batch.keys)):
        assert len(repr(each).splitlines()) < 8
    assert "mask=2304," in repr(jax.tree_util.tree_map(np.size, batch))
    assert jax.jit(lambda traced: "mask: float32[256, 9]" in repr(traced))(batch)


def test_the_subpackages_come_when_they_are_asked_for():
    code = "import rltask, sys; print('jax' in sys.modules, rltask.learners.PPO.__name__)"
    code += "; print('device' in dir(rltask))"
    assert run_python(code).split() == ["False", "PPO", "True"]
