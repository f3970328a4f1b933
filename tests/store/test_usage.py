import numpy as np
import pytest

from rltask import ReplayStore, Trajectory
from rltask.samplers import Prioritized
from rltask.store.columns import tier
from rltask.system import memory

ROW = 4096


@pytest.fixture(autouse=True)
def small_memory(monkeypatch):
    monkeypatch.setattr(tier, "HOT_BYTES", 64 << 10)
    monkeypatch.setattr(memory, "available", lambda: 1 << 30)


def filled(steps=2000, is_noise=False, **options):
    store, generator = ReplayStore(**options), np.random.default_rng(0)
    for start in range(0, steps, 50):
        pixels = generator.integers(256 if is_noise else 1, size=(51, ROW), dtype=np.uint8)
        seen = {"pixels": pixels, "mission": ["go" * 500] * 51, "n": np.arange(51) + start}
        store.add(Trajectory.from_arrays(seen, np.zeros(50), np.zeros(50)))
    return store


def test_memory_usage_counts_what_is_in_memory_and_not_what_is_in_files(tmp_path):
    (plain := filled()).save(path := tmp_path / "task.pkl")
    raw = 2040 * ROW
    for store, least, most in (
        (plain, 1, 1.3),
        (filled(compression="zstd"), 0.0001, 0.1),
        (filled(is_noise=True, compression="zstd"), 1, 1.1),
        (filled(directory=tmp_path), 0, 0.15),
        (ReplayStore.load(path, mmap=True), 0, 0),
    ):
        assert least * raw <= store.memory_usage()["observations/pixels"] <= most * raw
    assert ReplayStore().memory_usage().keys() == {"tables"}


def test_memory_usage_counts_text_once_and_has_tables_and_priorities():
    store = ReplayStore()
    seen = {
        "shared": ["go" * 500] * 1001,
        "own": [b"%900d" % i for i in range(1001)],
    }
    store.add(Trajectory.from_arrays(seen, np.zeros(1000), np.zeros(1000)))
    before = store.memory_usage()
    assert before["observations/shared"] < 50_000
    assert 900_000 < before["observations/own"] < 1_000_000
    next(store.transitions(1, sampler=Prioritized()))
    after = store.memory_usage()
    assert ("priorities" in before, 16_000 < after["priorities"] < 32_000) == (False, True)
    assert after["tables"] > before["tables"] + 8000  # The sum tree.


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"max_replay_steps": 200_000}, None),
        ({"steps": 50}, 'compression="zstd" for images, or a directory'),
        ({}, "4.1 GB more memory, and 1.1 GB are free"),
        ({"compression": "zstd"}, None),
        ({"compression": "zstd", "is_noise": True}, "a directory besides compression"),
        ({"directory": "", "is_noise": True}, None),
        ({"directory": "", "max_replay_steps": 10**12}, "store less text"),
    ],
)
def test_a_cap_that_cannot_fit_gets_one_warning(tmp_path, caplog, options, remedy):
    options = {"steps": 600, "max_replay_steps": 10**6} | options
    store = filled(**options | {"directory": tmp_path if "directory" in options else None})
    assert store.n_steps == options["steps"]
    assert [remedy in record.message for record in caplog.records] == [True] * bool(remedy)


def test_a_writers_first_step_gets_the_warning_and_large_cells_a_later_one(caplog):
    (writer := ReplayStore(max_replay_steps=10**6).writer()).reset(np.zeros(ROW))
    writer.step(0, 0, np.zeros(ROW))
    assert len(caplog.records) == 1
    (writer := ReplayStore(max_replay_steps=10**6).writer()).reset(b"")
    for step in range(3000):
        writer.step(0, 0, bytes(2000) + b"%d" % step)
    assert len(caplog.records) == 2
