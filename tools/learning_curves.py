"""Trains one config on several seeds, one after another, and prints each final row."""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--gin", action="append", default=[], metavar="BINDING")
    arguments = parser.parse_args()
    print("| Seed | Epochs | Steps | Mean return | Seconds, with start-up |\n|---|---|---|---|---|")
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            bindings = [f"--gin={binding}" for binding in (*arguments.gin, f"RLTask.seed={seed}")]
            command = ["-m", "rltask", "train", arguments.config, "--output-dir", folder, *bindings]
            start = time.monotonic()
            result = subprocess.run([sys.executable, *command], capture_output=True, text=True)
            seconds = time.monotonic() - start
            if result.returncode:
                sys.exit(result.stderr)
            *_, last = csv.DictReader((Path(folder) / "metrics.csv").read_text().splitlines())
        figures = f"{int(last['steps']):,} | {float(last['mean_return']):.1f} | {seconds:.0f}"
        print(f"| {seed} | {last['epoch']} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
