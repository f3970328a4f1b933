import gin
import pytest

import rltask
from rltask import RLTask
from rltask.distributed import RayCollector
from rltask.learners import DQN
from rltask.learners.remote import Team
from tests.helpers import Counter

RUNNERS, SHARDS = "RayCollector.n_runners = 8", "ShardedStore.n_shards = 3"


@pytest.mark.parametrize(
    ("binding", "collector", "message"),
    [
        (RUNNERS, None, "RayCollector.n_runners is bound.*train.collector = @RayCollector"),
        (SHARDS, None, "ShardedStore.n_shards is bound.*train.store = @ShardedStore"),
        (SHARDS, RayCollector, "train.store = @ShardedStore"),
    ],
)
def test_bindings_for_ray_that_a_run_would_ignore_are_refused(binding, collector, message):
    gin.parse_config(binding)
    with pytest.raises(rltask.Error, match=message):
        Team(RLTask(Counter, []), collector, None, None).learner(DQN)


def test_they_are_allowed_beside_a_none_and_for_a_learner_that_makes_its_own_actors():
    gin.parse_config([RUNNERS, SHARDS])
    team = Team(task := RLTask(Counter, []), None, None, None)
    assert team.learner(lambda task: task) is task
    gin.parse_config("train.collector = None")
    assert team.learner(lambda task, collector=None, store=None: task) is task
