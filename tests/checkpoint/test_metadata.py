import os

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rltask
from rltask import ReplayStore
from tests.helpers import assert_same


def through_a_save(metadata, folder):
    store = ReplayStore()
    store.metadata = metadata
    store.save(folder / "store")
    return ReplayStore.load(folder / "store").metadata


def test_plain_values_keep_their_types(tmp_path):
    metadata = {"a": [1, 2.5, True, None, "é", b"x", 2**100], (1, "k"): ("tuple", {3: np.int8(4)})}
    assert repr(through_a_save(metadata, tmp_path)) == repr(metadata)


def test_arrays_come_back_as_writable_numpy_arrays(tmp_path):
    strided = np.arange(6).reshape(2, 3).T
    loaded = through_a_save({"x": [strided, jnp.ones(2, jnp.bfloat16), np.zeros(())]}, tmp_path)
    assert_same(loaded, {"x": [strided, np.ones(2, jnp.bfloat16), np.zeros(())]})
    assert all(type(array) is np.ndarray and array.flags.writeable for array in loaded["x"])


def test_an_optimizers_state_keeps_its_names(tmp_path):
    state = optax.adam(0.1).init({"w": jnp.ones(2)})
    adam, empty = through_a_save({"state": state}, tmp_path)["state"]
    assert (adam.count, adam.mu["w"].tolist(), type(empty).__name__) == (0, [0, 0], "EmptyState")


@pytest.mark.parametrize("value", [print, {1, 2}, np.array(["text"])])
def test_what_cannot_be_saved_is_named_before_anything_is_written(tmp_path, value):
    with pytest.raises(rltask.Error, match=r"metadata\['a'\]\[0\]"):
        through_a_save({"a": [value]}, tmp_path)
    assert os.listdir(tmp_path) == []
