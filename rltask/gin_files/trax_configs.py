"""Telling a config that was written for Trax, and the statements in it that are not for us."""

import contextlib
import difflib
import re
import sys
from collections.abc import Iterable
from typing import Any

import gin

from rltask.gin_files import registry

SIGN = re.compile(  # In tokens, with a space between them.
    r"(?m)^ *((import|from) trax\b|(\w+ / )*trax \.|train_rl [.:])|@ (\w+ / )*trax \."
)
TASK = "trax.rl.task.RLTask"
_AGENTS = {"A2C", "A2CJoint", "AWR", "AWRJoint", "DQN", "ExpectedSarsa", "LoopAWR", "PPO"}
_AGENTS |= {"PPOJoint", "PolicyGradient", "SamplingAWR"}
_OTHER_AGENT = "%agent_of_trax"


def other_agent() -> str | None:
    """Returns the agent of Trax's that the present config is for, unless that is AWR."""
    with contextlib.suppress(ValueError):
        return str(gin.query_parameter(_OTHER_AGENT))
    return None


class Unknown(str):
    """Stands for a reference to a part of Trax that is not imported."""

    def problem(self) -> str:
        remedy = "Bind another value, or import Trax and call rltask.compat.parse_config_file."
        if "trax" in sys.modules:
            remedy = "Check its spelling, and that the config imports its module."
        return f"Nothing configurable is named {self!r}. {remedy}"


class Sieve:
    """Sifts a config of Trax's, and keeps the names of what it leaves out."""

    def __init__(self) -> None:
        self._skipped: dict[str, None] = {}
        self._chosen: Any = None  # The agent that it has Trax train.
        self._agents: set[str] = set()  # Those that it binds.

    def skips_import(self, module: str) -> bool:
        """Says whether a module is of Trax, which is slow to import, and not imported already."""
        if is_skipped := module.split(".")[0] == "trax" and "trax" not in sys.modules:
            self._skipped["the imports of trax"] = None
        return is_skipped

    def meant_by(self, name: str, argument: str, value: Any, context: Any) -> Any:
        """Returns the configurable that a binding is for, or None if it is to be skipped."""
        if f".{TASK}".endswith(f".{name}"):
            return registry.matches("RLTask")[0]
        self._agents |= {last := name.split(".")[-1]} & _AGENTS
        if argument in ("light_rl_trainer", "trainer_class"):
            self._chosen = value
        found = registry.matches(name, context)
        ours = {entry.name.lower(): entry for entry in registry.ours()}
        if name == "train" and name in ours and _is_near(argument, registry.parameters(ours[name])):
            return ours[name]  # Trax's `train` has none of our parameters. Its agents have some.
        if len(theirs := [e for e in found if not e.selector.startswith("rltask.")]) == 1:
            return theirs[0]
        ours_alone = ours.keys() - {"awr", "dqn", "ppo", "train"}
        if theirs or name.startswith("rltask.") or _is_near(last.lower(), ours_alone):
            return registry.configurable(name, context)
        self._skipped[name] = None
        return None

    def finish(self, source: str) -> list[str]:
        """Leaves for `other_agent` which one the config is for. Returns the notice, if any."""
        chosen = str(self._chosen or "")
        with contextlib.suppress(ValueError):
            chosen = str(gin.query_parameter(chosen)) if chosen.startswith("%") else chosen
        if others := sorted(set(re.findall(r"\w+", chosen)[-1:] or self._agents) - {"AWR"}):
            gin.bind_parameter(_OTHER_AGENT, others[0])
        notice = (
            f"{source} is a config of Trax's. Skipped as Trax's own: {', '.join(self._skipped)}."
        )
        if shared := [name for name in self._skipped if registry.matches(f"rltask.{name}")]:
            notice += f" To bind rltask's {shared[0]} there, write rltask.{shared[0]}."
        return [notice] if self._skipped else []


def _is_near(word: str, names: Iterable[str]) -> bool:
    return bool(difflib.get_close_matches(word, names, 1, 0.8))  # "rltsk" is, "evaltask" is not.
