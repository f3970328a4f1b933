"""Telling a config that was written for Trax, and the statements in it that are not for us."""

import contextlib
import difflib
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gin
from gin import config_parser

from rltask.gin_files import registry
from rltask.gin_files.files import Place

_SIGN = re.compile(
    r"""^[ \t]*(?:(?:import|from)[ \t]+trax\b | (?:\w+/)*trax\. | train_rl[.:])
    | ^[^\#'"\n]*@(?:\w+/)*trax\.""",
    re.MULTILINE | re.VERBOSE,
)
TASK = "trax.rl.task.RLTask"
_TASK_NAMES = ("RLTask", "task.RLTask", "rl.task.RLTask", TASK)
_AGENTS = {"A2C", "A2CJoint", "AWR", "AWRJoint", "DQN", "ExpectedSarsa", "LoopAWR", "PPO"}
_AGENTS |= {"PPOJoint", "PolicyGradient", "SamplingAWR"}
AGENT_ARGUMENTS = ("light_rl_trainer", "trainer_class")  # Of train_rl.
_OTHER_AGENT = "%agent_of_trax"
_NEAR = 0.8  # "RLTsk" is nearer to "RLTask" than this, and Trax's "EvalTask" is not.


def other_agent() -> str | None:
    """Returns the agent of Trax's that the present config is for, unless that is AWR."""
    with contextlib.suppress(ValueError):
        return str(gin.query_parameter(_OTHER_AGENT))
    return None


def is_for_trax(text: str) -> bool:
    return bool(_SIGN.search(text.replace("\r", "\n")))


class Skipped:
    """Sifts a config of Trax's, and keeps the names of what it leaves out."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}
        self.agents: set[str] = set()  # Those that it binds, ...
        self.chosen: str | None = None  # ... and the one that it has Trax train.

    def sift(self, statement: Any) -> Any:
        """Returns the statement as it is to be applied, or None."""
        if isinstance(statement, config_parser.ImportStatement):
            # Trax takes long to import, so it is left alone unless the program uses it anyway.
            if statement.module.split(".")[0] != "trax" or "trax" in sys.modules:
                return statement
            self._names["the imports of trax"] = None
            return None
        argument = getattr(statement, "arg_name", None)  # None for a block, and "" for a macro.
        if argument == "":
            return statement
        self.agents.update({statement.selector.rpartition(".")[2]} & _AGENTS)
        if selector := _meant_by(statement.selector, argument):
            return statement._replace(selector=selector)
        if argument:
            self._names[statement.selector] = None
        return None

    def note_agent(self) -> None:
        """Leaves for `other_agent` which one the config is for. Gin forgets it with the rest."""
        if others := sorted(({self.chosen} if self.chosen else self.agents) - {"AWR"}):
            gin.bind_parameter(_OTHER_AGENT, others[0])

    def notices(self, path: Path) -> list[str]:
        if not self._names:
            return []
        notice = f"{path} is a config of Trax's. Skipped as Trax's own: {', '.join(self._names)}."
        if shared := [name for name in self._names if registry.matches(f"rltask.{name}")]:
            notice += f" To bind rltask's {shared[0]} there, write rltask.{shared[0]}."
        return [notice]


def _meant_by(selector: str, argument: str | None) -> str:
    """Returns the configurable that Trax's name for it stands for here, or ""."""
    if selector in _TASK_NAMES:
        return "RLTask"
    matches = registry.matches(selector)
    if selector.startswith("rltask."):
        return selector
    if foreign := [name for name in matches if not name.startswith("rltask.")]:
        return foreign[0] if len(foreign) == 1 else selector
    if matches == ["rltask.train"] and argument in registry.parameters(
        registry.configurable("train")
    ):
        return selector  # Trax's `train` has none of our parameters. Its learners have some.
    name = selector.rsplit(".", 1)[-1].lower()
    if difflib.SequenceMatcher(None, name, "rltask").ratio() >= _NEAR:
        raise ValueError(f"Nothing configurable is named {selector!r}. Did you mean 'RLTask'?")
    return ""


class Needs(NamedTuple):
    """What a binding's value refers to."""

    place: Place
    macros: list[str]
    unknown: list[str]


def check_needs(bindings: Mapping[tuple[str, str, str], Needs]) -> dict[str, Place]:
    """Refuses a binding that needs what was skipped. Returns where each needed macro is used.

    The keys are (scope, selector, argument), where a macro has no argument.
    """
    macros = {"/".join(filter(None, key)): v for key, v in bindings.items() if not key[2]}
    left, used = [needs for key, needs in bindings.items() if key[2]], {}
    while left:
        place, names, unknown = left.pop()
        if unknown:
            remedy = (
                "Check its spelling, and that the config imports its module."
                if "trax" in sys.modules
                else "Bind another value, or import Trax and call rltask.compat.parse_config_file."
            )
            raise place.error(f"Nothing configurable is named {unknown[0]!r}. {remedy}")
        for name in names:
            if name not in used:
                used[name] = place
                left += [macros[name]] if name in macros else []
    return used
