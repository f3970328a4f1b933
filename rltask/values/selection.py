"""Which leaves of a batch's members the `fields` of a stream or of a read ask for."""

from collections.abc import Iterable, Mapping, Sequence

from rltask.values import checks, nest

ALWAYS = ("mask", "keys", "weights", "segments", "first")


def checked(fields: object, members: Iterable[str], name: str = "fields") -> tuple[str, ...] | None:
    """Returns paths that each begin with a member's name, or None for all."""
    if fields is None:
        return None
    if isinstance(fields, str) or not isinstance(fields, Iterable):
        raise checks.refuse(name, fields, "it must be a list of paths, such as ['actions'].")
    paths, names = tuple(fields), list(members)
    for path in paths:
        if not isinstance(path, str) or path.partition("/")[0] not in names:
            hint = checks.did_you_mean(str(path).partition("/")[0], names)
            remedy = f"this batch has no {checks.brief(path)}.{hint or f' It has {names}.'}"
            remedy = remedy if name == "fields" else f"it takes only paths into {names}.{hint}"
            raise checks.refuse(name, fields, remedy)
    return paths


def chosen(
    paths: Sequence[str] | None,
    member: str,
    structures: Mapping[str, nest.Structure],
    argument: str = "fields",
) -> dict[str, list[bool]]:
    """Says of each leaf of some fields, which together make one member, whether it is asked for."""
    addresses = {name: structure.addresses() for name, structure in structures.items()}
    if paths is None or member in paths:
        return {name: [True] * len(own) for name, own in addresses.items()}
    parts: dict[str, set[tuple[object, ...]]] = {}  # A key may hold a slash, so a path may fit two.
    for address in (address for own in addresses.values() for address in own):
        for depth in range(1, len(address) + 1):
            parts.setdefault("/".join(map(str, (member, *address[:depth]))), set()).add(
                address[:depth]
            )
    wanted = set()
    for path in paths:
        if path.startswith(f"{member}/"):
            if len(found := parts.get(path, set())) != 1:
                problem = (
                    f"{path!r} fits {len(found)} parts. Rename one."
                    if found
                    else f"the store has no {path!r}.{checks.did_you_mean(path, parts)}"
                )
                raise checks.refuse(argument, list(paths), problem)
            wanted |= found
    return {
        name: [any(a[: len(w)] == w for w in wanted) for a in own]
        for name, own in addresses.items()
    }
