"""A run that resumes in mid-episode has the metrics of an unbroken one.

`tools/resume_drill.py` does this with real kills, for more learners and environments.
"""

import gin
import pytest

from rltask import learners
from tests.learners.test_run import metrics
from tools.resume_drill import CASES, config_of


@pytest.mark.parametrize("case", ["PPO, CartPole", "DQN, recurrent"])
def test_a_run_that_resumes_equals_an_unbroken_one(case, tmp_path, caplog, no_curve):
    gin.parse_config(config_of(*CASES[case]))
    learners.train(tmp_path / "unbroken", n_epochs=4)
    for n_epochs in (3, 4):
        learners.train(tmp_path / "broken", n_epochs=n_epochs)
    assert (metrics(tmp_path / "broken"), caplog.text) == (metrics(tmp_path / "unbroken"), "")
