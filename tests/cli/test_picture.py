import numpy as np
import pytest

from rltask import ReplayStore, Trajectory
from rltask.cli import main, picture, summary
from rltask.replay import core_of
from tests.helpers import write


def test_an_episode_counts_once_over_its_pieces():
    store = ReplayStore()
    writer = write(store, [0, 1, 2], rewards=[1, 2])
    write(store, [0, 1], "truncated")
    writer.step(0, 4, 3, terminated=True, epoch=5)
    episodes = summary.Episodes.of(core_of(store).snapshot())
    assert [own.tolist() for own in episodes] == [[5, 0], [1, 2], [3, 1], [7, 1], [1, 1]]


def test_ranges_leave_out_padding_and_count_what_is_not_finite():
    store = ReplayStore(gamma=0)
    store.add(Trajectory.from_arrays([[1, 5], [2, np.nan], [6, 7]], [3, 5], [1, 2]))
    assert picture.ranges_of(core_of(store).snapshot()) == [
        ("observations[0]", 1, 3, 6, 0),
        ("observations[1]", 5, 6, 7, 1),
        ("actions", 3, 4, 5, 0),
        ("rewards", 1, 1.5, 2, 0),
        ("returns", 1, 1.5, 2, 0),
    ]


@pytest.mark.parametrize("steps", [None, 0, 2])
def test_any_store_is_drawn_and_its_text_stays_text(tmp_path, steps):
    store = ReplayStore()
    if steps is not None:
        seen = {r"$\bad$ <b>": np.arange(steps + 1), "say": ["a"] * (steps + 1)}
        store.add(Trajectory.from_arrays(seen, [0] * steps, [1] * steps, terminated=True))
    store.save(tmp_path / "task.pkl")
    assert main(["inspect", str(tmp_path), "--plot", str(tmp_path / "new/a.svg")]) == 0
    drawn = (tmp_path / "new/a.svg").read_text()
    assert ("Episode lengths" in drawn, "<b>" in drawn) == (True, False)


def test_a_file_that_is_no_picture_is_not_replaced_by_one(tmp_path, capsys):
    ReplayStore().save(path := str(tmp_path / "task.pkl"))
    assert main(["inspect", path, "--plot", path]) == 1
    assert "must end in .png" in capsys.readouterr().err
