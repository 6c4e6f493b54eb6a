"""Starts actors as a replica spec's workers start, on Ray nodes that declare GPUs, and writes what each was given."""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # read as Ray is imported

import ray
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from batonserve.cluster.serve.cards import fit_to_cards
from batonserve.cluster.serve.replica_spec import ReplicaSpec, local_replica_spec, use_card
from batonserve.engine.config import make_engine_config
from batonserve.messages import ROLES
from batonserve.router.control.role_assignment import Capacity
from batonserve.settings import make_settings


@ray.remote(num_cpus=0)
class Rank:
    def claim(self, replica_spec, role):
        return replica_spec.claim_cards(role)

    def report(self, slot, rank):
        fraction = use_card(slot, rank)
        node = ray.get_runtime_context().get_node_id()
        return {"node": node, "card": os.environ["CUDA_VISIBLE_DEVICES"], "fraction": fraction}


class Worker:
    def __init__(self, replica_spec, role):
        self.group = None
        strategies = ["DEFAULT"]
        if options := replica_spec.bundles(role):
            bundles = options["placement_group_bundles"]
            self.group = ray.util.placement_group(bundles, options["placement_group_strategy"])
            strategies = [PlacementGroupSchedulingStrategy(self.group, rank) for rank in range(len(bundles))]
        self.ranks = [Rank.options(scheduling_strategy=each, **replica_spec.resources).remote() for each in strategies]
        slot = self.ranks[0].claim.remote(replica_spec, role)
        self.reports = [actor.report.remote(slot, rank) for rank, actor in enumerate(self.ranks)]

    def kill(self):
        for actor in self.ranks:
            ray.kill(actor)
        if self.group:
            ray.util.remove_placement_group(self.group)


def settings_for(**given):
    return make_settings(model="qwen3-8b", load_format="dummy", **given)


def on_one_host(cards, **given):
    return local_replica_spec(make_engine_config(fit_to_cards(settings_for(**given), cards), cards), None)


def main(cluster):
    seen = {}

    @contextlib.contextmanager
    def nodes(*cards):
        added = [cluster.add_node(num_cpus=1, num_gpus=count, object_store_memory=80 * 2**20) for count in cards]
        yield
        for node in added:
            cluster.remove_node(node)

    def start(replica_spec):
        return [Worker(replica_spec, role) for role in ROLES for _ in range(replica_spec.settings.replicas[role])]

    def look(case, workers):
        seen[case] = [ray.get(worker.reports, timeout=200) for worker in workers]

    def run(case, replica_spec):
        workers = start(replica_spec)
        look(case, workers)
        for worker in workers:
            worker.kill()

    with nodes(1):
        run("the default on 1", on_one_host(1))
        run("a split on 1", on_one_host(1, prefill=1))
    with nodes(2):
        run("the default on 2", on_one_host(2))
        run("two workers of 2 ranks on 2", on_one_host(2, prefill=1, tensor_parallel_size=2))
    with nodes(4):
        run("4 ranks on 4", on_one_host(4, tensor_parallel_size=4))
    with nodes(8):
        replica_spec = on_one_host(8, prefill=3, decode=6)
        workers = start(replica_spec)
        look("nine workers on 8", workers)
        # Serve may start them before the others have gone.
        replacements = [Worker(replica_spec, role) for role in ROLES]
        workers.pop(0).kill()
        workers.pop(4).kill()
        look("two of the nine replaced", workers + replacements)
    with nodes(2, 2):
        settings = settings_for(prefill=0, tensor_parallel_size=4)
        run("4 ranks on two nodes", ReplicaSpec(settings, None, {"num_gpus": 1.0}, Capacity()))
    return seen


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.environ.update(HOME=folder, RAY_TMPDIR=folder)
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray would probe cloud metadata addresses
        head = {"num_cpus": 0, "num_gpus": 0, "object_store_memory": 80 * 2**20, "include_dashboard": False}
        cluster = Cluster(initialize_head=True, connect=True, head_node_args=head)
        try:
            Path(sys.argv[1]).write_text(json.dumps(main(cluster)))
        finally:
            ray.shutdown()
            cluster.shutdown()
