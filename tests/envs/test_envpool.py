"""EnvPool, which is too large for CI. `make test-envpool` installs it and runs these."""

import importlib

import numpy as np
import pytest

import rltask
from tests.helpers import assert_same, by_environment, numbered

pytestmark = [pytest.mark.envpool, pytest.mark.filterwarnings("ignore:.*precision lowered")]


def pool(name, **options):
    return importlib.import_module("envpool").make(name, env_type="gymnasium", **options)


@pytest.mark.parametrize(("name", "limit"), [("CartPole-v1", 9), ("Pong-v5", 20)])
def test_a_pool_stores_what_pools_of_one_do(name, limit):
    task = rltask.RLTask(pool(name, num_envs=3, seed=7, max_episode_steps=limit), [])
    task.collect_steps(numbered(lambda *_: (np.ones(3, int), None)), 300)
    assert any(t.truncated for t in task.store.trajectories())
    for i, own in enumerate(by_environment(task.store)):
        single = pool(name, num_envs=1, seed=7 + i, max_episode_steps=limit)
        assert len(own) > 3
        for trajectory in own[:-1]:
            observations, ended = [single.reset()[0][0]], False
            while not np.any(ended):
                observation, _, *ended, _ = single.step(np.ones(1, int))
                observations.append(observation[0])
            assert_same(trajectory.to_np().observations, np.array(observations))
            assert (trajectory.terminated, trajectory.truncated) == (ended[0][0], not ended[0][0])


def test_random_first_episodes_and_evaluation_work_and_an_asynchronous_pool_is_refused():
    task = rltask.RLTask(lambda: pool("CartPole-v1", num_envs=2), 2)
    assert (task.n_trajectories([0]), task.play(lambda _: (0, None)).terminated) == (2, True)
    with pytest.raises(rltask.Error, match="only some"):
        rltask.RLTask(pool("CartPole-v1", num_envs=4, batch_size=2))
