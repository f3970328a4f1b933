import contextlib

import pytest

from rltask import ReplayStore
from rltask.cli.command import main
from tests.helpers import QUICK

EVIL = "a\x1b]0;b\x07\r\x9b\u202e"


@pytest.mark.parametrize(
    "command",
    [
        ["inspect", f"{EVIL}/missing.pkl"],
        ["verify", f"{EVIL}.pkl"],
        ["convert", f"{EVIL}.pkl", f"new{EVIL}.pkl"],
        ["inspect", "x", EVIL],
        ["train", EVIL],
        ["train", "cartpole_awr", "--output-dir", EVIL, *QUICK[:3]],
    ],
    ids=lambda command: command[0],
)
def test_a_path_cannot_drive_the_terminal(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ReplayStore().save(f"{EVIL}.pkl")
    with contextlib.suppress(SystemExit):
        main(command)
    printed = "".join(capsys.readouterr())
    assert r"a\x1b]0;b\x07\r\x9b\u202e" in printed
    assert not set(printed) & set("\x1b\x07\x9b\u202e")
