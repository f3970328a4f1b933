import subprocess
import sys

import pytest

SCRIPT = """
import gc, signal
from rltask.cli import interrupts
signal.signal(signal.SIGINT, signal.default_int_handler)
interrupts.leave_at_once()
"""
IN_AN_IMPORT = """
try:
    signal.raise_signal(NUMBER)
except BaseException:
    pass
"""
IN_A_CALLBACK = """
interrupts.unwind_first()
gc.callbacks.append(lambda *_: signal.raise_signal(NUMBER))
gc.collect()
"""


@pytest.mark.parametrize(
    ("where", "number"), [(IN_AN_IMPORT, 15), (IN_A_CALLBACK, 2)], ids=["import", "callback"]
)
def test_a_signal_that_python_would_lose_still_ends_the_command(where, number):
    command = [sys.executable, "-c", f"NUMBER = {number}{SCRIPT}{where}print('went on')"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode - 128, result.stdout) == (number, "")
    assert "Traceback" not in result.stderr
