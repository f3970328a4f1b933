"""The two promises: what a release saved keeps opening, and its docs' programs keep working."""

import json
import pickle
import re
import shutil
from pathlib import Path

import gin
import pytest

import rltask
from tests.helpers import Counter, episode, run_python
from tests.release import record
from tests.test_docs import BLOCKS

DATA = Path(__file__).parents[1] / "data"
RELEASE = DATA / "release_0.1.0"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
PROGRAMS = {path.stem: path.read_text("utf-8") for path in sorted(RELEASE.glob("programs/*"))}


def named(kind):
    return [name for name in EXPECTED if name.startswith(kind)]


def assert_has(found, expected):
    """Later releases may add fields to a batch, and leaves to a learner."""
    if isinstance(expected, dict) and expected and not next(iter(expected)).isdigit():
        for key, value in expected.items():
            assert_has(found[key], value)
    elif isinstance(expected, dict):
        assert_has([*found.items()], [*expected.items()])
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_has(*pair)
    else:
        assert repr(found) == repr(expected)  # So that NaN equals NaN.


@pytest.mark.parametrize("name", named("pickles"))
def test_a_pickle_opens_whole(name):
    assert_has(record.facts(pickle.loads((RELEASE / name).read_bytes())), EXPECTED[name])


def test_a_pickled_task_goes_on_and_saves(tmp_path):
    task = pickle.loads((RELEASE / "pickles/task.pkl").read_bytes())
    task.collect_trajectories(lambda _: (0, None), 1, epoch_id=3)
    task.play(lambda _: (0, None))
    task.save_to_file(tmp_path / "task.pkl")
    loaded = rltask.RLTask(Counter(5), num_stacked_frames=2)
    loaded.init_from_file(tmp_path / "task.pkl")
    assert loaded.store.epochs == [1, 2, 3]
    assert record.facts(loaded) == record.facts(task)


@pytest.mark.parametrize("name", named("saves"))
def test_a_save_opens_whole_and_can_be_saved_over(name, tmp_path):
    path = shutil.copytree(RELEASE / "saves", tmp_path / "saves").parent / name
    for _ in range(2):
        store = rltask.ReplayStore.load(path)
        assert_has(record.facts(store), EXPECTED[name])
        store.save(path)


def test_a_saved_task_keeps_its_counters_and_limits():
    task = rltask.RLTask(Counter(5), [episode(0, 1)], num_stacked_frames=2)
    task.init_from_file(RELEASE / "saves/task.pkl")
    assert_has(record.facts(task), EXPECTED["pickles/task.pkl"])
    assert task.time_limit == 4


@pytest.mark.parametrize("name", [*named("trained"), "1/AWR", "2/DQN", "3/PPO"])
def test_a_run_resumes_with_its_learner_and_its_metrics(name, tmp_path, no_curve):
    source = RELEASE / name if name in EXPECTED else DATA / f"format_{name}"
    folder, learner = shutil.copytree(source, tmp_path / "run"), source.name
    gin.parse_config(record.config_of(learner))
    resumed = record.trained(folder, learner, 2)
    assert_has(resumed, EXPECTED.get(name, resumed))
    further = record.trained(folder, learner, 3)
    assert further["rows"][2]["steps"] > resumed["rows"][1]["steps"]
    assert further["state"] != resumed["state"]
    assert (folder / "metrics.csv").read_text().startswith((source / "metrics.csv").read_text())


@pytest.mark.parametrize("page", [page for page in PROGRAMS if page != "distributed"])
def test_the_programs_of_its_docs_keep_working(page, tmp_path):
    assert_keeps_working(page, tmp_path)


def assert_keeps_working(page, folder):
    """`tests/test_docs.py` runs those that are still the docs' own."""
    code = PROGRAMS[page]
    promised = re.findall(r"^ *print\(.*\)  # (.*)$", code, re.M)
    is_current = code == "\n".join(BLOCKS.get(f"{page}.md", ()))
    assert is_current or run_python(code, cwd=folder).splitlines() == promised
