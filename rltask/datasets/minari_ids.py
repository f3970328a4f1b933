"""Finding Minari, and a data set's folder in it."""

import re
from pathlib import Path
from typing import Any, TypeGuard

from rltask.errors import MissingExtra
from rltask.values import checks

KEY = "minari"  # In a store's metadata: all of a data set that its steps do not hold.


def import_minari() -> Any:
    try:
        import h5py  # noqa: F401
        import minari
        import PIL  # noqa: F401  Minari's storage imports it, but does not declare it.
    except ImportError:
        raise MissingExtra.of("minari", "A Minari data set") from None
    return minari


def is_id(given: object) -> TypeGuard[str]:
    pattern = r"([\w-]{2,}/([\w-]+/)*)?[\w-]+-v\d+"
    return isinstance(given, str) and re.fullmatch(pattern, given) is not None


def folder_of(name: str, dataset_id: object) -> Path:
    """Returns where a data set lies, or would. `name` is the argument's."""
    if not is_id(dataset_id):
        remedy = (
            "a Minari id looks like 'name-v0' or 'namespace/name-v0', with no one-letter namespace."
        )
        raise checks.refuse(name, dataset_id, remedy)
    return Path(import_minari().storage.get_dataset_path(dataset_id))
