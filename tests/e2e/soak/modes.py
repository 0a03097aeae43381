"""A cluster that offers GPUs in every way at once, and a pod for each way."""

import json
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

from tests.e2e.cluster import CONFIG_LABEL, Cluster
from tests.e2e.waiting import wait_for
from tests.e2e.workloads import container

TENANT = ("python3", "-c", Path(__file__).with_name("program.py").read_text())
STATE_FOLDER = "/run/aliquot"
GPUS = "2xT4 3xA100"
CONFIGS = {
    "node-1": "sharing: {fractional: {}}",
    "node-2": """
sharing:
  timeSlicing: {resources: [{name: gpu, rename: gpu.shared, replicas: 4, enforce: true, devices: [2]}]}
""",
}
OFFERS = {
    "node-1": {"nvidia.com/gpu": 20},
    "node-2": {"nvidia.com/gpu": 2, "nvidia.com/gpu.shared": 4},
}


@dataclass(frozen=True)
class Mode:
    name: str
    node: str
    limits: Callable[[int], dict]
    """What a container asks for, if it would like so many MiB."""
    expected_mib: Callable[[int, int], int]
    """What it must then see, on a card of so many MiB."""

    def create(self, pods, name, mib, annotations=None):
        main = container("main", TENANT, self.limits(mib))
        # A container whose start the kubelet's death cuts short needs its restart policy.
        options = {"containers": [main], "restartPolicy": "Always", "annotations": annotations}
        return pods.create(name, node=self.node, **options)


FRACTIONAL = Mode("fractional", "node-1", lambda mib: {"nvidia.com/gpumem": mib}, lambda mib, _: mib)
MODES = [
    FRACTIONAL,
    Mode("whole", "node-2", lambda _: {"nvidia.com/gpu": 1}, lambda _, card: card),
    Mode("sliced", "node-2", lambda _: {"nvidia.com/gpu.shared": 1}, lambda _, card: card // 4),
]


def assert_offers_everything(cluster):
    for node, offers in OFFERS.items():
        assert cluster.gpu_node(node).get("ready"), f"{node} is not ready"
        assert {resource: cluster.allocatable(node, resource) for resource in offers} == offers
    return True


@contextmanager
def mixed_cluster():
    with Cluster.started("soak", "up", GPUS=GPUS, CHART="no") as cluster, NamedTemporaryFile("w") as values:
        for node in cluster.gpus:
            # A file system of its own, so that filling it starves Aliquot and not the runtime.
            cluster.on(node, "mount", "--mkdir", "--types=tmpfs", "--options=size=16m", "tmpfs", STATE_FOLDER)
        for node in CONFIGS:
            cluster.label(node, {CONFIG_LABEL: node})
        json.dump({"config": {"map": CONFIGS}, "agent": {"quietSeconds": 1}}, values)
        values.flush()
        cluster.dev("chart", "--wait", "--values", values.name)
        wait_for(lambda: assert_offers_everything(cluster), "every mode to be offered")
        yield cluster
