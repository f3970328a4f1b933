import pickle

import numpy as np
import pytest
import zstandard

import rltask
from rltask import ReplayStore, RLTask, Trajectory
from rltask.checkpoint.format import compression
from tests.helpers import assert_same, contents, episode, flipping_each_byte, task_of


def test_real_pong_frames_shrink_twenty_times_and_come_back_exactly(tmp_path):
    task = RLTask("ALE/Pong-v5", 1, max_steps=400, num_stacked_frames=4, seed=0)
    task.save_to_file(tmp_path / "task.pkl", compression="zstd")
    assert 20 * sum(file.stat().st_size for file in tmp_path.iterdir()) < task.store.nbytes
    assert_same(contents(ReplayStore.load(tmp_path / "task.pkl")), contents(task.store))


def test_a_column_of_many_frames_is_a_list_that_any_python_reads(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(4, 700_001), dtype=np.uint8)
    store = task_of([Trajectory.from_arrays(noise, [0, 1, 2], [0, 0, 1])]).store
    store.save(tmp_path / "task.pkl", compression="zstd")
    frames = pickle.loads((tmp_path / "task_epoch0.pkl").read_bytes())["columns"]["observations"]
    assert b"".join(map(zstandard.decompress, frames["data"])) == noise.tobytes()
    assert_same(contents(ReplayStore.load(tmp_path / "task.pkl")), contents(store))


def test_parts_are_written_again_only_when_the_compression_changes(tmp_path):
    store, seen = task_of([episode(1, 2)]).store, []
    for codec in (None, "zstd", "zstd", None):
        store.save(tmp_path / "task.pkl", compression=codec)
        [part] = pickle.loads((tmp_path / "task.pkl").read_bytes())["epochs"][0]["parts"]
        seen.append((part["file"][10:], part.get("compression")))
        store = ReplayStore.load(tmp_path / "task.pkl")
    assert seen == [("0.pkl", None), ("0.1.pkl", "zstd"), ("0.1.pkl", "zstd"), ("0.pkl", None)]


def test_any_flipped_bit_is_reported(tmp_path):
    task_of([episode(1, 20)]).save_to_file(tmp_path / "task.pkl", compression="zstd")
    for _ in flipping_each_byte(tmp_path / "task_epoch0.pkl"):
        with pytest.raises(rltask.Error, match="task_epoch0.pkl is damaged"):
            ReplayStore.load(tmp_path / "task.pkl")


def test_a_frame_that_claims_too_much_is_not_unpacked():
    frame = zstandard.compress(bytes(compression.CHUNK + 1))
    reads = iter([pickle.BINBYTES + len(frame).to_bytes(4, "little"), frame + pickle.APPEND])
    with pytest.raises(ValueError, match="wrong size"):
        compression.Unpacker(lambda _: next(reads)).read_into(memoryview(bytearray(1)))


def test_a_plain_stores_compressed_save_is_not_mapped_by_reading_it_all(tmp_path):
    task_of([episode(1, 2)]).store.save(path := tmp_path / "task.pkl", compression="zstd")
    with pytest.raises(rltask.Error, match="mmap=True, but .* is compressed"):
        ReplayStore.load(path, mmap=True, compression="zstd")
