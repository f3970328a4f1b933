"""One cluster of two nodes on loopback, for all the tests."""

import os
import tempfile
from pathlib import Path

import pytest

from tools.quiet_ray import quieten

NODE = {"num_cpus": 1, "object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1"}


class Nodes:
    def __init__(self):
        from ray.cluster_utils import Cluster

        quick = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 0}
        head = NODE | {"include_dashboard": False, "_system_config": quick}
        self.cluster = Cluster(initialize_head=True, head_node_args=head)
        self.add_second()

    def add_second(self):
        self.second = self.cluster.add_node(**NODE)

    def kill_second(self):
        self.cluster.remove_node(self.second, allow_graceful=False)


@pytest.fixture(scope="session", autouse=True)
def nodes():
    with tempfile.TemporaryDirectory(prefix="r") as home:  # A socket's path must be short.
        quieten(Path(home))
        os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
        import ray

        nodes = Nodes()
        try:
            ray.init(nodes.cluster.address, _node_ip_address="127.0.0.1")
            yield nodes
        finally:
            ray.shutdown()
            nodes.cluster.shutdown()
