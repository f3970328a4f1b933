"""One cluster of two nodes on loopback, for all the tests."""

import os
import tempfile
from pathlib import Path

import pytest

from rltask import ReplayStore
from rltask.checkpoint.files import paths
from rltask.distributed import ShardedStore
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


@pytest.fixture(scope="session")
def actors(nodes):
    with ShardedStore(2) as store:
        yield store


@pytest.fixture
def fresh(actors, tmp_path):
    """Gives an empty store with some settings, on actors that are running already."""

    def make(draw_ahead=0, **options):
        ReplayStore(seed=0, **options).save(tmp_path / "empty.pkl", overwrite=True)
        actors.take_up(paths.resolve(tmp_path / "empty.pkl"))
        actors.draw_ahead = draw_ahead
        return actors

    return make
