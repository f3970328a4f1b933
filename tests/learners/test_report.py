import csv

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rltask.cli import main
from tests.helpers import QUICK


def test_tensorboard_shows_each_row_once_also_of_epochs_before_it_was_asked_for(tmp_path):
    for epochs, more in ((1, []), (2, ["--tensorboard"]), (3, ["--gin=train.tensorboard=True"])):
        arguments = [*QUICK, *more, f"--gin=train.n_epochs={epochs}", f"--output-dir={tmp_path}"]
        assert main(["train", "cartpole_awr", *arguments]) == 0
    with open(tmp_path / "metrics.csv") as file:
        rows = list(csv.DictReader(file))
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("actor_loss")
    assert [event.step for event in events] == [int(row["steps"]) for row in rows]
    assert [e.value for e in events] == pytest.approx([float(row["actor_loss"]) for row in rows])
