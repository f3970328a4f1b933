import csv
import types

import gin
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rltask
from rltask import learners
from rltask.checkpoint.files import paths
from rltask.cli import main
from rltask.learners import report
from tests.helpers import QUICK


def test_tensorboard_shows_each_row_once_also_of_epochs_before_it_was_asked_for(tmp_path, no_curve):
    for epochs, more in ((1, []), (2, ["--tensorboard"]), (3, ["--gin=train.tensorboard=True"])):
        arguments = [*QUICK, *more, f"--gin=train.n_epochs={epochs}", f"--output-dir={tmp_path}"]
        assert main(["train", "cartpole_awr", *arguments]) == 0
    with open(tmp_path / "metrics.csv") as file:
        rows = list(csv.DictReader(file))
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("actor_loss")
    assert [event.step for event in events] == [int(row["steps"]) for row in rows]
    assert [e.value for e in events] == pytest.approx([float(row["actor_loss"]) for row in rows])


@pytest.mark.parametrize("name", ["=1+1", " @SUM(1)", "-loss", "+x", "a\nb", "\x1b[2J"])
def test_a_metric_whose_name_would_not_stay_text_is_refused(name, tmp_path):
    learner = types.SimpleNamespace(state=(), train_epoch=lambda _: ([], {name: 0}))
    gin.parse_config("RLTask.env = 'CartPole-v1'")
    with pytest.raises(rltask.Error, match="would not read as text"):
        learners.train(tmp_path, learner=lambda _: learner, n_epochs=1)


def test_such_a_name_in_an_earlier_releases_rows_is_quoted(tmp_path):
    report.write_metrics(paths.resolve(tmp_path / "task.pkl"), [{"epoch": 1, "=1+1": 0}])
    assert (tmp_path / "metrics.csv").read_text() == "epoch,'=1+1\n1,0\n"
