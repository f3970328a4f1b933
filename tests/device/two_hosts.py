"""Two JAX processes on CPU devices. `test_hosts.py` runs this through tools/offline.sh."""

import inspect
import os
import socket
import subprocess
import sys


def host(port, me):
    import jax
    import numpy as np
    import pytest
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    import rltask
    from rltask.device import prefetch

    address = f"127.0.0.1:{port}"
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    if "cluster_detection_method" not in inspect.signature(jax.distributed.initialize).parameters:
        # JAX 0.4.23 seeks no cluster once all is given. Its Gloo hangs with two devices a process.
        options, os.environ["XLA_FLAGS"] = {"local_device_ids": [0]}, ""
        jax.config.update("jax_cpu_enable_gloo_collectives", True)
    jax.distributed.initialize(address, 2, me, initialization_timeout=60, **options)
    mesh = Mesh(np.array(jax.devices()).reshape(2, -1), ("hosts", "own"))

    def over(*axes):
        return NamedSharding(mesh, PartitionSpec(*axes))

    def held(array):
        shards = array.addressable_shards
        return [pair for s in shards for pair in enumerate(s.data.tolist(), s.index[0].start)]

    rows, store = over(("hosts", "own")), rltask.ReplayStore()
    steps = 100 * me + np.arange(41)
    store.add(rltask.Trajectory.from_arrays(steps, steps[:-1], np.ones(40)))

    def in_order(size):
        return store.transitions(size, sampler=rltask.samplers.Passes(shuffle=False))

    total = jax.jit(lambda x: x.sum())
    for i, batch in enumerate(prefetch(in_order(4), sharding=rows)):
        assert (batch.keys.shape, batch.keys.sharding) == ((8, 2), rows)
        assert held(batch.actions) == list(enumerate(steps[4 * i : 4 * i + 4], 4 * me))
        assert int(total(batch.actions)) == 412 + 32 * i
    assert i == 9
    assert next(prefetch(in_order((3, 4)), sharding=over(None, "hosts"))).keys.shape == (3, 8, 2)

    # Batches that differ between the hosts, from the first or later, and one that cannot be split.
    with pytest.raises(rltask.Error, match="differ in shape"):
        next(prefetch(in_order(2 + 2 * me), sharding=rows))
    batches = prefetch([np.ones(2), np.ones(2 + 2 * me)], sharding=rows)
    assert next(batches).shape == (4,)
    if me:
        with pytest.raises(
            rltask.Error, match=r"float32\[8\], but the hosts began with float32\[4\]"
        ):
            next(batches)
    if jax.local_device_count() == 2:
        with pytest.raises(rltask.Error, match="into 2 parts"):
            next(prefetch(in_order(3), sharding=rows))

    # Hosts that hold the same part must draw the same.
    assert next(prefetch([np.arange(4)], sharding=over("own"))).shape == (4,)
    with pytest.raises(rltask.Error, match="different values"):
        next(prefetch(in_order(4), sharding=over()))

    # A queue keeps the steps of a batch that is refused.
    with (
        store.queue(2 + 2 * me, 1, max_steps=99) as queue,
        prefetch(queue, sharding=rows) as batches,
    ):
        with pytest.raises(rltask.Error, match="differ in shape"):
            next(batches)
        assert store.n_steps == 40

    assert next(prefetch(in_order(4))).actions.is_fully_addressable
    jax.distributed.shutdown()


def main():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    hosts = [subprocess.Popen([sys.executable, __file__, str(port), me]) for me in "01"]
    try:
        sys.exit(any(each.wait(60) for each in hosts))
    finally:
        for each in hosts:
            each.kill()


if __name__ == "__main__":
    host(*map(int, sys.argv[1:])) if sys.argv[1:] else main()
