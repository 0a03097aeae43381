"""GPUs for virtual machines, asked for as KubeVirt's launcher pods ask."""

from aliquot.api.vms.workloads import WORKLOAD_LABEL
from tests.e2e.examples import Example
from tests.e2e.node_programs import gpus
from tests.e2e.waiting import wait_for

NODE = "node-1"
VGPU = "nvidia.com/GRID_T4-8Q"


def test_a_gpu_goes_to_containers_or_to_machines_and_never_to_both(cluster, pods):
    def set_aside(*uses):
        cluster.on(NODE, "aliquot", "sim", "--root", "/", *(f"--vm={use}" for use in uses))

    try:
        pods.create("container", node=NODE)
        pods.wait("container")
        set_aside("1:GRID T4-8Q", "1:GRID T4-8Q")
        cluster.label(NODE, {WORKLOAD_LABEL: "vm-vgpu"})
        wait_for(lambda: f"{pods.namespace}/container" in cluster.gpu_node(NODE)["summary"], "the obstacle")
        pods.create("machine", limits={VGPU: 2}, node=NODE)
        cluster.wait_offering(NODE, 0)
        assert cluster.allocatable(NODE, VGPU) == 0
        pods.delete("container")
        pods.wait("machine")
        status = wait_for(lambda: (now := cluster.gpu_node(NODE))["ready"] and now, "the node to be ready")
        variables = dict(line.split("=", 1) for line in pods.exec("machine", "env").splitlines())
        given = variables["MDEV_PCI_RESOURCE_NVIDIA_COM_GRID_T4-8Q"].split(",")
        assert sorted(given) == sorted(device["id"] for device in status["vmDevices"])

        cluster.label(NODE, {WORKLOAD_LABEL: "container"})
        cluster.wait_offering(NODE, 1)
        wait_for(lambda: f"{pods.namespace}/machine" in gpus(cluster, NODE)[1]["problem"], "the cause")

        printed = Example(pods, "virtual-machine.yaml").type()
        expected = ["PCI_RESOURCE_NVIDIA_COM_TU104GL_TESLA_T4=0000:1a:00.0", "26", "vfio"]
        assert printed.split()[-3:] == expected
        assert cluster.allocatable(NODE) == 0
    finally:
        pods.clear()
        set_aside("none")
        cluster.label(NODE, {WORKLOAD_LABEL: None})
        cluster.wait_offering(NODE, 2)
