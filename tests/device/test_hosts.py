import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_two_hosts_each_give_their_share_and_unequal_ones_are_refused():
    flags = {
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(ROOT),
    }
    # A proxy would take the connection to the coordinator off loopback.
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | flags
    command = ["sh", "tools/offline.sh", sys.executable, "tests/device/two_hosts.py"]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
