"""Arguments, exit codes, and errors without tracebacks."""

import argparse
import importlib.metadata
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import gin

from rltask import checkpoint, gin_files
from rltask.cli import convert, interrupts, summary
from rltask.errors import Error
from rltask.store import kernel


def run() -> None:
    """The entry point of the process."""
    interrupts.leave_at_once()
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        interrupts.leave()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As after `rltask inspect PATH | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError) as error:
        print(f"rltask: error: {gin_files.without_gin_suffix(error)}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rltask", description="Train agents, and inspect or convert saves."
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("rltask"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train from a gin config, or resume")
    shipped = ", ".join(gin_files.shipped())
    train.add_argument("config", metavar="CONFIG", help=f"a gin file, or one of: {shipped}")
    train.add_argument(
        "--gin",
        action="append",
        default=[],
        metavar="BINDING",
        help="a binding that overrides the config, such as RLTask.seed=1; may be repeated",
    )
    train.add_argument("--output-dir", metavar="DIR", help="default: runs/<the config's name>")
    train.set_defaults(run=_train)

    inspect = commands.add_parser("inspect", help="list what a saved task holds")
    inspect.add_argument("path", metavar="PATH", help="a saved task, or a run's directory")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    inspect.set_defaults(run=_inspect)

    rewrite = commands.add_parser("convert", help="rewrite a task that Trax saved, in our format")
    rewrite.add_argument("old", metavar="OLD", help="its trajectories.pkl, or the folder of that")
    rewrite.add_argument("new", metavar="NEW", help="a file that is not there yet, or a folder")
    rewrite.set_defaults(run=lambda given: print(convert.convert(given.old, given.new)))
    return parser


def _train(arguments: argparse.Namespace) -> None:
    path = gin_files.find(arguments.config)
    folder = Path(arguments.output_dir or Path("runs") / path.stem)
    from rltask import learners  # Imports JAX, which the other commands do without.

    bindings = gin_files.Bindings()
    bindings.read(path, arguments.gin)
    for notice in bindings.notices:
        print(f"rltask: warning: {notice}", file=sys.stderr)
    if "env" not in gin.get_bindings("RLTask", resolve_references=False):
        raise gin_files.ConfigError(f"{path} names no environment. Add: RLTask.env = 'CartPole-v1'")
    print(f"Training {path.stem} in {folder}, on the {kernel.name()} gather.", file=sys.stderr)
    interrupts.unwind_first()
    with bindings.explaining_errors():
        last = learners.train(folder)[-1]
    print(
        f"Epoch {last['epoch']}: mean return {last['mean_return']:.1f} after {last['steps']:,} "
        f"steps and {last['seconds']:.0f} s. The results are in {folder}."
    )


def _inspect(arguments: argparse.Namespace) -> None:
    facts = summary.of(checkpoint.find(arguments.path))
    print(json.dumps(facts, indent=2) if arguments.json else summary.as_text(facts))
