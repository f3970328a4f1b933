"""The tests of `tests/checkpoint/test_remote.py` on a real S3 server, and some that need one."""

import subprocess
import sys
import uuid

import numpy as np
import pytest

import rltask
from rltask import ReplayStore, Trajectory
from rltask.checkpoint.files import paths, remote
from tests.checkpoint.test_background import ROOT, assert_one_version, keep_saving
from tests.checkpoint.test_ownership import asides
from tests.checkpoint.test_remote import *  # noqa: F403
from tests.checkpoint.test_remote import assert_late_commit_is_refused, names
from tests.checkpoint.test_saving import changed_task, whole_version
from tests.helpers import assert_same, contents

SAVER = """
import contextlib, itertools, sys, rltask
from tests.checkpoint.test_background import keep_saving
for _ in range(12):
    try:
        keep_saving(sys.argv[1], int(sys.argv[2]), 4)
    except rltask.Error as error:
        assert "Another process saved" in str(error), error
"""


@pytest.fixture
def folder(server):
    return f"s3://bucket/{uuid.uuid4().hex}"


def test_two_processes_that_save_to_one_url_never_mix_nor_trouble_a_reader(url):
    keep_saving(url, 0, 1)
    savers = [subprocess.Popen([sys.executable, "-c", SAVER, url, n], cwd=ROOT) for n in "12"]
    seen = set()
    while any(saver.poll() is None for saver in savers):
        seen.add(assert_one_version(url))
    assert ([saver.returncode for saver in savers], len(seen) > 2) == ([0, 0], True)
    keep_saving(url, 0, 1)
    assert len(names(url)) == 3


def test_the_server_refuses_a_commit_that_comes_late(url, monkeypatch):
    assert_late_commit_is_refused(url, "IfMatch", monkeypatch)


def test_a_bucket_that_is_not_there_is_named(server):
    with pytest.raises(rltask.Error, match="s3://absent/task.pkl is missing"):
        ReplayStore.load("s3://absent/task.pkl")


def test_a_server_that_dies_within_an_upload_leaves_the_last_save(server, url, monkeypatch):
    store, noise = ReplayStore(), np.random.default_rng(0).bytes(40_000_000)
    store.add(Trajectory.from_arrays(np.zeros((2, 10**6), np.uint8), [0], [1]))
    store.save(url)
    before, upload = contents(store), remote.RemoteFile.publish
    store.add(
        Trajectory.from_arrays(np.frombuffer(noise, np.uint8).reshape(40, -1), *[[0] * 39] * 2), 1
    )

    def dying(chunks):
        for sent, chunk in enumerate(chunks):
            if sent == 30:  # Some 20 MB on, so that one part of the upload has arrived.
                server.kill()
            yield chunk

    with monkeypatch.context() as patch:
        patch.setattr(remote.RemoteFile, "publish", lambda file, own: upload(file, dying(own)))
        with pytest.raises(rltask.Error, match="Cannot save s3://.*connect"):
            store.save(url)
    server.start()
    assert_same(contents(ReplayStore.load(url)), before)
    store.save(url)
    assert_same(contents(ReplayStore.load(url)), contents(store))
    assert len(names(url)) == 3


def test_a_conditional_request_that_is_sent_twice_is_a_success(url, monkeypatch):
    task, call = changed_task(url), remote.RemoteFile._call

    def twice(*arguments, **options):
        if "IfMatch" in options or options.get("mode") == "create":
            call(*arguments, **options)
        return call(*arguments, **options)

    monkeypatch.setattr(remote.RemoteFile, "_call", twice)
    task.save_to_file(url)
    assert whole_version(url) == "new"


def test_another_save_and_an_empty_object_are_set_aside(url):
    paths.resolve(url).publish([])
    changed_task(url)
    ReplayStore().save(url)
    held = {paths.resolve(aside).read(1) and whole_version(aside) for aside in asides(url)}
    assert held == {b"", "old"}


def test_a_save_in_the_background_is_finished_though_the_program_has_ended(url):
    code = "import sys; from tests.helpers import *; "
    code += "task_of({e: [episode(e, 2)] for e in range(9)}).save_to_file(sys.argv[1], wait=False)"
    subprocess.run([sys.executable, "-c", code, url], cwd=ROOT, check=True, timeout=120)
    assert ReplayStore.load(url).n_steps == 18
