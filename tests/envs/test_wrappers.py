import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text import TaxiEnv

import rltask
from rltask.envs.wrappers import ObserveActionMask
from rltask.samplers import Passes


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
def test_each_observation_comes_with_its_own_mask_also_after_a_reset(mode):
    def make():
        return ObserveActionMask(gymnasium.wrappers.TimeLimit(TaxiEnv(), 5))

    def policy(observations, _):
        return observations["action_mask"].argmax(1), None

    vector = gymnasium.vector.SyncVectorEnv([make] * 3, autoreset_mode=mode)
    task, taxi = rltask.RLTask(vector, [], seed=0), TaxiEnv()
    task.collect_steps(policy, 60)
    [batch] = task.store.transitions(task.store.n_steps, sampler=Passes())
    for seen in (batch.observations, batch.next_observations):
        assert np.array_equal(seen["action_mask"], [*map(taxi.action_mask, seen["observation"])])
    assert np.array_equal(batch.actions, batch.observations["action_mask"].argmax(1))


def test_an_environment_with_no_mask_or_no_discrete_actions_is_refused():
    with pytest.raises(rltask.Error, match=r"key='action_mask', but .* has only \[\]"):
        ObserveActionMask(gymnasium.make("CartPole-v1")).reset()
    with pytest.raises(rltask.Error, match="Discrete actions"):
        ObserveActionMask(gymnasium.make("Pendulum-v1"))
