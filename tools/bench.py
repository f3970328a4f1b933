"""Runs the benchmarks and keeps what they print in runs/bench, or copies that into the docs.

bench.py [NAME ...]    runs tools/bench_NAME.py, by default all that need only the bench extra
bench.py --write       replaces each table of the docs with the kept one that has the same head
"""

import argparse
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KEPT, CHART = ROOT / "runs/bench", "performance.png"
NAMES = ("grid", "cliffs", "peers", "sequences", "goals", "fused", "device", "rings")
NAMES += ("learners", "collect", "saving", "datasets", "pixels", "sac")
TABLE = re.compile(r"^(\|.*)\n\|---.*\n(?:\|.*\n)*", re.MULTILINE)


def run(name: str) -> bool:
    """Returns whether it succeeded. Nothing is kept of one that fails."""
    KEPT.mkdir(parents=True, exist_ok=True)
    (path := KEPT / f"{name}.md").unlink(missing_ok=True)
    command = [sys.executable, "-u", ROOT / f"tools/bench_{name}.py"]
    command += ["--chart", KEPT / CHART] * (name == "grid")
    start, lines = time.perf_counter(), []
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    print(f"\n{name} took {time.perf_counter() - start:.0f} s.\n", flush=True)
    if not process.returncode:
        path.write_text("".join(lines), "utf-8")
    return not process.returncode


def write(kept: Path = KEPT, root: Path = ROOT) -> None:
    tables = {
        table[1]: table[0]
        for path in sorted(kept.glob("*.md"))
        for table in reversed([*TABLE.finditer(path.read_text("utf-8"))])  # A file's first wins.
    }
    unused = dict(tables)
    for page in [root / "README.md", *root.glob("docs/*.md")]:
        text = page.read_text("utf-8")
        for head in TABLE.findall(text):
            unused.pop(head, None)
        page.write_text(TABLE.sub(lambda table: tables.get(table[1], table[0]), text), "utf-8")
    if (kept / CHART).exists():
        shutil.copy(kept / CHART, root / "docs")
    print(f"Wrote {len(tables) - len(unused)} tables. No page has these:", *unused, sep="\n")


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    if options.write:
        write()
    elif failed := [name for name in options.names if not run(name)]:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
