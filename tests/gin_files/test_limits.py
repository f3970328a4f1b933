"""Each limit gives a short refusal, under a cap on memory and time."""

import os

import gin
import pytest

from rltask import gin_files
from tests.helpers import refusals_under_caps


def refusal(folder, name="c.gin"):
    """The files are found through a search path of gin's, which is the longest way to them."""
    setup = f"import gin, rltask.gin_files; gin.add_config_file_search_path({str(folder)!r})"
    [message] = refusals_under_caps(f"rltask.gin_files.parse_config_file({name!r})", setup=setup)
    return message


def macros(count, value):
    lines = [f"m{i} = {value.replace('%', f'%m{i + 1}')}" for i in range(count)]
    return "\n".join(["RLTask.info_keys = %m0", *lines, f"m{count} = 1"])


TEXTS = {
    "a macro in itself": ("A = %A", "line 1: %A is defined by itself"),
    "a ring of macros": (
        "RLTask.seed = %a\na = %b\nb = [%c]\nc = {1: %a}",
        "line 4: %a is defined",
    ),
    "a call in itself": ("RLTask.env = @RLTask()", "line 1: @RLTask() is defined by itself"),
    "a call through a macro": ("a = @RLTask()\nRLTask.env = %a", "is defined by itself"),
    "brackets": (f"a = {'[' * 5000}{']' * 5000}", "line 1: This value is nested more than 50"),
    "a chain of macros": (macros(5000, "%"), "nested more than 50 deep"),
    "brackets in macros": (macros(40, f"{'[' * 40}%{']' * 40}"), "nested more than 50 deep"),
    "macros that double": (macros(30, "[%, %]"), "nested more than 50 deep"),
    "macros that double less deeply": (macros(22, "[%, %]"), "more than 100,000 values"),
    "a long list": (f"a = [{'1,' * 500_000}]", "more than 50,000 tokens"),
    "many lines": ("a=1\n" * 250_000, "more than 50,000 tokens"),
    "strings that adjoin": (f"a = {repr('x' * 40) * 20_000}", "Over 200 strings adjoin"),
    "an endless string": ("a = '''" + "\n" * 1_000_000, "EOF in multi-line string"),
    "a long name": (f"{'a' * 1_000_000}.b = 1", "Nothing configurable is named"),
    "a long path": (f"include '{'a/' * 500_000}'", "c.gin, line 1: "),
    "a long scope": (f"RLTask.seed = @{'a/' * 20_000}RLTask()", "nested more than 50 deep"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_text_beyond_a_limit_is_refused(tmp_path, name):
    text, message = TEXTS[name]
    (tmp_path / "c.gin").write_text(text)
    assert message in refusal(tmp_path)


@pytest.mark.parametrize(("count", "times"), [(30, 2), (1000, 1)])
def test_includes_that_multiply_or_go_on_are_refused(tmp_path, count, times):
    for i in range(count + 1):
        (tmp_path / f"{i}.gin").write_text(f"include '{i + 1}.gin'\n" * times * (i < count))
    assert "more than 200 files" in refusal(tmp_path, "0.gin")


def test_a_file_of_3_gib_is_refused(tmp_path):
    with (tmp_path / "c.gin").open("wb") as file:
        file.truncate(3 * 2**30)
    assert "more than 1,048,576 bytes" in refusal(tmp_path)


def test_a_silent_pipe_or_an_endless_device_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe.gin")
    (tmp_path / "c.gin").write_text("include '/dev/zero'")
    assert "pipe.gin is a pipe or a device" in refusal(tmp_path, "pipe.gin")
    assert "line 1: The config has more than 1,048,576 bytes" in refusal(tmp_path)


def test_a_pipe_that_has_a_writer_is_read():
    source, sink = os.pipe()
    with open(sink, "w") as file:
        file.write("RLTask.gamma = 0.5")
    with open(source):
        gin_files.parse_config_file(f"/dev/fd/{source}")
    assert gin.query_parameter("RLTask.gamma") == 0.5


@pytest.mark.parametrize("text", [macros(49, "%"), macros(1, f"{'[' * 47}%{']' * 47}")])
def test_a_value_just_within_the_limit_of_depth_can_be_used(tmp_path, text):
    (tmp_path / "c.gin").write_text(text)
    gin_files.parse_config_file(tmp_path / "c.gin")
    assert str(gin.get_bindings("RLTask")["info_keys"]).strip("[]") == "1"
    assert "info_keys" in gin.config_str()
