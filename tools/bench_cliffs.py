"""Times unusual inputs, rollouts and thousands of environments, each over its plain case.

It also measures memory, and what ten times the size costs. Linux only.

    bench_cliffs.py rollout 16,384    only the tables and rows whose names have one of these
"""

import argparse
import importlib
import sys
import traceback

import report
import timing

MODULES = ("inputs", "writes", "memory", "growth")


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("words", nargs="*")
    words, failed = parser.parse_args().words, []
    # They are imported here so that the fresh processes, which import this file, go without JAX.
    tables = [t for name in MODULES for t in importlib.import_module(f"cliffs.{name}").TABLES]
    for head, rows in tables:
        names = [name for name in rows if report.is_chosen(f"{head[0]}: {name}", words)]
        print(f"\n{report.head(*head)}\n" if names else "", end="")
        for name in names:
            try:
                cells = [c if isinstance(c, str) else timing.shown(c) for c in rows[name]()]
                print(report.line([name, *cells]), flush=True)
            except Exception:
                traceback.print_exc()
                failed.append(name)
    if failed:
        sys.exit(f"These failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
