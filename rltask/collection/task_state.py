"""What a save keeps of a task beside its steps, and what a task makes of that when it loads."""

from typing import Any, NamedTuple

from rltask import checkpoint, envs
from rltask.checkpoint import trax
from rltask.checkpoint.format import metadata
from rltask.collection import collect
from rltask.collection.player import Player
from rltask.envs.normalizers import Statistics
from rltask.episodes import stacks
from rltask.errors import Unfit
from rltask.replay import ReplayStore, around
from rltask.store import Store, TaskState
from rltask.system.atomic import setting
from rltask.values import checks, generators
from rltask.values.pickling import Plain

_COUNTERS = "n_trajectories", "n_interactions"


class Resumed(NamedTuple):
    """What a task is to take from a save."""

    settings: dict[str, Any]  # The player's attributes.
    statistics: Statistics | None
    episodes: Plain | None  # Those that were open.


def of(player: Player) -> TaskState:
    return {
        **{name: getattr(player, name) for name in ("seed", *_COUNTERS)},
        "env_name": envs.name_of(player.source, player.environment.env),
        **_identity(player),
        "max_steps": player.max_steps,
        "time_limit": player.time_limit,
        "info_keys": list(player.info_keys),
        "generators": [g.bit_generator.state for g in player.generators],
        "statistics": metadata.encode(player.normalizers.read()),
        "episodes": player.open_episodes(),
        "guessed_below": 0,
    }


def _identity(player: Player) -> TaskState:
    environment = player.environment
    spaces = {"observations": environment.observation_space, "actions": environment.action_space}
    outlines = {name: envs.spaces.outline(space) for name, space in spaces.items()}
    return {"env_id": envs.id_of(environment.env), "spaces": outlines}


def time_limits(player: Player) -> tuple[int | None, ...]:
    return player.time_limit, envs.time_limit_of(player.environment.env)


def fitted(loaded: Store, path: object, player: Player) -> Resumed:
    """Gives a loaded store the settings that a task is to go on with. It changes no task."""
    # A bare store has saved no state.
    blank: TaskState = {"statistics": None, "episodes": None, **dict.fromkeys(_COUNTERS, 0)}
    state = loaded.saved_task or of(player) | blank
    own, given = player.core, player.given
    with checkpoint.blaming(path):
        statistics = state["statistics"] and dict(metadata.decode(state["statistics"]))
        episodes = state.get("episodes") and dict(metadata.decode(state["episodes"]))
        difference = _difference(state, statistics, player)
        is_from_trax = bool(state["guessed_below"])
        trax.apply_time_limits(loaded, time_limits(player))
        info_keys = player.info_keys if given.info_keys else state["info_keys"] or ()
        settings = {
            **{name: checks.integer(name, state[name], 0) for name in _COUNTERS},
            "seed": checks.seed(state["seed"]),
            "max_steps": checks.optional_integer("max_steps", state["max_steps"]),
            # Without it, the saved max_steps would truncate where it used to cut.
            "time_limit": checks.optional_integer("time_limit", state["time_limit"])
            or player.time_limit,
            "generators": generators.Playing(*map(generators.restored, state["generators"])),
            "info_keys": collect.checked_info_keys(info_keys),
            "stack": player.stack if given.stack else stacks.covering(loaded.stack, "observations"),
        }
    if difference:
        raise Unfit(
            f"{path} was saved {difference}, so their steps would mix. Resume it in the same "
            "environment. To learn from its steps here all the same, pass its path as "
            "initial_trajectories.",
            "env",
        )
    if given.dtypes:
        loaded.fix_dtypes(own.schema.dtypes)
    source = own if given.limits or is_from_trax else loaded
    if given.limits or is_from_trax:  # Trax saved no limit, so its steps are like given ones.
        loaded.keep_epochs(() if given.limits else loaded.epochs())
    stack = own.stack if given.stack else loaded.stack
    loaded.configure(source.n_replay_epochs, source.max_replay_steps, stack)
    return Resumed(settings, statistics, episodes)


def take(player: Player, resumed: Resumed, loaded: Store, resume_episodes: bool = False) -> None:
    """Has a task go on from a store that `fitted` has taken."""
    with player.core.entered():
        player.core.become(loaded, setting(player, **resumed.settings))
    player.truncate()
    if resumed.statistics:
        player.normalizers.write(resumed.statistics)
    if resume_episodes and (resumed.episodes or len(player.core.snapshot().left_open)):
        player.resume(resumed.episodes or {"lost": "the save does not say how they began"})


def read(player: Player, path: checkpoint.StrPath | checkpoint.File) -> ReplayStore:
    """Returns a saved store, with the endings that the player's environment tells of."""
    core = checkpoint.load(path)
    with checkpoint.blaming(path):
        trax.apply_time_limits(core, time_limits(player))
    return around(core)


def _difference(state: TaskState, statistics: Statistics | None, player: Player) -> str:
    """Says how the saved environment differs from a task's, in all that both tell."""
    ours, spaces = _identity(player), state["spaces"] or {}
    pairs = [("in", state["env_id"], ours["env_id"])]
    pairs += [(f"with the {k}", spaces.get(k), own) for k, own in ours["spaces"].items()]
    for words, saved, own in pairs:
        if saved and own and saved != own:
            return f"{words} {checks.brief(saved)}, and this task has {checks.brief(own)}"
    if statistics is not None and not player.normalizers.fits(statistics):
        return "with other normalising wrappers than this task has"
    return ""
