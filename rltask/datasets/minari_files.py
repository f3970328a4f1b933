"""A Minari data set's files: finding them by id or path, and checking them before they are read."""

import io
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from rltask.datasets import array_files, sizes
from rltask.errors import MissingExtra
from rltask.values import checks

MAIN, ABOUT = "main_data.hdf5", "metadata.json"
DISCOUNT = "rltask_step_discount"  # An info. One named "discount" may mean anything.
LARGEST_ABOUT = 64 << 20  # It spells out each pixel's bounds.
KEY = "minari"  # In a store's metadata: all of a data set that its steps do not hold.
_LEAST_ENTRY = 128  # An HDF5 array takes more bytes of a file than that. A link to one does not.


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


def data_folder(path: object) -> Path | None:
    """Returns the `data` folder, if the path is that, a file of it, or the data set's folder."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        return None
    given = Path(os.path.expanduser(path))
    for folder in [given.parent] if given.name in (MAIN, ABOUT) else [given, given / "data"]:
        has_episodes = os.path.isfile(folder / MAIN) or os.path.isdir(folder / "0")  # Or Arrow's.
        if has_episodes and os.path.isfile(folder / ABOUT):
            return folder
    return None


def read_about(folder: Path) -> dict[str, Any]:
    """Returns the data set's metadata, if that counts the episodes that are there."""
    if (size := (folder / ABOUT).stat().st_size) > LARGEST_ABOUT:
        raise ValueError(f"its {ABOUT} has {size:,} bytes, and the limit is {LARGEST_ABOUT:,}")
    about = dict(json.loads((folder / ABOUT).read_bytes()))
    if about.get("data_format") != "hdf5":
        held = sum(name.isdigit() for name in os.listdir(folder))
    elif size := (folder / MAIN).stat().st_size:
        with array_files.open_hdf5(str(folder / MAIN), size // _LEAST_ENTRY) as file:
            held = sum(name.startswith("episode_") for name in file)
    else:
        held = 0
    if about.get("total_episodes") != held:
        raise ValueError(
            f"it holds {held:,} episodes, but total_episodes in its {ABOUT} is "
            f"{about.get('total_episodes')}. Fetch it again, or correct that"
        )
    return about


def check_episodes(dataset: Any) -> None:
    """Refuses HDF5 episodes that lie in other files, or are larger than the file or the memory."""
    if dataset.storage.FORMAT != "hdf5" or not len(dataset):
        return
    path = Path(dataset.storage.data_path) / MAIN
    size, nbytes, steps = path.stat().st_size, [], []
    spaces = {"observations": dataset.observation_space, "actions": dataset.action_space}
    images = dict(_images(spaces)) if dataset.storage.jpeg_encoding else {}
    total, chunks, room = 0, 0, size // _LEAST_ENTRY
    with array_files.open_hdf5(str(path), room) as file:
        for index in dict.fromkeys(dataset.episode_indices):
            before, episode = total, file[f"episode_{index}"]
            for name, item in array_files.datasets_of(episode, room):
                pixels = len(item) * math.prod(images[name]) if name in images else 0
                own, n_chunks = array_files.cost_of(item)
                total, chunks, room = total + own + pixels, chunks + n_chunks, room - 1
                sizes.check_ratio(total, chunks, size)
                if pixels:
                    _check_frames(f"episode_{index}/{name}", item, images[name])
            nbytes.append(total - before)
            steps.append(episode["rewards"].size)
    sizes.check_room(np.array(nbytes), np.array(steps))


def _images(space: Any, prefix: str = "") -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields the name and shape of each part that Minari keeps as JPEG."""
    from minari.dataset.minari_storage import is_image_space

    parts = getattr(space, "spaces", space)
    if isinstance(parts, tuple):
        parts = {f"_index_{i}": part for i, part in enumerate(parts)}
    if isinstance(parts, dict):
        for key, part in parts.items():
            yield from _images(part, f"{prefix}{key}/")
    elif is_image_space(space):
        yield prefix[:-1], space.shape


def _check_frames(name: str, item: Any, shape: tuple[int, ...]) -> None:
    """Refuses frames that are not JPEGs of their space's size.

    Minari would decode any format and size, and Pillow hands some formats to other programs.
    """
    from PIL import JpegImagePlugin

    for frame in item[()]:
        if (found := JpegImagePlugin.JpegImageFile(io.BytesIO(frame)).size[::-1]) != shape[:2]:
            raise ValueError(f"{name} has a frame of {found}, but its space has shape {shape}")
