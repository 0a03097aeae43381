"""Nodes that exist only in the API server, for tests and benchmarks of scheduling alone.

No kubelet serves them, so their pods stay Pending, and one that is deleted stays until it is forced.
"""

from datetime import UTC, datetime

import msgspec

from aliquot.api.gpunode import GPUNodeStatus, Offer, OfferedGPU
from aliquot.kube.kinds import GPU_NODES, NODES

LABEL = "example.com/stand-in"
SCHEDULED_THERE = {"nodeSelector": {LABEL: "true"}, "tolerations": [{"operator": "Exists"}]}
"""For a pod's spec."""


def gpu_status(node, cards=2, memory=16000, model="Tesla T4", offer=Offer.FRACTIONAL, replicas=10, sick=()):
    gpus = tuple(
        OfferedGPU(
            uuid=f"GPU-{node}-{index}",
            index=index,
            model=model,
            healthy=index not in sick,
            offer=offer,
            resource="nvidia.com/gpu",
            replicas=1 if offer is Offer.WHOLE else replicas,
            memory_mib=memory,
        )
        for index in range(cards)
    )
    return GPUNodeStatus(ready=True, gpus=gpus)


def node_manifest(name, status, cpu="64", memory="256Gi", labels=None):
    slots = sum(gpu.replicas for gpu in status.gpus)
    capacity = {"cpu": cpu, "memory": memory, "pods": "250", "nvidia.com/gpu": str(slots)}
    return {
        "metadata": {
            "name": name,
            "labels": {LABEL: "true", "kubernetes.io/hostname": name, **(labels or {})},
        },
        "status": {"capacity": capacity, "allocatable": capacity},
    }


class StandIns:
    def __init__(self, cluster):
        self.cluster, self.names = cluster, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in self.names:
            self.cluster.delete(GPU_NODES, name)
            self.cluster.delete(NODES, name)

    def add(self, name, cpu="64", **gpus):
        """Returns once the controller has seen the node."""
        status = gpu_status(name, **gpus)
        self.names.append(name)
        self.cluster.create(GPU_NODES, {"metadata": {"name": name}})
        self.report(name, **gpus)
        self.cluster.create(NODES, node_manifest(name, status, cpu))
        if status.gpus[0].offer is Offer.FRACTIONAL:
            self.cluster.wait_offering(name, sum(gpu.memory_mib for gpu in status.gpus), "nvidia.com/gpumem")

    def heartbeat(self, name):
        """A node that is silent for a minute is tainted, which has the kube-scheduler retry waiting pods."""
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now}
        self.cluster.patch(NODES, name, {"status": {"conditions": [ready]}}, subresource="status")

    def report(self, name, **gpus):
        status = msgspec.to_builtins(gpu_status(name, **gpus))
        self.cluster.patch(GPU_NODES, name, {"status": status}, subresource="status")
