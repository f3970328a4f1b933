"""The benchmarks' own checks, and the copying of their tables into the docs."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tools import bench

ROOT = Path(__file__).parent.parent


@pytest.mark.skipif(not shutil.which("cc"), reason="The floor needs a C compiler.")
def test_the_grid_accepts_the_batches_of_the_store_and_of_the_floor():
    point = "--rows 20 --steps 2000 --writers 1 100 --batches 32 --kinds transitions slices"
    briefly = "--rounds 1 --turn 0 --no-fallback --peers"
    command = [sys.executable, ROOT / "tools/bench_grid.py", *point.split(), *briefly.split()]
    printed = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    assert printed.count("| slices |") == printed.count("| transitions |") == 2


def test_a_kept_table_replaces_only_the_one_with_its_head(tmp_path):
    (kept := tmp_path / "kept").mkdir()
    (kept / "one.md").write_text("Noise.\n\n| A | B |\n|---|---|\n| 3 | 4 |\n| 5 | 6 |\n")
    page = "Before.\n\n| A | B |\n|---|---|\n{}\nAfter.\n\n| A | C |\n|---|---|\n| 1 | 2 |\n"
    (readme := tmp_path / "README.md").write_text(page.format("| 1 | 2 |\n"))
    bench.write(kept, tmp_path)
    assert readme.read_text() == page.format("| 3 | 4 |\n| 5 | 6 |\n")
