"""What differs between systems. `make test-windows` runs these on Windows's Python too."""

import os
import sys
import threading

import pytest

import rltask
from rltask.checkpoint.files import local, paths
from rltask.errors import InvalidArgument
from tests.helpers import episode


def test_a_save_waits_for_a_reader_that_keeps_its_manifest_from_being_replaced(
    tmp_path, monkeypatch
):
    def as_on_windows(source, target):
        if target == reader.name and not reader.closed:
            threading.Timer(0.02, reader.close).start()
            if os.name != "nt":
                raise PermissionError("Access is denied")
        replace(source, target)

    store, path, replace = rltask.ReplayStore(), tmp_path / "task.pkl", os.replace
    store.save(path)
    store.add(episode(0, 3))
    monkeypatch.setattr(local, "_BUSY_SECONDS", 10)
    monkeypatch.setattr(os, "replace", as_on_windows)
    with open(os.path.realpath(path), "rb") as reader:
        store.save(path)
        assert reader.closed
    assert rltask.ReplayStore.load(path).n_steps == 3


def test_a_drive_is_no_url_and_a_url_has_no_backslashes(monkeypatch):
    assert not paths.is_url("C://runs/task.pkl")
    with pytest.raises(InvalidArgument, match="pathlib drops one"):
        paths.resolve(r"s3:\bucket\task.pkl")
    with monkeypatch.context() as patch:
        patch.setattr(os, "sep", "\\")
        file = paths.resolve(r"memory://bucket/run\task.pkl")
    assert (file.folder, file.name) == ("memory://bucket/run", "task.pkl")


def test_windows_refuses_to_map_files_by_name(tmp_path, monkeypatch):
    rltask.ReplayStore().save(tmp_path / "task.pkl")
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(InvalidArgument, match="mmap=True, but Windows"):
        rltask.ReplayStore.load(tmp_path / "task.pkl", mmap=True)
    with pytest.raises(InvalidArgument, match="directory=.*Windows"):
        rltask.ReplayStore(directory=tmp_path)
