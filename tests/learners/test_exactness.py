"""A run that resumes in mid-episode has the metrics of an unbroken one.

`tools/resume_drill.py` does this with real kills, for more learners and environments.
"""

import gin
import pytest

from rltask import learners
from tests.learners.test_run import metrics
from tools.resume_drill import CASES, config_of


@pytest.mark.parametrize("case", ["PPO, CartPole", "DQN, recurrent"])
def test_a_run_that_resumes_after_every_epoch_equals_an_unbroken_one(
    case, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(learners.report, "plot", lambda *_: None)
    gin.parse_config(config_of(*CASES[case]))
    compiled = {}

    def make(task):
        """Takes over the first learner's jitted functions, which saves compiling them again."""
        learner = getattr(learners, CASES[case][0])(task)
        for name, value in vars(learner).items():
            if hasattr(value, "lower") and callable(value):
                vars(learner)[name] = compiled.setdefault(name, value)
        return learner

    learners.train(tmp_path / "unbroken", learner=make, n_epochs=4)
    for n_epochs in range(1, 5):
        learners.train(tmp_path / "broken", learner=make, n_epochs=n_epochs)
    assert (metrics(tmp_path / "broken"), caplog.text) == (metrics(tmp_path / "unbroken"), "")
