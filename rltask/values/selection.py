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
    leaves = [address for own in addresses.values() for address in own]
    own_paths = [path for path in paths if path.startswith(f"{member}/")]
    wanted = addresses_of(own_paths, member, leaves, argument, list(paths))
    return {
        name: [any(a[: len(w)] == w for w in wanted) for a in own]
        for name, own in addresses.items()
    }


def addresses_of(
    paths: Iterable[str], member: str, leaves: Iterable[nest.Address], argument: str, given: object
) -> list[nest.Address]:
    """Returns the keys that lead to the part of a member which each path names.

    Args:
        leaves: The addresses of all of the member's leaves.
        argument, given: The name and value by which a path that fits no part, or two, is refused.
    """
    parts: dict[str, set[nest.Address]] = {}  # A key may hold a slash, so a path may fit two.
    for part in {leaf[:depth] for leaf in leaves for depth in range(len(leaf) + 1)}:
        parts.setdefault("/".join(map(str, (member, *part))), set()).add(part)
    addresses: list[nest.Address] = []
    for path in paths:
        if path not in parts:
            hint = checks.did_you_mean(path, parts.keys() - {member})
            raise checks.refuse(argument, given, f"the store has no {path!r}.{hint}")
        if (n := len(parts[path])) > 1:
            raise checks.refuse(argument, given, f"{path!r} fits {n} parts. Rename one.")
        addresses += parts[path]
    return addresses
