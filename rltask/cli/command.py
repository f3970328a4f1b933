"""Arguments, exit codes, and errors without tracebacks."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import gin

from rltask import __version__, checkpoint, gin_files, kernel
from rltask.cli import agents, compare, convert, interrupts, picture, repair, summary
from rltask.errors import Error
from rltask.gin_files import in_force
from rltask.system.terminal import safe, say
from rltask.values import checks


def run() -> None:
    """The entry point of the process."""
    interrupts.leave_at_once()
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        interrupts.leave()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    try:
        say(arguments.pop("command")(**arguments))
        sys.stdout.flush()
    except BrokenPipeError:  # As after `rltask inspect PATH | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError) as error:
        say(f"rltask: error: {gin_files.without_gin_suffix(error)}", sys.stderr)
        return 1
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(safe(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="rltask", description="Train and use agents, and inspect, check or convert saves."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[..., str], about: str) -> argparse.ArgumentParser:
        """Adds a function of the command's name, which takes its arguments and returns a text."""
        own = commands.add_parser(run.__name__.lstrip("_"), help=about)
        own.set_defaults(command=run)
        return own

    train = command(_train, "train from a gin config, or resume")
    shipped = ", ".join(gin_files.shipped())
    train.add_argument("config", metavar="CONFIG", help=f"a gin file, or one of: {shipped}")
    train.add_argument(
        "--gin",
        dest="overrides",
        action="append",
        default=[],
        metavar="BINDING",
        help="a binding that overrides the config, such as RLTask.seed=1; may be repeated",
    )
    train.add_argument(
        "--output-dir", metavar="DIR", help="a folder or a URL; default: runs/<the config's name>"
    )
    train.add_argument("--tensorboard", action="store_true", help="also log to TensorBoard, in DIR")
    train.add_argument(
        "--seeds", type=int, nargs="+", metavar="N", help="train once with each, in DIR/seed_N"
    )

    scores = command(compare.compare, "list or draw the scores of runs, each over its seeds")
    scores.add_argument("runs", nargs="+", metavar="RUN", help="the DIR of an `rltask train`")
    scores.add_argument("--plot", metavar="FILE", help="also draw them, to a .png, .svg or .pdf")

    evaluate = command(agents.evaluate, "play a run's agent, and give its mean return")
    export = command(agents.export, "write a run's policy for jax.export")
    for own in (evaluate, export):
        own.add_argument("run", metavar="RUN", help="a run's directory")
        own.add_argument(
            "--allow",
            action="append",
            default=[],
            metavar="MODULE",
            help="a module that the run's config may import and call; may be repeated",
        )
    export.add_argument("file", metavar="FILE", help="such as policy.jax")
    evaluate.add_argument("--episodes", type=int, default=10, metavar="N", help="default: 10")
    evaluate.add_argument(  # Atari's own limit is 27,000.
        "--max-steps", type=int, default=30_000, metavar="N", help="of an episode; default: 30000"
    )
    evaluate.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    evaluate.add_argument(
        "--video", metavar="FILE", help="also film the first episode, to a .mp4, .webm or .gif"
    )
    evaluate.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    for own in (scores, evaluate, export):
        own.add_argument("--overwrite", action="store_true", help="replace FILE if it is there")

    saved, new = "a saved task, or a run's directory", "a file that is not there yet, or a folder"
    inspect = command(_inspect, "list or draw what a saved task holds")
    inspect.add_argument("path", metavar="PATH", help=saved)
    inspect.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    inspect.add_argument("--plot", metavar="FILE", help="also draw it, to a .png, .svg or .pdf")

    verify = command(repair.verify, "check every byte of a saved task")
    verify.add_argument("path", metavar="PATH", help=saved)

    recover = command(repair.recover, "copy the sound epochs out of a damaged save")
    recover.add_argument("path", metavar="PATH", help=saved)
    recover.add_argument("new", metavar="NEW", help=new)

    rewrite = command(convert.convert, "rewrite a saved task or a data set")
    rewrite.add_argument(
        "old",
        metavar="OLD",
        help="a save of ours or Trax's, minari:ID or its folder, or D4RL's .hdf5 or .npz",
    )
    rewrite.add_argument("new", metavar="NEW", help=f"{new}, or minari:ID")
    rewrite.add_argument("--compression", choices=["zstd"], help="for a NEW of ours")
    rewrite.add_argument(
        "--env",
        metavar="ID",
        help="has the time limit of an OLD of Trax's, and the spaces of a NEW of Minari's",
    )
    rewrite.add_argument("--no-infos", action="store_true", help="leave out a data set's infos")
    rewrite.add_argument(
        "--max-episode-steps",
        type=float,  # So that 1e3 will do.
        metavar="N",
        help="the time limit of an OLD of flat arrays that does not mark its timeouts",
    )
    return parser


def _train(
    config: str,
    overrides: list[str],
    output_dir: str | None,
    tensorboard: bool,
    seeds: list[int] | None,
) -> str:
    path = gin_files.find(config)
    folder = output_dir or os.path.join("runs", path.stem)
    overrides = overrides + ["train.tensorboard = True"] * tensorboard
    if seeds is None:
        return _train_once(path, overrides, folder)
    if any(re.search(r"\bRLTask\.seed\s*=", own) for own in overrides):
        raise checks.refuse("--seeds", seeds, "a --gin binds RLTask.seed too. Leave one out.")
    folders = {checks.seed(seed): os.path.join(folder, f"{compare.SEED}{seed}") for seed in seeds}
    for seed, own in folders.items():
        gin.clear_config()
        say(_train_once(path, [*overrides, f"RLTask.seed = {seed}"], own), sys.stderr)
    return compare.compare([folder])


def _train_once(path: Path, overrides: list[str], folder: str) -> str:
    from rltask import learners  # Imports JAX, which most commands do without.
    from rltask.learners import setup

    bindings = gin_files.Bindings()
    bindings.read(path, overrides)
    with bindings.explaining_errors():
        try:
            if not (env := in_force.name_in("RLTask", "env")):
                remedy = "Add: RLTask.env = 'CartPole-v1'"
                raise gin_files.ConfigError(f"{path} names no environment. {remedy}")
            learner = in_force.name_in("rltask.train", "learner") or setup.bound_learner()
            about = f"{learner.removeprefix('rltask.')} on {env}, from {path.name}"
            say(f"Training {about}, in {folder}, on the {kernel.name()} gather.", sys.stderr)
        finally:  # They may explain an error.
            for notice in bindings.notices:
                say(f"rltask: warning: {notice}", sys.stderr)
        interrupts.unwind_first()
        last = learners.train(folder)[-1]
    return (
        f"Epoch {last['epoch']}: mean return {last['mean_return']:.1f} after {last['steps']:,} "
        f"steps and {last['seconds']:.0f} s. The results are in {folder}."
    )


def _inspect(path: str, as_json: bool, plot: str | None) -> str:
    source = convert.saved_task(path)
    target = None if plot is None else picture.target_of(plot)
    store = checkpoint.load(source, checkpoint.Access.SCAN)
    episodes = summary.Episodes.of(store.snapshot())
    facts = summary.of(source, store, episodes)
    if target:
        picture.draw(store, episodes, path, *target)
    return json.dumps(facts, indent=2) if as_json else summary.as_text(facts)
