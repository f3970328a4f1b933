"""Keeps a Ray cluster of the tests' or the benchmarks' from looking beyond loopback."""

import os
from pathlib import Path


def quieten(home: Path) -> None:
    """Call it before Ray is imported. `home` is a scratch folder."""
    # Without this file the head asks each cloud's metadata address whether it runs there.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        HOME=str(home),
        RAY_TMPDIR=str(home),  # So that no cluster of the user's is found and joined.
        AWS_EC2_METADATA_DISABLED="true",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Or 127.0.0.1 is swapped for a detected address.
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="off",
    )
