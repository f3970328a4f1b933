"""`rltask evaluate` and `rltask export`. They import JAX, which most commands do without."""

import contextlib
import importlib.util
import itertools
import json
import sys

import numpy as np
from tqdm import tqdm

from rltask.cli import interrupts, results, text
from rltask.cli.video import Video
from rltask.errors import MissingExtra
from rltask.values import checks


def evaluate(
    run: str,
    episodes: int,
    max_steps: int,
    seed: int,
    video: str | None,
    as_json: bool,
    allow: list[str],
    overwrite: bool,
) -> str:
    checks.integer("--episodes", episodes)
    checks.integer("--max-steps", max_steps)
    with contextlib.ExitStack() as stack:
        film = None if video is None else stack.enter_context(Video(video))
        target = None if video is None else results.new_file("--video", video, overwrite, [run])
        from rltask.learners import evaluation, load

        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Environments may print.
        agent = load(run, allow=allow, seed=seed)
        stack.callback(agent.task.close)
        interrupts.unwind_first()  # To delete the film's scratch file.
        played: list[evaluation.Episode] = []

        def watch() -> None:
            if film and not played:
                film.add(agent.task.env)

        each = itertools.islice(evaluation.episodes(agent, max_steps, watch), episodes)
        for episode in tqdm(each, total=episodes, unit="episode", leave=False, disable=None):
            played.append(episode)
        if film and target:
            film.finish(target)
    returns, steps, stopped = map(list, zip(*played, strict=True))
    mean, interval = float(np.mean(returns)), results.interval(returns)
    if as_json:
        about = {"learner": agent.name, "env": agent.env_name, "epoch": agent.epoch}
        found = {"episodes": episodes, "mean_return": mean, "interval": interval}
        lists = {"returns": returns, "lengths": steps, "stopped": sum(stopped)}
        return json.dumps(about | found | lists, indent=2)
    within = "" if interval is None else ", 95% interval {:,.2f} to {:,.2f}".format(*interval)
    lines = [
        f"{agent.name} on {text.cell(agent.env_name)}, after epoch {agent.epoch}: "
        f"mean return {mean:,.2f}{within}.",
        f"Episodes: {episodes:,}. Mean length: {np.mean(steps):,.0f}. "
        f"Returns: {min(returns):,.2f} to {max(returns):,.2f}.",
    ]
    if any(stopped):
        lines += [
            f"{sum(stopped):,} had not ended after {max(steps):,} steps, and counted as they were. "
            "To play on, raise --max-steps."
        ]
    return "\n".join(lines + [f"The first episode is in {video}."] * bool(video))


def export(run: str, file: str, allow: list[str], overwrite: bool) -> str:
    target = results.new_file("FILE", file, overwrite, [run])
    if not all(map(importlib.util.find_spec, ("flatbuffers", "jax.export"))):
        raise MissingExtra.of("export", "Exporting a policy")
    from rltask.learners import exporting, load
    from rltask.learners.agent import outline

    agent = load(run, allow=allow)
    with contextlib.closing(agent.task):
        policy = exporting.exported(agent)
    target.make_folder()
    target.publish([policy.serialize()])
    arguments, _ = policy.in_tree.unflatten(policy.in_avals)
    named = zip(("observations", "state", "rewards"), arguments, strict=False)
    return (
        f"{file} has the policy of {agent.name} on {text.cell(agent.env_name)}, after epoch "
        f"{agent.epoch}, for {', '.join(policy.platforms)}.\n"
        f"It takes {', '.join(f'{name} {outline(own)}' for name, own in named)}, "
        f"and returns {outline(policy.out_tree.unflatten(policy.out_avals))}."
    )
