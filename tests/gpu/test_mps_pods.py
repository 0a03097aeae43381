"""Pods are clients of the driver's own MPS daemon, and are each held to their slice."""

import subprocess

from tests.e2e.node_programs import FILL_AND_HOLD, IS_MPS_CLIENT
from tests.e2e.waiting import wait_for
from tests.e2e.workloads import RESTRICTED, container
from tests.gpu.shares import NODE, assert_refused_at

SLICES = """
sharing:
  mps:
    resources:
      - {name: gpu, rename: gpu-4gb, memoryGB: 4, replicas: 1, devices: [0]}
      - {name: gpu, rename: gpu-8gb, memoryGB: 8, replicas: 1, devices: [0]}
"""


def test_pods_of_two_users_are_each_refused_at_their_own_slice(cluster, pods):
    with cluster.configured({NODE: SLICES}):
        cluster.wait_offering(NODE, 1, "nvidia.com/gpu-4gb")
        for gib, user in ((4, {}), (8, RESTRICTED)):
            limits = {f"nvidia.com/gpu-{gib}gb": 1}
            main = container(command=FILL_AND_HOLD, limits=limits, securityContext=user)
            pods.create(f"gib-{gib}", containers=[main])
        for gib in (4, 8):
            assert_refused_at(pods, f"gib-{gib}", gib)
            assert pods.exec(f"gib-{gib}", *IS_MPS_CLIENT) == "1\n"
            assert "no MPS control daemon" not in pods.logs(f"gib-{gib}")
        pods.clear()
    # The daemon's pod may stay, for the next member of an earlier overlap group.
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    wait_for(lambda: not subprocess.check_output(query).strip(), "the server to leave the card")
