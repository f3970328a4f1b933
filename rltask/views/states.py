"""A stream's state: which kind of stream it is, its place, and a checksum, in plain values."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from rltask.errors import InvalidData
from rltask.samplers.passes import Pass
from rltask.values import checks

Facts = dict[str, Any]  # What another stream must have alike in order to take a state.
_VERSION = 1


def sealed(facts: Facts, place: Any) -> dict[str, Any]:
    """Returns a state. It is text, since a generator's integers are too large for most formats."""
    given = {name: value for name, value in facts.items() if value}
    text = json.dumps([given, place], default=Pass.to_plain, separators=(",", ":"))
    return {"version": _VERSION, "stream": text, "crc32": zlib.crc32(text.encode())}


def opened(state: object, facts: Facts) -> Any:
    """Returns the place that a state holds, if it is whole and from a stream with these facts."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise checks.refuse("state", state, "it must be a dict that a stream's get_state returned.")
    if (version := checks.integer("state['version']", state["version"])) > _VERSION:
        raise InvalidData(f"This stream state has version {version}. Upgrade rltask to use it.")
    text = state.get("stream")
    crc = zlib.crc32(text.encode(errors="replace")) if isinstance(text, str) else -1
    if crc != checks.integer("state['crc32']", state.get("crc32", 0), 0):
        raise InvalidData(
            "This stream state is damaged: its checksum does not fit. Pass what get_state "
            "returned, unchanged."
        )
    theirs, place = json.loads(str(text))
    for name in facts | theirs:
        if (saved := theirs.get(name)) != (facts.get(name) or None):
            raise InvalidData(
                f"This state is from a stream with {name}={checks.brief(saved)}, but this one has "
                f"{name}={checks.brief(facts.get(name))}. Make the stream as that one was made."
            )
    return place
