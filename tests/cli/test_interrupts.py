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
    signal.raise_signal(signal.SIGINT)
except BaseException:
    pass
"""
IN_A_CALLBACK = """
interrupts.unwind_first()
gc.callbacks.append(lambda *_: signal.raise_signal(signal.SIGINT))
gc.collect()
"""


@pytest.mark.parametrize("where", [IN_AN_IMPORT, IN_A_CALLBACK], ids=["import", "callback"])
def test_an_interrupt_that_python_would_lose_still_ends_the_command(where):
    command = [sys.executable, "-c", SCRIPT + where + "print('went on')"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, "Traceback" in result.stderr) == (130, "", False)
